"""Gives the rest of the program access to the store. Operations fall back on local state while it is unreachable."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from rotator.config.settings import Settings
from rotator.errors import shutting_down
from rotator.limits.declared import Limit, Unit
from rotator.limits.windows import Debit
from rotator.replication.committer import Committer
from rotator.replication.link import Link
from rotator.replication.members import Members
from rotator.replication.shared_state import SharedState
from rotator.store.base import Archive, Retention, Store
from rotator.store.memory import MemoryArchive, MemoryStore
from rotator.store.sqlite import SqliteStore
from rotator.usage.totals import Totals, UsageRow

log = logging.getLogger("rotator")
T = TypeVar("T")

# Calls that wait for a reservation also wait behind a read, so each read is small.
DAYS_AT_ONCE = 4
LIMITS_AT_ONCE = 250


def store_for(settings: Settings) -> Store:
    """Returns the store that the settings select: Redis, SQLite with or without a copy on the Hub, or memory."""
    if settings.redis_url:
        from rotator.store.redis import connect  # imported late, since redis takes a tenth of start-up time

        return connect(settings.redis_url.get_secret_value(), settings.redis_timeout)
    if settings.state_repo and settings.state_dir:
        from rotator.store.hub import HubStore  # imported late, since huggingface_hub is as slow

        return HubStore(settings.state_dir, settings.state_repo)
    return SqliteStore(settings.state_dir) if settings.state_dir else MemoryStore()


class Replicator:
    """Connects this process's shared state to the store.

    reserve          records a call's debits if their limits have room, counting every process
    read             learns what all processes have spent against some limits
    flush            saves this process's entries, and fetches those of other processes
    lock             gives a name to one process only, for a time
    members.publish  posts this process's report
    """

    def __init__(self, state: SharedState, settings: Callable[[], Settings]) -> None:
        """`settings` is a function that returns the current settings, which a reload may change."""
        self._store, self._state, self._settings = store_for(settings()), state, settings
        self._committer = Committer(self._store, state, self._retention)
        self._link = Link(self._store, state, self._committer)
        self._closed = False
        self.members = Members(self._link, state.process_id, state.clock)

    @property
    def kind(self) -> str:
        return "memory" if self._fell_back else self._store.kind

    @property
    def place(self) -> str:
        return f"memory, since {self.problem}" if self._fell_back else self._store.place

    @property
    def _fell_back(self) -> bool:
        """Whether a local store has failed, so that state is kept only in memory."""
        return self.problem is not None and not self._store.remote

    @property
    def problem(self) -> str | None:
        """Why the store is degraded, or not in use."""
        return self._link.problem or (f"{self._store.place} is out of memory" if self._committer.is_full else None)

    @property
    def degraded(self) -> bool:
        """Whether the store is unreachable or full. A file that could never be made is neither: `kind` is "memory"."""
        return self._link.is_unreachable or self._committer.is_full

    @property
    def is_unreachable(self) -> bool:
        """Whether the store may hold state that this process cannot see, and cannot be sent this process's changes."""
        return self._link.is_unreachable

    @property
    def is_salvaged(self) -> bool:
        """Whether the store could be read at the start, though it could not be written."""
        return self._link.is_salvaged

    async def start(self) -> None:
        """Returns once the store has opened, or has failed to."""
        await self._link.start()

    async def aclose(self) -> None:
        if self._closed:
            return
        self._closed = True
        if await self._link.stop():
            await self.members.withdraw()
        await self._store.aclose()
        # When a local file failed, the warning already said that state would be lost at exit.
        if (lost := self._committer.unsaved()) and not self._fell_back:
            requests = sum(totals.requests for changes in lost for totals in changes.usage.values())
            log.warning(
                "%s is unavailable at shutdown. The usage of %d requests is lost, with all else that is unsaved.",
                self._store.place,
                requests,
            )

    async def reserve(self, debits: list[Debit]) -> bool:
        """Records all of the debits and returns True. If their limits lack room, refunds them all and returns False."""
        if self._closed:
            self._state.refund(debits)
            raise shutting_down()
        if self._link.connected and self._store.shared:
            return await self._committer.reservations.ask(debits)
        self._state.confirm(debits, by_store=False)
        return True

    async def read(self, limits: list[Limit]) -> None:
        """Updates the local windows with what all processes have spent against these limits.

        It reserves zero in each, since the store's answer to any reservation includes the window's level.
        """
        for start in range(0, len(limits) if self._link.connected else 0, LIMITS_AT_ONCE):
            some, now = limits[start : start + LIMITS_AT_ONCE], self._state.now()
            await self.reserve([Debit(limit, limit.expiry(now), amount=0) for limit in some])

    async def flush(self) -> None:
        """Saves this process's entries and fetches those of others. It returns at once if the store is unreachable."""
        await self.reserve([])

    async def save_copy(self) -> None:
        """Commits all changes, and then updates the store's backup copy if it has one. Raises StoreError on failure."""
        if self._link.connected:
            async with self._link.turn_if_connected():
                await self._link.commit(usage=True)
        await self._store.save_copy()

    async def lock(self, name: str, until: float) -> bool:
        """Tries to take a named lock, which lasts until `until`. Returns True in only one of the processes that ask.

        The lock is a window with a limit of one. While the store is unreachable, it excludes no other process.
        """
        if until <= self._state.now() or self.is_locked(name):
            return False
        self._state.windows.get(name).add(int(until), 1)
        return await self.reserve([Debit(_lock_limit(name), int(until), 1)])

    def is_locked(self, name: str) -> bool:
        """Returns whether this process knows the name to be taken."""
        return not self._state.windows.left(_lock_limit(name), self._state.now())

    async def owners(self, references: list[str]) -> dict[str, str]:
        """Returns the recorded owner of each of these references to responses. Unknown ones are left out."""
        found = await self._find_owners(references)
        if len(found) < len(set(references)) and self._link.connected and self._store.shared:
            await asyncio.sleep(0.05)  # a follow-up request can arrive before the issuing process has committed
            found = await self._find_owners(references)
        return found

    async def usage(self, days: range) -> list[tuple[UsageRow, Totals]]:
        """Returns the usage of these days. A row may appear more than once, and its totals then add up.

        While the store is unreachable, this is only what this process knows.
        """
        rows = []
        for start in range(0, len(days), DAYS_AT_ONCE):
            some = days[start : start + DAYS_AT_ONCE]
            async with self._link.turn_if_connected():
                if self._link.connected:
                    await self._committer.read_usage(some)
            rows += self._committer.usage(some)
        return rows

    async def read_history(self, read: Callable[[Archive, Retention], Awaitable[T]]) -> T:
        """Calls `read` on the stored history or, while the store is unreachable, on this process's unsaved history."""
        async with self._link.turn_if_connected():
            if self._link.connected and self._committer.unsaved():
                await self._link.commit(usage=True)
        if self._link.connected:
            with self._link.disconnecting_on_failure():
                return await read(self._store, self._retention())
        unsaved = MemoryArchive()
        unsaved.add(segment for changes in self._committer.unsaved() for segment in changes.history)
        return await read(unsaved, self._retention())

    async def _find_owners(self, references: list[str]) -> dict[str, str]:
        found = {reference: owner for reference in references if (owner := self._state.pins.get(reference))}
        if self._link.connected and (missing := [reference for reference in references if reference not in found]):
            with self._link.disconnecting_on_failure():
                found |= await self._store.owners(missing)
        return found

    def _retention(self) -> Retention:
        return Retention(self._settings().history_requests, self._settings().history_days * 86400)


def _lock_limit(name: str) -> Limit:
    return Limit(name, "lock", 1, Unit.REQUESTS, "")
