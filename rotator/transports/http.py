"""The transport for routes that the provider serves itself. Requests and replies pass through almost unchanged."""

import io
from collections.abc import Mapping
from typing import Any

import aiohttp
import orjson
from yarl import URL

from rotator.dialects import edits, ollama, rerank
from rotator.dialects.apis import COUNTING, INSPECTORS
from rotator.dialects.chat import repair
from rotator.dialects.fields import as_dict
from rotator.dialects.inspector import is_error
from rotator.dialects.lenient import json_object
from rotator.dialects.sse import MAX_EVENT_BYTES, Framer
from rotator.failures.classify import Failure
from rotator.failures.rules import Kind
from rotator.model.key import Key
from rotator.model.request import (
    CHAT,
    COMPLETIONS,
    COUNT_CONTENT,
    DEFAULT_MODEL,
    GENERATE_CONTENT,
    VIA_HEADER,
    Reply,
    Request,
    Source,
    Upload,
    to_json,
)
from rotator.providers.rules import FieldEdits
from rotator.routing.provider import Provider, Target
from rotator.transports.addresses import credentials, gemini_url, url_of, with_users_headers
from rotator.transports.base import unusable
from rotator.transports.connections import Body, Connections
from rotator.transports.ollama import send_natively

# The caller's headers that are forwarded to the provider.
_PASSED_ON = ("anthropic-version", "anthropic-beta", "anthropic-workspace-id", "openai-beta", "http-referer", "x-title")


class HttpTransport:
    """Sends a request to the provider's address for its route, and repairs the few replies that need it."""

    def __init__(self, connections: Connections, instance: str) -> None:
        self._connections, self._instance = connections, instance

    async def send(self, request: Request, target: Target, key: Key) -> Reply:
        provider, route = target.provider, request.route
        headers = self._headers(provider, key, route, request.headers)
        if request.form is not None:
            form = _form(request.form, target.model)()
            headers["Content-Type"] = form.content_type
            body = await self._connections.open("POST", url_of(provider, route), headers, await form.as_bytes())
            return Reply(body.headers, await body.read_all(self._connections.reply_limit))

        fields = _fields(request, target)
        use_native = provider.profile.ollama_routes and route in ollama.ROUTES
        if use_native and (reply := await send_natively(self._connections, provider.base, route, fields, headers)):
            return reply
        streamed = bool(fields.get("stream")) and route in INSPECTORS
        if route in (GENERATE_CONTENT, COUNT_CONTENT):
            url = gemini_url(provider, fields.pop("model"), route, streamed=bool(fields.pop("stream", False)))
        else:
            url = url_of(provider, route)
        body = await self._connections.open("POST", url, headers, to_json(fields))

        if "tool_choice" in fields and _has_ignored_choice(fields, body):
            body.close()
            raise Failure(400, b'{"message": "This server ignores a named tool_choice."}')
        repairs = route == CHAT and bool(provider.rules.chat.signatures)
        if streamed and "json" not in body.headers.get("Content-Type", ""):
            return Reply(body.headers, source=_RepairedStream(body, provider.name) if repairs else body)
        content = await body.read_all(self._connections.reply_limit)
        if repairs and b'"tool_calls"' in content and (parsed := json_object(content)):
            content = orjson.dumps(repair.repair_reply(parsed, provider.name))
        elif route == "rerank":
            content = rerank.with_results(content, request.body)
        if not streamed:
            return Reply(body.headers, content)
        whole = json_object(content)
        if is_error(whole) or route not in (CHAT, COMPLETIONS) or not INSPECTORS[route].is_output(whole):
            raise unusable(content, body.headers)
        return Reply(body.headers, source=_BufferedStream(repair.as_stream(whole)))

    async def get(self, provider: Provider, key: Key, route: str, headers: Mapping[str, str]) -> bytes:
        """Sends a GET to one of the provider's routes, and returns the body. `headers` are the caller's."""
        url = url_of(provider.as_reached_by(key), route)
        body = await self._connections.open("GET", url, self._headers(provider, key, route, headers))
        return await body.read_all(self._connections.reply_limit)

    async def call(
        self,
        method: str,
        provider: Provider,
        key: Key,
        path: str,
        query: list[tuple[str, str]],
        given: Mapping[str, str],
    ) -> Reply:
        """Makes a call that has no body. The path must be safe to put in a URL. `given` are the caller's headers."""
        base = URL(provider.as_reached_by(key).base)
        url, headers = (
            (base / path).with_query(base.query).extend_query(query),
            self._headers(provider, key, path, given),
        )
        body = await self._connections.open(method, url, headers, b"" if method == "POST" else None)
        if "event-stream" in body.headers.get("Content-Type", ""):
            return Reply(body.headers, source=body)
        return Reply(body.headers, await body.read_all(self._connections.reply_limit))

    def via(self, given: Mapping[str, str]) -> str:
        """Returns the value for VIA_HEADER: the one in the caller's headers, if any, plus this instance's id."""
        earlier = given.get(VIA_HEADER)
        return f"{earlier[:500]},{self._instance}" if earlier and earlier.isascii() else self._instance

    def _headers(self, provider: Provider, key: Key, route: str, given: Mapping[str, str]) -> dict[str, str]:
        headers = {VIA_HEADER: self.via(given), **credentials(provider, key, route)}
        for name in _PASSED_ON:
            if (value := given.get(name)) and value.isascii() and value.isprintable():
                headers[name] = value
        return with_users_headers(headers, key) if key.headers else headers


