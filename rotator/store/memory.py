"""Keeps state in memory, for as long as the process runs."""

import secrets
from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import takewhile

from cachetools import FIFOCache

from rotator.store.base import (
    EXPIRED_REPORT_SECONDS,
    MAX_FEED_ENTRIES,
    USAGE_DAYS,
    Archive,
    Commit,
    CommitResult,
    Counts,
    Decision,
    Position,
    Posted,
    Retention,
    Store,
    has_missed_entries,
)
from rotator.store.changes import MAX_CHANGES, Changes, Entry
from rotator.store.counters import Buckets, Counters, Holdings, reserving_windows_of, windows_of
from rotator.usage.segments import Segment
from rotator.usage.totals import Totals, UsageRow, add_usage, row_with_room

SWEEP_EVERY = 60


class MemoryArchive(Archive):
    """Segments of history, numbered as they are added."""

    def __init__(self) -> None:
        self._segments: dict[int, Segment] = {}

    def add(self, segments: Iterable[Segment]) -> None:
        for segment in segments:
            self._segments[self._last + segment.size] = segment

    def trim(self, retention: Retention, now: float) -> None:
        def is_past(number: int) -> bool:
            return number <= self._last - retention.requests or self._segments[number].ended + retention.seconds <= now

        for number in list(takewhile(is_past, self._segments)):
            del self._segments[number]

    async def last_segment(self) -> int:
        return self._last

    async def segments(self, numbers: range) -> dict[int, bytes]:
        return {number: self._segments[number].text for number in numbers if number in self._segments}

    @property
    def _last(self) -> int:
        return next(reversed(self._segments), 0)


class MemoryStore(MemoryArchive, Store):
    """The store of a client that has no state folder and no Redis. It is the simplest implementation of `Store`."""

    kind = place = "memory"
    shared = False
    poll_every = report_life = 60

    def __init__(self) -> None:
        super().__init__()
        self._position = Position(secrets.token_hex(8), 0)
        self._now = self._swept_at = 0.0
        self._serials: dict[str, int] = {}
        self._windows: dict[str, Buckets] = {}
        self._holdings: dict[str, Holdings] = {}
        self._entries: dict[str, Entry] = {}
        self._feed: deque[Entry] = deque(maxlen=MAX_FEED_ENTRIES)
        self._usage: defaultdict[int, dict[UsageRow, Totals]] = defaultdict(dict)  # by day
        self._owners: FIFOCache[str, str] = FIFOCache(MAX_CHANGES)
        self._reports: dict[str, Posted] = {}

    async def open(self) -> Counts:
        return Counts()

    async def aclose(self) -> None:
        pass

    async def commit(self, batch: Commit) -> CommitResult:
        self._now = max(self._now, batch.now)
        decisions: list[Decision] = []
        restored = 0
        if batch.serial > self._serials.get(batch.writer, 0):
            self._serials[batch.writer] = batch.serial
            self._keep_entries(batch.changes)
            self._keep_records(batch.changes)
            if batch.changes.history:
                self.add(batch.changes.history)
                self.trim(batch.retention, self._now)
            decisions, restored = self._count(batch)
        if self._now > self._swept_at + SWEEP_EVERY:
            self._sweep()
        return CommitResult(self._now, self._position, self._feed_since(batch.since), decisions, restored)

    async def position(self) -> Position:
        return self._position

    async def entries(self) -> list[Entry]:
        return list(self._entries.values())

    async def owners(self, references: list[str]) -> dict[str, str]:
        return {name: self._owners[name] for name in references if name in self._owners}

    async def usage(self, days: range) -> dict[UsageRow, Totals]:
        return {row: totals for day in days for row, totals in self._usage.get(day, {}).items()}

    async def post_report(self, writer: str, posted: Posted) -> None:
        self._reports[writer] = posted

    async def reports(self, now: float) -> dict[str, Posted]:
        return {
            writer: posted for writer, posted in self._reports.items() if posted.until + EXPIRED_REPORT_SECONDS > now
        }

    def _keep_entries(self, changes: Changes) -> None:
        for name, entry in changes.entries.items():
            if name in self._entries and self._entries[name].version >= entry.version:
                continue
            if entry.expires > self._now:
                self._entries[name] = entry
            self._feed.append(entry)
            self._position = Position(self._position.epoch, self._position.told + 1)

    def _keep_records(self, changes: Changes) -> None:
        for row, totals in changes.usage.items():
            rows = self._usage[row.day]
            add_usage(rows, row_with_room(row, rows.__contains__, len(rows)), totals)
        self._owners.update(changes.owners)

    def _count(self, batch: Commit) -> tuple[list[Decision], int]:
        windows = {name: self._windows.pop(name, {}) for name in windows_of(batch)}
        holdings = {name: self._holdings.pop(name, {}) for name in reserving_windows_of(batch)}
        counters = Counters(windows, holdings, self._now)
        decisions = counters.apply(batch)
        self._windows.update({name: buckets for name, buckets in counters.windows.items() if buckets})
        self._holdings.update({name: by_owner for name, by_owner in counters.holdings.items() if by_owner})
        return decisions, counters.restored

    def _feed_since(self, since: Position | None) -> list[Entry] | None:
        if since is None or has_missed_entries(since, self._position):
            return None
        unread = self._position.told - since.told
        return list(self._feed)[-unread:] if unread else []

    def _sweep(self) -> None:
        now = self._swept_at = self._now
        self._entries = {name: entry for name, entry in self._entries.items() if entry.expires > now}
        self._windows = {name: buckets for name, buckets in self._windows.items() if max(buckets) > now}
        for day in [day for day in self._usage if day <= now // 86400 - USAGE_DAYS]:
            del self._usage[day]
