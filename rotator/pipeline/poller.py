"""Checks on all the calls that wait for output from one timer, since a timer each would cost a fast call too much."""

import asyncio
from collections.abc import Callable

INTERVAL = 0.25  # seconds


class Poller:
    """Calls each registered function every INTERVAL seconds. Its timer runs only while there are any."""

    def __init__(self) -> None:
        self._watching: dict[object, Callable[[], None]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def watch(self, owner: object, check: Callable[[], None]) -> None:
        self._watching[owner] = check
        self._timer = self._timer or asyncio.get_running_loop().call_later(INTERVAL, self._check)

    def forget(self, owner: object) -> None:
        self._watching.pop(owner, None)

    def _check(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(INTERVAL, self._check) if self._watching else None
        for check in list(self._watching.values()):
            check()
