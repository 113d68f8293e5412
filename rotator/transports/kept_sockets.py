"""Keeps the idle connections to one server, for the next calls."""

import asyncio

from rotator.transports.http1 import Socket

SWEEP_SECONDS = 15.0  # seconds between sweeps; a socket is closed after one to two such intervals of idleness


class KeptSockets:
    """A stack of idle connections to one server.

    The most recently used is taken first, so that when traffic falls the spare ones stay idle and are closed.
    """

    def __init__(self) -> None:
        self._sockets: list[Socket] = []
        self._unused = 0  # how many sockets at the front of the list have been idle since the last sweep
        self._timer: asyncio.TimerHandle | None = None

    def take(self) -> Socket | None:
        while self._sockets:
            socket = self._sockets.pop()
            self._unused = min(self._unused, len(self._sockets))
            if not socket.transport.is_closing():
                return socket
        return None

    def keep(self, socket: Socket) -> None:
        self._sockets.append(socket)
        self._timer = self._timer or asyncio.get_running_loop().call_later(SWEEP_SECONDS, self._close_unused)

    def close_all(self) -> None:
        while socket := self.take():
            socket.close()

    def _close_unused(self) -> None:
        for socket in self._sockets[: self._unused]:
            socket.close()
        del self._sockets[: self._unused]
        self._unused = len(self._sockets)
        self._timer = (
            asyncio.get_running_loop().call_later(SWEEP_SECONDS, self._close_unused) if self._sockets else None
        )
