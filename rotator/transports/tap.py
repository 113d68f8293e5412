"""Intercepts litellm's requests and sends them through our own HTTP client, so that litellm only translates.

Otherwise litellm retries inside a call, rewrites errors until they cannot be classified, and gives a cut stream a
finish reason. With the tap, one attempt is one request, and errors are classified from the provider's own reply.
"""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextvars import ContextVar

import httpx

from rotator.dialects.inspector import split_at_error
from rotator.dialects.sse import MAX_EVENT_BYTES, Framer
from rotator.dialects.stops import OUTCOMES
from rotator.failures.classify import Failure
from rotator.failures.rules import Kind
from rotator.model.request import Reply, Source

# How a finished stream ends at OpenAI, Anthropic, Gemini, Bedrock and Cohere.
_ENDED = re.compile(
    rb'data: ?\[DONE\]|"finish_?[rR]eason": ?"|"type": ?"(message_stop|response\.(completed|incomplete))"'
    rb'|"blockReason"|messageStop|invocationMetrics'
)
_STOP_REASON = re.compile(rb'(?:"finish_?[rR]eason|"stop_?[rR]eason)": ?"(\w{1,64})"')


class Tap:
    """Carries the HTTP traffic of one litellm call, and records its headers, failure and stop reason."""

    def __init__(self, send: Callable[[httpx.Request], Awaitable[Reply]]) -> None:
        self._send = send
        self._sources: list[Source] = []
        self.headers: Mapping[str, str] | None = None
        self.failure: Failure | None = None
        self.stop_reason = ""  # in the provider's own words, which litellm does not always keep

    async def carry(self, request: httpx.Request) -> httpx.Response:
        """Sends litellm's request and returns the response.

        A Failure is kept in `failure`, and litellm gets a 400 in its place, which it never retries.
        """
        try:
            if self.failure:
                raise self.failure
            await request.aread()
            reply = await self._send(request)
        except Failure as failure:
            self.failure = failure
            return httpx.Response(400, json={"error": {"message": "failed"}}, request=request)
        self.headers = reply.headers
        kind = reply.headers.get("Content-Type", "")
        if reply.source is None:
            self._note_stop(reply.body)
            return httpx.Response(200, headers={"Content-Type": kind}, content=bytes(reply.body), request=request)
        self._sources.append(reply.source)
        content = self._watch(
            reply.source, events="event-stream" in kind, must_end="stream" in kind.replace("octet-stream", "")
        )
        return httpx.Response(200, headers={"Content-Type": kind}, content=content, request=request)

    def close(self) -> None:
        for source in self._sources:
            source.close()

    def _note_stop(self, content: bytes) -> None:
        """Records the stop reason in the content.

        Only a known reason counts, since a tool's arguments may have a field of the same name.
        """
        for reason in map(bytes.decode, _STOP_REASON.findall(content)):
            if reason.lower() in OUTCOMES:
                self.stop_reason = reason

    async def _watch(self, source: Source, *, events: bool, must_end: bool) -> AsyncIterator[bytes]:
        """Yields the stream's bytes. Raises Failure at an error event, or with `must_end` if the stream is cut."""
        framer, ended, error = Framer(), False, b""
        try:
            while True:
                block = data = await source.read()
                if events:
                    block, error = split_at_error(framer.feed(data) if data else framer.finish())
                ended = ended or bool(_ENDED.search(block))
                self._note_stop(block)
                yield block
                if error:
                    raise Failure(200, error, self.headers)
                if framer.held > MAX_EVENT_BYTES:
                    raise Failure.of(Kind.EMPTY, "An event in the stream has no end.")
                if must_end and not data and not ended:
                    raise Failure.of(Kind.DOWN, "The stream ended before the answer did.")
                if not data:
                    return
        except Failure as failure:
            self.failure = failure
            raise


current: ContextVar[Tap | None] = ContextVar("tap", default=None)


def install(transport: type[httpx.AsyncBaseTransport]) -> None:
    """Patches litellm's transport class to use the current tap.

    A host program's own litellm calls have no tap, so they are sent as usual.
    """
    original = transport.handle_async_request

    async def handle(self: httpx.AsyncBaseTransport, request: httpx.Request) -> httpx.Response:
        tap = current.get()
        return await (tap.carry(request) if tap else original(self, request))

    transport.handle_async_request = handle  # type: ignore[method-assign]
