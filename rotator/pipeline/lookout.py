"""Looks over all the calls that wait for output, on one timer. A timer for each would cost a fast call too much."""

import asyncio
from collections.abc import Callable

INTERVAL = 0.25  # seconds


class Lookout:
    """Calls each function that it is given, now and then. Its timer runs only while there are any."""

    def __init__(self) -> None:
        self._watching: dict[object, Callable[[], None]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, owner: object, look: Callable[[], None]) -> None:
        self._watching[owner] = look
        self._timer = self._timer or asyncio.get_running_loop().call_later(INTERVAL, self._look)

    def forget(self, owner: object) -> None:
        self._watching.pop(owner, None)

    def _look(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(INTERVAL, self._look) if self._watching else None
        for look in list(self._watching.values()):
            look()
