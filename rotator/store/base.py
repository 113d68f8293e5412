"""The contract that every store meets. A store takes and returns values, and knows nothing of the pool.

It holds counters (the windows of declared limits), entries (cooldowns, pauses and the like), and
records (usage, the history, the issuers of responses, and each process's report to the dashboard).
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from rotator.store.changes import Bucket, Changes, Entry
from rotator.usage.totals import Totals, UsageRow

T = TypeVar("T")
Report = dict[str, Any]

USAGE_DAYS = 92
OWNER_SECONDS = 30 * 86400  # as long as OpenAI keeps a response
RECEIPT_SECONDS = 86400  # for which a batch that is sent again is known to be a repeat
REPORT_AFTERLIFE = 900  # seconds for which a lapsed report is kept, so that the charts outlast its process
RESERVATION_SECONDS = 25  # for which a process's reservations stand, unless it renews them
MAX_FEED_ENTRIES = 1000  # a process that has missed more takes a snapshot


class StoreError(Exception):
    """The store did not answer. It may or may not have done what was asked, and may come back."""


class UnusableStoreError(StoreError):
    """Trying again cannot help."""


class Reservation(NamedTuple):
    """What one call asks of one window."""

    window: str
    limit: int
    amount: int
    expiry: int
    known: int = 0  # what the bucket is known to hold, in case the store has lost it
    forfeit: int | None = None  # with one, the amount is reserved for its process; without, it is spent


class Level(NamedTuple):
    """How full a window is."""

    total: int
    first_expiry: int  # 0 if it is empty
    elsewhere: int = 0  # reserved by other processes


class Decision(NamedTuple):
    """Whether a call got all of its reservations or none, and the level of each reservation's window afterwards."""

    granted: bool
    levels: list[Level]


class Position(NamedTuple):
    """How far a process has read a store's change feed."""

    epoch: str  # changes whenever the store has lost its data
    told: int  # how many entries it has announced in this epoch


class Posted(NamedTuple):
    """A process's report to the dashboard. The process is taken to be alive `until` then."""

    report: Report
    until: float


class Retention(NamedTuple):
    """How much history is kept. A segment goes once all of it is past either bound."""

    requests: int
    seconds: float


NO_HISTORY = Retention(0, 0)


@dataclass
class Commit:
    """One process's changes and calls, which a store applies whole, in the order of these fields."""

    writer: str
    serial: int  # a batch whose serial is not above the writer's last is a repeat, and changes nothing
    now: float
    since: Position | None = None
    changes: Changes = field(default_factory=Changes)
    floors: dict[Bucket, int] = field(default_factory=dict)  # the least that buckets hold, after a loss of data
    calls: list[list[Reservation]] = field(default_factory=list)
    retention: Retention = NO_HISTORY  # applied when the batch adds to the history
    earliest_time: float = 0  # that it can be by now, for a store that has a clock of its own


@dataclass
class CommitResult:
    """A store's answer to a batch."""

    now: float  # the store's time, which never steps back
    position: Position
    feed: list[Entry] | None  # what was announced after the batch's `since`; None if that cannot be told
    decisions: list[Decision]  # one for each call, unless the batch was a repeat
    restored: int = 0  # buckets that held less than the batch's `floors` or its calls knew
    is_full: bool = False  # it has run out of memory, and keeps no history


@dataclass
class Salvage:
    """What can still be read from a store that cannot be written."""

    entries: list[Entry] = field(default_factory=list)
    buckets: dict[Bucket, int] = field(default_factory=dict)


@dataclass
class Counts:
    """Counts that a store hands over when it opens, if listing them is cheap."""

    buckets: dict[Bucket, int] = field(default_factory=dict)
    usage: dict[UsageRow, Totals] = field(default_factory=dict)  # of the latest day


class Archive(ABC):
    """The history. A segment's number is that of the one before it, plus its own size."""

    @abstractmethod
    async def last_segment(self) -> int:
        """The highest number, or 0."""

    @abstractmethod
    async def segments(self, numbers: range) -> dict[int, bytes]:
        """The texts of those that are still kept. It may include some that have just expired."""


class Store(Archive):
    """Every method but `listen` ends within a bounded time, and a failure is a StoreError."""

    kind: str
    place: str  # for people; never holds a password
    shared = True  # other processes may be using it
    remote = False  # it is a server, and the operator expects it to be there
    poll_every: float  # seconds of silence after which an idle process asks for the position
    report_life: float  # seconds for which an idle process's report stands

    @abstractmethod
    async def open(self) -> Counts:
        """Called first, and again after any failure."""

    async def may_hold_state(self) -> bool:
        """Returns False if a store that fails to open is known to be empty."""
        return True

    async def salvage(self) -> Salvage | None:
        """Returns what a store that fails to open holds, if it can be read all the same."""
        return None

    async def save_copy(self) -> None:
        """Brings the store's copy up to date, if it has one. It also works after `aclose`."""
        return

    @abstractmethod
    async def aclose(self) -> None:
        """Never fails."""

    @abstractmethod
    async def commit(self, batch: Commit) -> CommitResult: ...

    @abstractmethod
    async def position(self) -> Position:
        """The cheapest way to learn whether the feed has new entries."""

    @abstractmethod
    async def entries(self) -> list[Entry]:
        """A snapshot. It may include some that have just expired."""

    async def listen(self) -> AsyncIterator[list[Entry]]:
        """Yields entries as they are announced, if the store can push them. An empty list says that it has begun to."""
        return
        yield

    @abstractmethod
    async def owners(self, references: list[str]) -> dict[str, str]:
        """What was recorded as the owner of each of these references, for those that are known."""

    @abstractmethod
    async def usage(self, days: range) -> dict[UsageRow, Totals]: ...

    @abstractmethod
    async def post_report(self, writer: str, posted: Posted) -> None: ...

    @abstractmethod
    async def reports(self, now: float) -> dict[str, Posted]:
        """By writer: those that stand, and those that lapsed less than REPORT_AFTERLIFE ago."""


def has_missed_entries(since: Position, position: Position) -> bool:
    return since.epoch != position.epoch or not 0 <= position.told - since.told <= MAX_FEED_ENTRIES


async def within(seconds: float, work: Awaitable[T]) -> T:
    """A time limit that runs in parts, so that a stall of our own loop is not blamed on the store."""
    task, parts = asyncio.ensure_future(work), 4
    try:
        for _ in range(parts):
            await asyncio.wait([task], timeout=seconds / parts)
            if task.done():
                return task.result()
        raise StoreError(f"no answer in {seconds:.1f} s")
    finally:
        if not task.cancel() and not task.cancelled():
            task.exception()  # it ended just as our caller was cancelled, and is not to be logged as unseen
