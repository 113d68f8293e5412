"""Reads a window again when another process says that a reservation has come back."""

import asyncio
from collections.abc import Awaitable, Callable

from rotator.limits.declared import Limit, limits_of
from rotator.replication.shared_state import SharedState
from rotator.store.changes import Entry

PAUSE = 0.1  # seconds between readings


class Refunds:
    """The store's count of a day or month includes what all processes have reserved for output.

    A process that has seen it full never asks again, so it must hear of a refund, and then read the count anew.
    """

    def __init__(self, state: SharedState, read: Callable[[list[Limit]], Awaitable[None]]) -> None:
        self._state, self._windows, self._read = state, state.windows, read
        self._outdated: dict[str, int] = {}  # windows, with the expiry of their one bucket
        self._heard = asyncio.Event()
        state.subscribe("refund", self._receive)

    async def keep_reading(self) -> None:
        while True:
            await self._heard.wait()
            self._heard.clear()
            outdated, self._outdated = self._outdated, {}
            for window in outdated:
                self._windows.get(window).shared_until = 0
            await self._read([_limit_of(window) for window in outdated])
            for window, expiry in outdated.items():
                self._windows.lower_to_shared(window, expiry)
            self._state.on_room_freed(list(outdated))
            await asyncio.sleep(PAUSE)

    def _receive(self, entry: Entry) -> None:
        window = entry.name.removeprefix("refund|")
        if entry.fields["by"] != self._state.process_id and window in self._windows.by_name:
            self._outdated[window] = int(entry.fields["bucket"])
            self._heard.set()


def _limit_of(window: str) -> Limit:
    name, owner, model = window.split("|", 2)
    return limits_of(owner, model, {name: 0}, "UTC")[0]
