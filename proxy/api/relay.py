"""Handles the routes that name a model and are answered by one provider, with a whole reply or a stream."""

import asyncio
import contextlib
from collections.abc import Awaitable

from aiohttp import web

from proxy.api.audiences import Audience, audience_of
from proxy.api.bodies import read_form, read_json
from proxy.api.exchange import Exchange
from rotator import RotatorError
from rotator.dialects.inspector import Inspector
from rotator.hosting import INSPECTORS, Reply, Request, Stream, next_stage, serve

JSON_ROUTES = (
    *("chat/completions", "completions", "responses", "messages", "messages/count_tokens"),
    *("responses/input_tokens", "responses/compact"),
    *("rerank", "moderations", "images/generations", "audio/speech"),
)
FORM_ROUTES = ("audio/transcriptions", "audio/translations", "images/edits")
_PIECE = 2**20  # bytes; a larger reply is written in pieces of this size


class Events:
    """Writes a stream to the caller as server-sent events. The status goes out with the first write."""

    content_type = "text/event-stream"

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._loop = exchange, asyncio.get_running_loop()
        self.written_at = self._loop.time()

    async def write(self, block: bytes) -> None:
        self.written_at = self._loop.time()
        response = self._exchange.started or await self._exchange.start(self.content_type)
        await response.write(block)

    async def end(self) -> web.StreamResponse:
        return self._exchange.started or await self._exchange.start(self.content_type)


async def relay(exchange: Exchange) -> web.StreamResponse:
    """Handles any route in JSON_ROUTES or FORM_ROUTES."""
    request = await (read_form(exchange) if exchange.record.route in FORM_ROUTES else read_json(exchange))
    if request.body.get("stream") is True and request.route in INSPECTORS:
        return await streamed(exchange, request, Events(exchange))
    return await whole(exchange, request)


async def whole(exchange: Exchange, request: Request) -> web.StreamResponse:
    """Serves a request that is not streamed."""
    reply = await serve(exchange.context, request)
    assert isinstance(reply, Reply)
    content_type = reply.headers["Content-Type"]
    if len(reply.body) <= _PIECE:
        return exchange.reply(reply.body, content_type)
    response = await exchange.start(content_type)
    for start in range(0, len(reply.body), _PIECE):
        await response.write(reply.body[start : start + _PIECE])
    return response


def streamed(exchange: Exchange, request: Request, events: Events) -> Awaitable[web.StreamResponse]:
    """Serves a streamed request, and writes its events through `events`."""
    audience = audience_of(request.route, request.headers)
    return send_stream(exchange, serve(exchange.context, request), events, INSPECTORS[request.route], audience)


async def send_stream(
    exchange: Exchange, opening: Awaitable[object], events: Events, inspector: Inspector, audience: Audience
) -> web.StreamResponse:
    """Awaits the Stream from `opening`, and writes it to the caller.

    The status is not sent until the first output, or the first keep-alive. So the caller does not see a failover, and a
    failure before then gets its real status.
    """
    exchange.headers |= {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    stream = None
    try:
        with _KeepAlive(events, inspector.keep_alive, exchange.settings.keepalive):
            answer = await opening
            assert isinstance(answer, Stream)
            stream, exchange.record.first_output = answer, exchange.context.elapsed
            await _relay_events(stream, events, audience)
    except RotatorError as error:
        if not (stream or exchange.started) and not audience.needs_event(audience.adapt_error(error)):
            raise
        exchange.record.error = error.code
        # An error event is needed, since the SDKs treat a stream that simply closes as a success.
        write = stream.error_event if stream else lambda sent: inspector.error_event(sent, {}, {})
        await events.write(audience.error_events(audience.adapt_error(error), write))
    finally:
        if stream:
            stream.close()
            if stream.complete:
                exchange.record.status = 200  # even if the caller hangs up on the last event, as the SDKs do
    return await events.end()


async def _relay_events(stream: Stream, events: Events, audience: Audience) -> None:
    await next_stage()
    # `write` waits while the caller's socket is full, and meanwhile nothing is read upstream.
    while block := await stream.read():
        await events.write(audience.adapt(block))


class _KeepAlive:
    """Writes a keep-alive whenever the stream has been silent for `interval` seconds.

    Load balancers close a connection that stays silent too long. The first keep-alive also sends the status 200, if
    that has not been sent yet.
    """

    def __init__(self, events: Events, filler: bytes, interval: float) -> None:
        self._events, self._filler, self._interval = events, filler, interval
        self._writing: asyncio.Task[None] | None = None

    def __enter__(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._interval, self._begin)

    def __exit__(self, *exc_info: object) -> None:
        self._timer.cancel()
        if self._writing:
            self._writing.cancel()

    def _begin(self) -> None:
        self._writing = asyncio.create_task(self._write())

    async def _write(self) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                quiet = asyncio.get_running_loop().time() - self._events.written_at
                if quiet >= self._interval:
                    await self._events.write(self._filler)
                else:
                    await asyncio.sleep(self._interval - quiet)
