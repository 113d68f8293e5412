"""One process's side of a commit: what it sends to the store, and what it makes of the answer."""

import logging
import secrets
import time
from collections.abc import Iterable
from dataclasses import replace

from rotator.pool.pool import Pool
from rotator.replication.journal import Bucket, Changes
from rotator.replication.reservations import Reservations
from rotator.store.base import Commit, CommitResult, Position, Retention, Store
from rotator.usage.totals import Totals, UsageRow, add_usage

log = logging.getLogger("rotator")

CLOCK_TOLERANCE = 0.05  # seconds
NOTABLE_CLOCK_ERROR = 60
MAX_ROWS_REMEMBERED = 20_000
NAME_MARK = "t"  # the first release's names are random, and lack it


class Committer:
    """Moves the journal into the store and the store's news into the pool. `Sync` decides when.

    Only one batch is ever under way. If its receipt does not come, it is sent again under the same
    serial before anything newer, so the store counts it once whether or not it arrived the first time.
    The methods that reach the store raise StoreError, and must not run side by side.
    """

    def __init__(self, store: Store, pool: Pool) -> None:
        self._store, self._pool, self._state = store, pool, pool.state
        self.name = f"{NAME_MARK}{time.time_ns():016x}{secrets.token_hex(4)}"  # names sort by age
        self.confirmations = Reservations(pool.state)
        self.position: Position | None = None
        self._serial = 0
        self._unacknowledged: Commit | None = None
        self._needs_snapshot = False
        self._needs_restoring = False  # the store has lost its data
        # By day, as far as we know, for when the store is unreachable.
        self._stored_usage: dict[int, dict[UsageRow, Totals]] = {}

    @property
    def retention(self) -> Retention:
        settings = self._pool.snapshot.settings
        return Retention(settings.history_requests, settings.history_days * 86400)

    async def open(self) -> None:
        holdings = await self._store.open()
        self._replace_usage({row.day for row in holdings.usage}, holdings.usage)
        await self.commit()
        now = self._state.now()
        for (window, expiry), amount in holdings.buckets.items():
            if expiry > now:
                self._state.windows.raise_to(window, expiry, amount)

    async def commit(self, *, usage: bool = True) -> None:
        if self._unacknowledged:
            await self._send(self._unacknowledged)
        await self._send(self._next_batch(usage=usage))
        if self._needs_snapshot:
            await self.load_snapshot()
        # Only after the snapshot, so that an operator's reset wins over the cooldown that it cleared.
        if self._needs_restoring:
            await self._restore()

    async def load_snapshot(self) -> None:
        self._pool.take_in(await self._store.facts())
        self._needs_snapshot = False

    async def read_usage(self, days: range) -> None:
        self._replace_usage(days, await self._store.usage(days))

    def usage(self, days: range) -> list[tuple[UsageRow, Totals]]:
        """What the store was last known to hold, and what is on its way there."""
        stored = [entry for day in days for entry in self._stored_usage.get(day, {}).items()]
        return stored + [entry for changes in self.unsaved() for entry in changes.usage.items() if entry[0].day in days]

    def unsaved(self) -> list[Changes]:
        under_way = [self._unacknowledged.changes] if self._unacknowledged else []
        return [changes for changes in [*under_way, self._state.journal.changes] if changes]

    def do_without_store(self) -> None:
        """Keep the journal small while the store is unreachable, however long that is."""
        self._state.journal.forget_expired(self._state.now())
        self.confirmations.grant_waiting()

    def _next_batch(self, *, usage: bool) -> Commit:
        self._serial += 1
        changes = self._state.journal.take(usage=usage)
        return Commit(self.name, self._serial, self._state.now(), changes=changes, calls=self.confirmations.send())

    async def _send(self, batch: Commit) -> None:
        batch.now, batch.since, batch.retention = self._state.now(), self.position, self.retention
        self._unacknowledged = batch
        try:
            receipt = await self._store.commit(batch)
        except BaseException:
            self._unacknowledged = self._as_spending(batch)
            raise
        self._unacknowledged = None
        self._follow_clock(receipt.now, asked_at=batch.now)
        self.confirmations.answer(receipt.rulings)
        self._remember_usage(batch.changes.usage)
        self._read_news(receipt)

    def _as_spending(self, batch: Commit) -> Commit:
        """The batch to send again: its calls cannot wait for that, so they go ahead and are only counted."""
        spent = self.confirmations.grant_sent()
        spent.update(batch.changes.spent)
        changes = replace(batch.changes, spent=dict(spent))
        return Commit(batch.writer, batch.serial, batch.now, changes=changes, floors=batch.floors)

    def _follow_clock(self, theirs: float, asked_at: float) -> None:
        """The store read its clock between our two readings. If that cannot be, ours is off."""
        answered_at = self._state.now()
        if asked_at - CLOCK_TOLERANCE < theirs < answered_at + CLOCK_TOLERANCE:
            return
        error = theirs - (asked_at + answered_at) / 2
        self._state.clock.correct(error)
        if abs(error) > NOTABLE_CLOCK_ERROR:
            log.warning("The time in %s differs from this machine's by %+.0f s, and is kept.", self._store.place, error)

    def _replace_usage(self, days: Iterable[int], usage: dict[UsageRow, Totals]) -> None:
        self._forget_old_usage()
        self._stored_usage |= {day: {} for day in days}
        for row, totals in usage.items():
            self._stored_usage[row.day][row] = totals

    def _remember_usage(self, usage: dict[UsageRow, Totals]) -> None:
        for row, totals in usage.items():
            add_usage(self._stored_usage.setdefault(row.day, {}), row, totals)
        self._forget_old_usage()

    def _forget_old_usage(self) -> None:
        while sum(map(len, self._stored_usage.values())) > MAX_ROWS_REMEMBERED:
            del self._stored_usage[min(self._stored_usage)]

    def _read_news(self, receipt: CommitResult) -> None:
        if self.position and self.position.epoch != receipt.position.epoch:
            self._needs_restoring = True
        self.position = receipt.position
        if receipt.news is None:
            self._needs_snapshot = True
        else:
            self._pool.take_in(receipt.news)

    async def _restore(self) -> None:
        for fact in self._state.facts():
            self._state.journal.share(fact)
        unconfirmed = self.confirmations.unconfirmed()
        batch = self._next_batch(usage=True)
        for name, window in self._state.windows.by_name.items():
            for expiry, amount in window.buckets.items():
                bucket = Bucket(name, expiry)
                batch.floors[bucket] = amount - unconfirmed[bucket]
        self._needs_restoring = False
        await self._send(batch)
