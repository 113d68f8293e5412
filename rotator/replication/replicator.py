"""What the rest of the program asks of the store. Each question has an answer while the store is unreachable, too."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from rotator.config.settings import Settings
from rotator.errors import shutting_down
from rotator.limits.windows import Debit
from rotator.pool.pool import Pool
from rotator.replication.link import Link
from rotator.replication.members import Members
from rotator.store.base import Archive, Retention, Store
from rotator.store.memory import MemoryArchive, MemoryStore
from rotator.store.sqlite import SqliteStore
from rotator.usage.totals import Totals, UsageRow

log = logging.getLogger("rotator")
T = TypeVar("T")

DAYS_AT_ONCE = 4  # of usage, since calls that await confirmation wait behind a read


def make_replicator(settings: Settings, pool: Pool) -> "Replicator":
    if settings.redis_url:
        from rotator.store.redis import connect  # importing redis is a tenth of start-up

        return Replicator(connect(settings.redis_url.get_secret_value(), settings.redis_timeout), pool)
    return Replicator(SqliteStore(settings.state_dir) if settings.state_dir else MemoryStore(), pool)


class Replicator:
    """The rest of the program's only way to the store."""

    def __init__(self, store: Store, pool: Pool) -> None:
        self._store, self._state, self._link = store, pool.state, Link(store, pool)
        self._replica, self._closed = self._link.replica, False
        self.reports = Members(self._link, pool.state.clock)

    @property
    def kind(self) -> str:
        return "memory" if self._fell_back else self._store.kind

    @property
    def place(self) -> str:
        return f"memory, since {self.problem}" if self._fell_back else self._store.place

    @property
    def _fell_back(self) -> bool:
        return self.problem is not None and not self._store.remote

    @property
    def problem(self) -> str | None:
        """Why the store is not in use."""
        return self._link.problem

    @property
    def degraded(self) -> bool:
        """What was shared no longer is. A file that never opened shared nothing: `kind` is then "memory"."""
        return self._link.degraded

    async def start(self) -> None:
        """Returns once the store has opened, or has failed to."""
        await self._link.start()

    async def aclose(self) -> None:
        if self._closed:
            return
        self._closed = True
        if await self._link.stop():
            await self.reports.withdraw()
        await self._store.aclose()
        # A file that failed has been warned of, in words that cover this.
        if (lost := self._replica.unsaved()) and not self._fell_back:
            requests = sum(totals.requests for changes in lost for totals in changes.usage.values())
            log.warning(
                "%s is unavailable at shutdown. The usage of %d requests is lost, with any unsaved counts and rests.",
                self._store.place,
                requests,
            )

    async def confirm(self, debits: list[Debit]) -> bool:
        """Record all of the debits or, if other processes have taken the room, refund them all."""
        if self._closed:
            self._state.refund(debits)
            raise shutting_down()
        if self._link.connected and self._store.shared:
            return await self._replica.confirmations.ask(debits)
        for debit in debits:
            self._state.journal.spend(debit.limit.window, debit.expiry, debit.amount)
        return True

    async def owners(self, references: list[str]) -> dict[str, str]:
        """The recorded owner of each of these references, for those that are known."""
        found = await self._find_owners(references)
        if len(found) < len(set(references)) and self._link.connected and self._store.shared:
            await asyncio.sleep(0.05)  # a follow-up can overtake the issuing process's commit
            found = await self._find_owners(references)
        return found

    async def usage(self, days: range) -> list[tuple[UsageRow, Totals]]:
        """A row may come more than once. While the store is unreachable, this is as much as this process knows."""
        rows = []
        for start in range(0, len(days), DAYS_AT_ONCE):
            some = days[start : start + DAYS_AT_ONCE]
            async with self._link.turn_if_connected():
                if self._link.connected:
                    await self._replica.read_usage(some)
            rows += self._replica.usage(some)
        return rows

    async def read_history(self, read: Callable[[Archive, Retention], Awaitable[T]]) -> T:
        """`read` gets the store or, while that is unreachable, what this process has yet to save."""
        async with self._link.turn_if_connected():
            if self._link.connected and self._replica.unsaved():
                await self._link.commit(usage=True)
        if self._link.connected:
            with self._link.disconnecting_on_failure():
                return await read(self._store, self._replica.retention)
        unsaved = MemoryArchive()
        unsaved.add(segment for changes in self._replica.unsaved() for segment in changes.history)
        return await read(unsaved, self._replica.retention)

    async def _find_owners(self, references: list[str]) -> dict[str, str]:
        found = {reference: owner for reference in references if (owner := self._state.pins.get(reference))}
        if self._link.connected and (missing := [reference for reference in references if reference not in found]):
            with self._link.disconnecting_on_failure():
                found |= await self._store.owners(missing)
        return found