def _fields(request: Request, target: Target) -> dict[str, Any]:
    """Returns the JSON body to send to the target.

    A request that generates text or counts tokens has already been fitted to its target. Any other gets its few
    provider-specific edits here.
    """
    provider, fields = target.provider, {**request.body, "model": target.model}
    if not edits.DESTINATION_FIELDS.isdisjoint(fields):
        fields = {name: value for name, value in fields.items() if name not in edits.DESTINATION_FIELDS}
    if request.route in INSPECTORS or request.route in COUNTING:
        return fields
    if target.model == DEFAULT_MODEL:
        del fields["model"]
    if request.route == "rerank" and provider.profile.rerank_texts:
        fields = rerank.with_texts(fields)
    if known := provider.rules.edits.get(request.route):
        edits.apply(known, fields)
    if provider.has_field_edits:
        configured = provider.field_edits(target.model)
        # Only drops and renames apply. Fields that the user sets are meant for chat, and would be rejected here.
        edits.apply(FieldEdits(configured.drop, configured.rename), fields)
    return fields


def _has_ignored_choice(fields: dict[str, Any], reply: Body) -> bool:
    """Whether the request names a tool and was answered by llama-server, which treats a named tool as "auto"."""
    return "function" in as_dict(fields["tool_choice"]) and reply.headers.get("Server") == "llama.cpp"


def _form(parts: list[Upload], model: str) -> aiohttp.FormData:
    form = aiohttp.FormData({} if model == DEFAULT_MODEL else {"model": model}, default_to_multipart=True)
    for name, content, filename, content_type in parts:
        if name != "model" and name not in edits.DESTINATION_FIELDS:
            value = io.BytesIO(content) if filename else content.decode(errors="replace")
            form.add_field(name, value, filename=filename, content_type=content_type if filename else None)
    return form


class _RepairedStream:
    """A stream whose tool calls are repaired as it is read."""

    def __init__(self, body: Body, issuer: str) -> None:
        self._body, self._framer, self._repairer = body, Framer(), repair.ToolCallRepairer(issuer)
        self.close = body.close

    async def read(self) -> bytes:
        while data := await self._body.read():
            if repaired := self._repairer.feed(self._framer.feed(data)):
                return repaired
            if self._framer.held > MAX_EVENT_BYTES:
                raise Failure.of(Kind.EMPTY, "An event in the stream has no end.")
        return self._repairer.feed(self._framer.finish())


class _BufferedStream(Source):
    """A Source for a stream whose content is already in memory."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    async def read(self) -> bytes:
        content, self._content = self._content, b""
        return content

    def close(self) -> None:
        self._content = b""
