"""Every route that names a model and is answered by the provider's own bytes, whole or streamed."""

import asyncio
import contextlib
import time

from aiohttp import web

from proxy.api.bodies import read_form, read_json
from proxy.api.visit import Visit
from rotator import RotatorError
from rotator.hosting import DIALECTS, Request, Stream

JSON_ROUTES = (*DIALECTS, "messages/count_tokens", "rerank", "moderations", "images/generations", "audio/speech")
FORM_ROUTES = ("audio/transcriptions", "audio/translations", "images/edits")
_PIECE = 2**20


async def relay(visit: Visit) -> web.StreamResponse:
    call = await (read_form(visit) if visit.record.route in FORM_ROUTES else read_json(visit))
    if call.body.get("stream") is True and call.route in DIALECTS:
        return await _stream(visit, call)
    reply = await visit.client.send(call)
    assert not isinstance(reply, Stream)
    content_type = reply.headers["Content-Type"]
    if len(reply.body) <= _PIECE:
        return visit.reply(reply.body, content_type)
    response = await visit.start(content_type)
    for start in range(0, len(reply.body), _PIECE):
        await response.write(reply.body[start : start + _PIECE])
    return response


async def _stream(visit: Visit, call: Request) -> web.StreamResponse:
    """The status waits for the first output, so that failover is unseen and a failure has its true status."""
    visit.headers |= {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    loop, keeper, stream = asyncio.get_running_loop(), list[asyncio.Task[None]](), None
    timer = loop.call_later(
        visit.client.settings.keepalive, lambda: keeper.append(loop.create_task(_keep_alive(visit)))
    )
    try:
        try:
            stream = await visit.client.send(call)
        finally:
            timer.cancel()
            for task in keeper:
                task.cancel()
        assert isinstance(stream, Stream)
        visit.record.first_output = time.perf_counter() - visit.began
        if transport := visit.request.transport:
            stream.on_abandoned = transport.abort
        await asyncio.sleep(0)  # see "Stages" in docs/architecture.md
        response = visit.started or await visit.start("text/event-stream")
        # `write` waits while the caller's socket is full, and meanwhile nothing is read upstream.
        while block := await stream.read():
            await response.write(block)
    except RotatorError as error:
        if not visit.started:
            raise
        visit.record.error = error.code
        # The SDKs take a clean close for success, so a break has to be said.
        event = (
            stream.error_event(error) if isinstance(stream, Stream) else DIALECTS[call.route].error_event(error, {}, {})
        )
        await visit.started.write(event)
    finally:
        if isinstance(stream, Stream):
            stream.close()
            visit.record.status = 200 if stream.complete else 0
    assert visit.started
    return visit.started


async def _keep_alive(visit: Visit) -> None:
    """A long silence makes load balancers hang up, so at some point the 200 has to go out."""
    with contextlib.suppress(ConnectionError):
        response = await visit.start("text/event-stream")
        while True:
            await response.write(b": keep-alive\n\n")
            await asyncio.sleep(visit.client.settings.keepalive)
