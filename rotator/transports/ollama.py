"""Sends chat and legacy completions on Ollama's native routes, which can reject a prompt that does not fit."""

import time
from collections.abc import Mapping

import orjson
from yarl import URL

from rotator.dialects import ollama
from rotator.dialects.form import Json
from rotator.dialects.lenient import json_object
from rotator.dialects.sse import MAX_EVENT_BYTES
from rotator.errors import BadRequestError
from rotator.failures.classify import Failure
from rotator.failures.rules import Kind
from rotator.model.request import Reply, to_json
from rotator.transports.connections import Body, Connections


async def send_natively(
    connections: Connections, base: str, route: str, fields: Json, headers: Mapping[str, str]
) -> Reply | None:
    """Sends the request on Ollama's native route, and returns the reply in the dialect of `route`.

    Returns None if the server has only `/v1`, as a gateway in front of Ollama may.
    """
    try:
        # Long strings may already be encoded as JSON fragments. The round trip turns them back into strings.
        request = ollama.write_request(route, orjson.loads(to_json(fields)))
    except BadRequestError as error:
        raise Failure.of(Kind.CALLER, str(error), error.code) from None
    try:
        if any(message.get("images") for message in request.get("messages", ())):
            await _require_vision(connections, base, request["model"], headers)
        body = await connections.open("POST", _url(base, ollama.ROUTES[route]), headers, to_json(request))
    except Failure as failure:
        if failure.status in (404, 405) and b"model" not in failure.body:
            return None
        raise
    converter = ollama.ReplyConverter(route, fields, int(time.time()))
    if fields.get("stream"):
        return Reply(body.headers, source=_ConvertedLines(body, converter))
    content = await body.read_all(connections.reply_limit)
    return Reply(body.headers, orjson.dumps(converter.whole(json_object(content))))


def _url(base: str, path: str) -> URL:
    address = URL(base)
    return address.with_path(f"{address.path.rstrip('/').removesuffix('/v1')}/{path}", keep_query=True)


async def _require_vision(connections: Connections, base: str, model: str, headers: Mapping[str, str]) -> None:
    """Raises if the model reads only text. Ollama would leave the images out, and answer with a 200."""
    body = await connections.open("POST", _url(base, "api/show"), headers, to_json({"model": model}))
    capabilities = json_object(await body.read_all(connections.reply_limit)).get("capabilities")
    if isinstance(capabilities, list) and "vision" not in capabilities:
        raise Failure.of(Kind.CALLER, "This model takes no images.", "unsupported_content")


class _ConvertedLines:
    """A Source that converts Ollama's stream of JSON lines to server-sent events."""

    def __init__(self, body: Body, converter: ollama.ReplyConverter) -> None:
        self._body, self._converter = body, converter
        self._unfinished = bytearray()
        self.close = body.close

    async def read(self) -> bytes:
        while data := await self._body.read():
            self._unfinished += data
            if b"\n" in data:
                *lines, self._unfinished = self._unfinished.split(b"\n")
                if events := self._convert(lines):
                    return events
            if len(self._unfinished) > MAX_EVENT_BYTES:
                raise Failure.of(Kind.EMPTY, "An event in the stream has no end.")
        last, self._unfinished = self._unfinished, bytearray()
        return self._convert([last])

    def _convert(self, lines: list[bytearray]) -> bytes:
        return b"".join(self._converter.events(parsed) for line in lines if (parsed := json_object(bytes(line))))
