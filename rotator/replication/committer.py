"""Builds this process's commits, and applies the store's answers."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from math import inf

from rotator.replication.reservations import Reservations
from rotator.replication.shared_state import SharedState
from rotator.store.base import Commit, CommitResult, Position, Retention, Store
from rotator.store.changes import Bucket, Changes
from rotator.usage.totals import Totals, UsageRow, add_usage

log = logging.getLogger("rotator")

NOTABLE_CLOCK_ERROR = 60  # seconds
MAX_ROWS_REMEMBERED = 20_000


class Committer:
    """Commits the journal to the store, and applies the store's change feed to the shared state. `Link` decides when.

    Only one batch is ever in flight. If its result does not arrive, it is sent again under the same serial before
    anything newer, so the store counts it once whether or not it arrived the first time. The methods that reach the
    store raise StoreError, and must not run concurrently.
    """

    def __init__(self, store: Store, state: SharedState, retention: Callable[[], Retention]) -> None:
        self._store, self._state, self._retention = store, state, retention
        self.reservations = Reservations(state)
        self.position: Position | None = None
        self.is_full = False
        self._serial = 0
        self._unacknowledged: Commit | None = None
        self._needs_snapshot = False
        self.may_have_lost_data = False  # if set, the next commit writes all that we know back to the store
        # The usage that the store was last known to hold, by day. It is used while the store is unreachable.
        self._stored_usage: dict[int, dict[UsageRow, Totals]] = {}

    async def open(self) -> None:
        counts = await self._store.open()
        self._replace_usage({row.day for row in counts.usage}, counts.usage)
        self.may_have_lost_data = self.position is not None  # the store may have restarted from an older copy
        await self.commit()
        self._take_counts(counts.buckets)

    async def salvage(self) -> bool:
        """Loads the contents of a store that cannot be written. Returns False if it cannot be read either."""
        if salvage := await self._store.salvage():
            self._state.receive(salvage.entries)
            self._take_counts(salvage.buckets)
        return salvage is not None

    async def commit(self, *, usage: bool = True) -> None:
        """Sends the journal and the waiting calls. With `usage` false, usage and history wait for a later commit."""
        if self._unacknowledged:
            await self._send(self._unacknowledged)
        await self._send(self._next_batch(usage=usage))
        if self.may_have_lost_data:
            await self._restore()
        elif self._needs_snapshot:
            await self.load_snapshot()

    async def load_snapshot(self) -> None:
        """Merges all of the store's entries, and queues for writing any of ours that the store lacks."""
        ours, stored = list(self._state.entries()), await self._store.entries()
        self._state.receive(stored)
        self._needs_snapshot = False
        versions, now = {entry.name: entry.version for entry in stored}, self._state.now()
        for entry in ours:
            is_lacking = entry.version > versions.get(entry.name, -inf) and entry.expires > now
            if is_lacking and entry.name not in self._state.journal.changes.entries:
                self._state.journal.share(entry)

    async def read_usage(self, days: range) -> None:
        self._replace_usage(days, await self._store.usage(days))

    def usage(self, days: range) -> list[tuple[UsageRow, Totals]]:
        """Returns the usage that the store was last known to hold, plus the usage that is not yet saved."""
        stored = [entry for day in days for entry in self._stored_usage.get(day, {}).items()]
        return stored + [entry for changes in self.unsaved() for entry in changes.usage.items() if entry[0].day in days]

    def unsaved(self) -> list[Changes]:
        """Returns the changes that the store has not acknowledged: the batch in flight, and the journal."""
        under_way = [self._unacknowledged.changes] if self._unacknowledged else []
        return [changes for changes in [*under_way, self._state.journal.changes] if changes]

    def do_without_store(self) -> None:
        """Answers the waiting calls locally, since the store is unreachable.

        It also drops expired spending, which keeps the journal small however long the outage lasts.
        """
        self._state.journal.forget_expired(self._state.now())
        self.reservations.answer_waiting_alone()

    def _next_batch(self, *, usage: bool) -> Commit:
        self._serial += 1
        changes = self._state.journal.take(usage=usage)
        return Commit(
            self._state.process_id, self._serial, self._state.now(), changes=changes, calls=self.reservations.send()
        )

    async def _send(self, batch: Commit) -> None:
        batch.now, batch.since, batch.retention = self._state.now(), self.position, self._retention()
        batch.earliest_time = self._state.clock.earliest_store_time()
        self._unacknowledged = batch
        try:
            result = await self._store.commit(batch)
        except BaseException:
            self._unacknowledged = self._batch_to_resend(batch)
            raise
        self._unacknowledged = None
        self._follow_clock(result.now, asked_at=batch.now)
        self.reservations.answer(result.decisions)
        self._remember_usage(batch.changes.usage)
        self._read_feed(result)
        self._log_warnings(result)

    def _log_warnings(self, result: CommitResult) -> None:
        if result.is_full and not self.is_full:
            log.warning("%s is out of memory. Its history makes way, and limits still hold.", self._store.place)
        if result.restored:
            log.warning("%s had lost %d counts of limits, which are put back.", self._store.place, result.restored)
        self.is_full = result.is_full

    def _take_counts(self, buckets: dict[Bucket, int]) -> None:
        now = self._state.now()
        for (window, expiry), amount in buckets.items():
            if expiry > now:
                self._state.windows.get(window).raise_to(expiry, amount)

    def _batch_to_resend(self, batch: Commit) -> Commit:
        """Returns the batch to send again after a failed commit.

        Its calls cannot wait for that, so they are answered locally now. Those that are granted become plain spending.
        """
        spent = self.reservations.answer_sent_alone()
        spent.update(batch.changes.spent)
        changes = replace(batch.changes, spent=dict(spent))
        return Commit(batch.writer, batch.serial, batch.now, changes=changes, floors=batch.floors)

    def _follow_clock(self, theirs: float, asked_at: float) -> None:
        step = self._state.clock.follow_store(theirs, asked_at)
        if abs(step) > NOTABLE_CLOCK_ERROR:
            log.warning("The time in %s differs from this machine's by %+.0f s, and is kept.", self._store.place, step)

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

    def _read_feed(self, result: CommitResult) -> None:
        if self.position and (
            self.position.epoch != result.position.epoch or self.position.told > result.position.told
        ):
            self.may_have_lost_data = True
        self.position = result.position
        if result.feed is None:
            self._needs_snapshot = True
        else:
            self._state.receive(result.feed)

    async def _restore(self) -> None:
        """Writes this process's entries, reservations and counts back to a store that may have lost data."""
        await self.load_snapshot()
        self._state.renew_reservations()
        unconfirmed = self.reservations.unconfirmed()
        batch = self._next_batch(usage=True)
        for name, window in self._state.windows.by_name.items():
            for expiry, amount in window.buckets.items():
                bucket = Bucket(name, expiry)
                batch.floors[bucket] = amount - unconfirmed[bucket]
        self.may_have_lost_data = False
        await self._send(batch)
