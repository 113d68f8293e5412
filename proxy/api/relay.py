"""Every route that names a model and is answered by the provider's own bytes, whole or streamed."""

import asyncio
import contextlib

from aiohttp import web

from proxy.api.bodies import read_form, read_json
from proxy.api.exchange import Exchange
from rotator import RotatorError
from rotator.hosting import DIALECTS, Request, Stream, serve

JSON_ROUTES = (*DIALECTS, "messages/count_tokens", "rerank", "moderations", "images/generations", "audio/speech")
FORM_ROUTES = ("audio/transcriptions", "audio/translations", "images/edits")
_PIECE = 2**20


async def relay(exchange: Exchange) -> web.StreamResponse:
    request = await (read_form(exchange) if exchange.record.route in FORM_ROUTES else read_json(exchange))
    if request.body.get("stream") is True and request.route in DIALECTS:
        return await _stream(exchange, request)
    reply = await serve(exchange.context, request)
    assert not isinstance(reply, Stream)
    content_type = reply.headers["Content-Type"]
    if len(reply.body) <= _PIECE:
        return exchange.reply(reply.body, content_type)
    response = await exchange.start(content_type)
    for start in range(0, len(reply.body), _PIECE):
        await response.write(reply.body[start : start + _PIECE])
    return response


async def _stream(exchange: Exchange, request: Request) -> web.StreamResponse:
    """The status waits for the first output, so that failover is unseen and a failure has its true status."""
    exchange.headers |= {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    try:
        with _KeepAlive(exchange):
            stream = await serve(exchange.context, request)
    except RotatorError as error:
        if not exchange.started:
            raise
        exchange.record.error = error.code
        await exchange.started.write(DIALECTS[request.route].error_event(error, {}, {}))
        return exchange.started
    assert isinstance(stream, Stream)
    exchange.record.first_output = exchange.context.elapsed
    try:
        return await _relay_events(exchange, stream)
    finally:
        stream.close()
        if stream.complete:
            exchange.record.status = 200  # even if the caller hangs up on the last event, as the SDKs do


async def _relay_events(exchange: Exchange, stream: Stream) -> web.StreamResponse:
    await asyncio.sleep(0)  # see "Stages" in docs/architecture.md
    response = exchange.started or await exchange.start("text/event-stream")
    try:
        # `write` waits while the caller's socket is full, and meanwhile nothing is read upstream.
        while block := await stream.read():
            await response.write(block)
    except RotatorError as error:
        exchange.record.error = error.code
        await response.write(stream.error_event(error))  # the SDKs take a clean close for success
    return response


class _KeepAlive:
    """A long silence makes load balancers hang up, so at some point the 200 has to go out, and then comments."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._writing: asyncio.Task[None] | None = None

    def __enter__(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._exchange.settings.keepalive, self._begin)

    def __exit__(self, *exc_info: object) -> None:
        self._timer.cancel()
        if self._writing:
            self._writing.cancel()

    def _begin(self) -> None:
        self._writing = asyncio.create_task(self._write())

    async def _write(self) -> None:
        with contextlib.suppress(ConnectionError):
            response = await self._exchange.start("text/event-stream")
            while True:
                await response.write(b": keep-alive\n\n")
                await asyncio.sleep(self._exchange.settings.keepalive)
