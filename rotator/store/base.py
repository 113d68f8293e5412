"""What a store does: it keeps what the journal hands it, and brings back what others kept."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from typing import Any

from rotator.limits.windows import Debit
from rotator.pool.state import State

FORMAT_VERSION = 1
USAGE_DAYS = 92

UsageRows = dict[tuple[str, str], list[int]]  # by client and model: requests, input, output, cached


class Store(ABC):
    kind: str
    place: str  # for people; never holds a password
    degraded = False

    def __init__(self, state: State) -> None:
        self._state = state
        self._urgent = asyncio.Event()
        state.journal.hurry = self._urgent.set

    @abstractmethod
    async def start(self) -> None: ...

    @abstractmethod
    async def aclose(self) -> None: ...

    @abstractmethod
    async def usage(self, days: range) -> UsageRows: ...

    async def confirm(self, debits: list[Debit]) -> bool:
        """Record all of the debits, or, if other replicas have taken the room, refund them all."""
        for debit in debits:
            self._state.journal.spend(debit.limit.window, debit.expiry, debit.amount)
            if debit.limit.zone:
                self._urgent.set()
        return True

    async def owner(self, references: list[str]) -> str | None:
        """The fingerprint of the key that issued one of these, if it is known."""
        return next((self._state.pins[name] for name in references if name in self._state.pins), None)

    async def exchange(self, report: dict[str, Any]) -> list[dict[str, Any]]:
        """Post this process's report, and return every live process's."""
        return [report]

    async def _pause(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._urgent.wait()
        self._urgent.clear()


def add_usage(rows: dict[Any, list[int]], name: Any, counts: list[int]) -> None:
    rows[name] = [old + new for old, new in zip(rows.get(name, [0, 0, 0, 0]), counts, strict=True)]
