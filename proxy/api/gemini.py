"""Handles Gemini's routes, whose model and action are in the path: POST /v1beta/models/{model}:{action}."""

from aiohttp import web

from proxy.api.bodies import read_json
from proxy.api.exchange import Exchange
from proxy.api.relay import Events, streamed, whole
from rotator.hosting import Request, sse


async def generate_content(exchange: Exchange) -> web.StreamResponse:
    return await whole(exchange, await _read(exchange, "generateContent"))


async def stream_generate_content(exchange: Exchange) -> web.StreamResponse:
    request = await _read(exchange, "generateContent")
    request.body["stream"] = True
    as_events = "sse" in (exchange.http.query.get("alt"), exchange.http.query.get("$alt"))
    return await streamed(exchange, request, Events(exchange) if as_events else _JsonList(exchange))


async def count_tokens(exchange: Exchange) -> web.StreamResponse:
    return await whole(exchange, await _read(exchange, "countTokens"))


async def _read(exchange: Exchange, route: str) -> Request:
    request = await read_json(exchange)
    request.route, request.body["model"] = route, exchange.tail
    request.body.pop("stream", None)
    return request


class _JsonList(Events):
    """Writes a stream as one JSON list, as Gemini does when the request lacks `alt=sse`."""

    content_type = "application/json"
    _separator = b"["

    async def write(self, block: bytes) -> None:
        items = []
        for payload in sse.payloads(block):
            items += [self._separator, payload]
            self._separator = b",\n"
        await super().write(b"".join(items) or b"\n")

    async def end(self) -> web.StreamResponse:
        await super().write(b"[]" if self._separator == b"[" else b"]")
        return await super().end()
