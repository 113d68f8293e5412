"""Callers' connections. Each takes a file descriptor, so those that ask for nothing must not keep others out."""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from math import inf

from aiohttp import web

log = logging.getLogger("rotator")

FIRST_REQUEST_WITHIN = 15.0  # seconds
KEPT_ALIVE = 620  # seconds; longer than a load balancer's, which are 600 at most
DESCRIPTOR_SHARE = 0.8  # the rest are for files, the store and idle upstream connections
GRACE = 0.25  # seconds for a new connection to send its request, or for a reply to leave
WARN_EVERY = 60

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


@dataclass(slots=True)
class _Connection:
    """One caller's socket."""

    transport: asyncio.Transport
    since: float  # of its present state
    request: web.BaseRequest | None = None
    used: bool = False

    @property
    def quiet(self) -> bool:
        """Whether nothing would be lost upstream if it were closed."""
        return self.request is None or not self.request.content.is_eof()


class Listener(web.Server):
    """aiohttp's low-level server, which also closes connections that never ask, and idle ones when room runs out."""

    def __init__(self, handler: Handler) -> None:
        # A caller who leaves cancels the handler.
        super().__init__(self._handle, handler_cancellation=True, access_log=None, keepalive_timeout=KEPT_ALIVE)
        self._answer, self._clock = handler, asyncio.get_running_loop().time
        self._open: dict[object, _Connection] = {}
        self._most = DESCRIPTOR_SHARE * _descriptor_limit()
        self._looked_at = self._warned_at = -inf
        self.active = 0  # requests under way

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._open[handler] = _Connection(transport, self._clock())
        if self._excess() > 0 and self._clock() > self._looked_at + GRACE / 4:
            self._close_quiet()

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._open.pop(handler, None)

    async def keep_tidy(self) -> None:
        while True:
            await asyncio.sleep(GRACE if self._excess() > 0 else 1)
            self._close_quiet()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if not (connection := self._open.get(request.protocol)):
            raise asyncio.CancelledError  # it has just been closed
        connection.request, connection.used, connection.since = request, True, self._clock()
        self.active += 1
        try:
            return await self._answer(request)
        finally:
            self.active -= 1
            connection.request, connection.since = None, self._clock()

    def _excess(self) -> float:
        """A request under way has a second socket, to its provider."""
        return len(self._open) + self.active - self._most

    def _close_quiet(self) -> None:
        now = self._looked_at = self._clock()
        closing = [name for name, one in self._open.items() if not one.used and now > one.since + FIRST_REQUEST_WITHIN]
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
