"""Calls in a dialect that the provider speaks: the request is adapted, and the reply passed on as bytes."""

import io
from collections.abc import Mapping
from functools import lru_cache

import aiohttp
import orjson
from yarl import URL

from rotator.dialects import quirks
from rotator.dialects.fields import as_dict
from rotator.dialects.lenient import json_object
from rotator.dialects.replies import DIALECTS, OPENAI, is_error
from rotator.dialects.sse import Framer
from rotator.failures.rules import Kind
from rotator.failures.verdicts import Failure
from rotator.model.key import Key
from rotator.model.request import CHAT, COMPLETIONS, VIA_HEADER, Reply, Request, Source, Upload, to_json
from rotator.routing.provider import Provider, Target
from rotator.transports.base import unusable
from rotator.transports.connections import Body, Connections

_PASSED_ON = ("anthropic-version", "anthropic-beta", "openai-beta", "http-referer", "x-title")


class HttpTransport:
    """Sends a request as it came, but for the provider's quirks."""

    def __init__(self, connections: Connections, instance: str) -> None:
        self._connections, self._instance = connections, instance

    async def send(self, request: Request, target: Target, key: Key) -> Reply:
        provider, model = target
        profile, route = provider.profile, request.route
        headers = self._headers(provider, key, route, request.headers)
        if request.form is not None:
            body = await self._connections.open("POST", _url(provider, route), headers, _form(request.form, model))
            return Reply(body.headers, await body.read_all(self._connections.reply_limit))

        fields = quirks.adapt(request.body, profile, model)
        streamed = bool(fields.get("stream")) and route in DIALECTS
        extra_usage = streamed and profile.stream_usage and route in (CHAT, COMPLETIONS)
        if extra_usage := extra_usage and not as_dict(fields.get("stream_options")).get("include_usage"):
            fields["stream_options"] = as_dict(fields.get("stream_options")) | {"include_usage": True}
        body = await self._connections.open("POST", _url(provider, route), headers, _payload(to_json(fields)))

        mend = profile.loose_tool_calls and route == CHAT
        if streamed and "json" not in body.headers.get("Content-Type", ""):
            return Reply(body.headers, source=_Mended(body) if mend else body, extra_usage=extra_usage)
        content = await body.read_all(self._connections.reply_limit)
        if mend and b'"tool_calls"' in content and (parsed := json_object(content)):
            content = orjson.dumps(quirks.mend_reply(parsed))
        if not streamed:
            return Reply(body.headers, content)
        whole = json_object(content)
        if is_error(whole) or route not in (CHAT, COMPLETIONS) or not OPENAI.is_output(whole):
            raise unusable(content, body.headers)
        return Reply(body.headers, source=_Ready(quirks.as_stream(whole)))

    async def get(self, provider: Provider, key: Key, route: str, headers: Mapping[str, str]) -> bytes:
        body = await self._connections.open("GET", _url(provider, route), self._headers(provider, key, route, headers))
        return await body.read_all(self._connections.reply_limit)

    def via(self, given: Mapping[str, str]) -> str:
        earlier = given.get(VIA_HEADER)
        return f"{earlier[:500]},{self._instance}" if earlier and earlier.isascii() else self._instance

    def _headers(self, provider: Provider, key: Key, route: str, given: Mapping[str, str]) -> dict[str, str]:
        headers = {VIA_HEADER: self.via(given)}
        own_header = provider.profile.key_header
        if own_header == "x-api-key" and route == CHAT:
            own_header = ""  # Anthropic's OpenAI-compatible route takes a Bearer token
        if own_header == "x-api-key" or route.startswith("messages"):
            headers["anthropic-version"] = "2023-06-01"
        for name in _PASSED_ON:
            if (value := given.get(name)) and value.isascii() and value.isprintable():
                headers[name] = value
        if key.secret:
            headers[own_header or "Authorization"] = key.secret if own_header else f"Bearer {key.secret}"
        return headers


@lru_cache(maxsize=1024)
def _url(provider: Provider, route: str) -> URL:
    base = URL(provider.base)
    # A relay at another address has its routes in the usual places.
    elsewhere = provider.profile.paths.get(route) if provider.base == provider.profile.base else None
    return (base / "").join(URL(elsewhere)) if elsewhere else (base / route).with_query(base.query)


def _payload(content: bytes) -> aiohttp.Payload:
    """aiohttp writes bytes in one go, but a file in pieces."""
    if len(content) < 2**20:
        return aiohttp.BytesPayload(content, content_type="application/json")
    return aiohttp.BytesIOPayload(io.BytesIO(content), content_type="application/json")


def _form(parts: list[Upload], model: str) -> aiohttp.FormData:
    form = aiohttp.FormData({"model": model}, default_to_multipart=True)
    for name, content, filename, content_type in parts:
        if name != "model" and name not in quirks.DESTINATION_FIELDS:
            value = io.BytesIO(content) if filename else content.decode(errors="replace")
            form.add_field(name, value, filename=filename, content_type=content_type if filename else None)
    return form


class _Mended:
    """A stream whose tool calls are mended as it is read."""

    def __init__(self, body: Body) -> None:
        self._body, self._framer, self._mender = body, Framer(), quirks.ToolCallMender()
        self.close = body.close

    async def read(self) -> bytes:
        while data := await self._body.read():
            if mended := self._mender.feed(self._framer.feed(data)):
                return mended
            if self._framer.held > 2**26:
                raise Failure.of(Kind.EMPTY, "An event in the stream has no end.")
        return self._mender.feed(self._framer.finish())


class _Ready(Source):
    """A stream that has all arrived already."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    async def read(self) -> bytes:
        content, self._content = self._content, b""
        return content

    def close(self) -> None:
        self._content = b""
