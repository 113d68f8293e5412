"""Telling other processes that a reservation has come back."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable

from rotator.limits.declared import limits_of
from rotator.limits.windows import Debit, Windows
from rotator.replication.journal import Fact, Journal

PAUSE = 0.1  # seconds between readings


class Refunds:
    """The store's count of a day or month includes what all processes have reserved for output.

    A process that has seen it full never asks again, so it must hear of a refund, and then read the count anew.
    """

    def __init__(self, journal: Journal, windows: Windows) -> None:
        self._journal, self._windows, self._name = journal, windows, secrets.token_hex(4)
        self._outdated: dict[str, int] = {}  # windows, with the expiry of their one bucket
        self._heard = asyncio.Event()

    def announce(self, debit: Debit) -> None:
        name = f"refund|{debit.limit.window}"
        self._journal.share({"name": name, "rank": 0, "expires": 0, "bucket": debit.expiry, "by": self._name})

    def apply(self, fact: Fact) -> None:
        window = fact["name"].removeprefix("refund|")
        if fact["by"] != self._name and window in self._windows.by_name:
            self._outdated[window] = int(fact["bucket"])
            self._heard.set()

    async def keep_reading(self, confirm: Callable[[list[Debit]], Awaitable[bool]], freed: Callable[[], None]) -> None:
        """`confirm` is the store's. `freed` is called when a window that has refused a call has more room."""
        while True:
            await self._heard.wait()
            self._heard.clear()
            outdated, self._outdated = self._outdated, {}
            for window in outdated:
                self._windows.get(window).shared_until = 0
            await confirm([_look_at(window, expiry) for window, expiry in outdated.items()])
            if sum(self._windows.lower_to_shared(window, expiry) for window, expiry in outdated.items()):
                freed()
            await asyncio.sleep(PAUSE)


def _look_at(window: str, expiry: int) -> Debit:
    """The store answers a debit of nothing with its count."""
    name, owner, model = window.split("|", 2)
    return Debit(limits_of(owner, model, {name: 0}, "UTC")[0], expiry, 0)
