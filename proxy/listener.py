"""Tracks callers' connections and closes idle ones, so that they cannot use up the process's file descriptors."""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from math import inf

from aiohttp import web

log = logging.getLogger("rotator")

FIRST_REQUEST_TIMEOUT = 15.0  # seconds
KEEPALIVE_SECONDS = 620  # longer than load balancers' idle timeouts, which are at most 600 seconds
DESCRIPTOR_SHARE = 0.8  # of the open-file limit; the rest is for files, the store and idle upstream connections
GRACE = 0.25  # seconds for a new connection to send its request, or for a finished reply to be sent
WARN_EVERY = 60  # seconds

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


@dataclass(slots=True)
class _Connection:
    """One caller's socket."""

    transport: asyncio.Transport
    since: float  # when it was opened, or its latest request began or ended
    request: web.BaseRequest | None = None
    used: bool = False  # whether it has ever carried a request

    @property
    def quiet(self) -> bool:
        """True if it has no request, or the body is still arriving. Closing it then wastes no upstream call."""
        return self.request is None or not self.request.content.is_eof()


class Listener(web.Server):
    """aiohttp's low-level server, extended to close unused connections.

    A connection that sends no request in time is always closed. Idle ones are closed when file descriptors run short.
    """

    def __init__(self, handler: Handler) -> None:
        # With handler_cancellation, a caller's disconnect cancels the request's handler.
        super().__init__(self._handle, handler_cancellation=True, access_log=None, keepalive_timeout=KEEPALIVE_SECONDS)
        self._answer, self._clock = handler, asyncio.get_running_loop().time
        self._open: dict[object, _Connection] = {}
        self._max_sockets = DESCRIPTOR_SHARE * _descriptor_limit()
        self._swept_at = self._warned_at = -inf
        self.active = 0  # requests under way

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._open[handler] = _Connection(transport, self._clock())
        if self._excess() > 0 and self._clock() > self._swept_at + GRACE / 4:
            self._close_quiet()

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._open.pop(handler, None)

    async def keep_closing_idle(self) -> None:
        while True:
            await asyncio.sleep(GRACE if self._excess() > 0 else 1)
            self._close_quiet()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if not (connection := self._open.get(request.protocol)):
            raise asyncio.CancelledError  # the connection has just been closed
        connection.request, connection.used, connection.since = request, True, self._clock()
        self.active += 1
        try:
            return await self._answer(request)
        finally:
            self.active -= 1
            connection.request, connection.since = None, self._clock()

    def _excess(self) -> float:
        """Returns the number of sockets over the limit. A request under way has a second one, to its provider."""
        return len(self._open) + self.active - self._max_sockets

    def _close_quiet(self) -> None:
        """Closes connections that sent no request in time. Over the limit, closes quiet ones: unused, then oldest."""
        now = self._swept_at = self._clock()
        closing = [name for name, one in self._open.items() if not one.used and now > one.since + FIRST_REQUEST_TIMEOUT]
        if (excess := int(self._excess()) - len(closing)) > 0:
            quiet = [name for name, one in self._open.items() if one.quiet and now > one.since + GRACE]
            quiet.sort(key=lambda name: (self._open[name].used, self._open[name].since))
            closing = quiet[: len(closing) + excess]
            if now > self._warned_at + WARN_EVERY:
                self._warned_at = now
                log.warning("%d connections are near the limit on open files. Idle ones are closed.", len(self._open))
        for name in closing:
            self._open.pop(name).transport.abort()


def _descriptor_limit() -> float:
    if sys.platform == "win32":
        return inf
    import resource

    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return inf if soft == resource.RLIM_INFINITY else soft
