"""Defines the interface of every store. A store takes and returns values, and knows nothing of the pool.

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
RECEIPT_SECONDS = 86400  # how long a writer's last serial is kept, to recognise a batch that is sent again
EXPIRED_REPORT_SECONDS = 900  # seconds for which an expired report is kept, so that charts still show an ended process
RESERVATION_SECONDS = 25  # how long a process's reservations last unless it renews them
MAX_FEED_ENTRIES = 1000  # the change feed's length; a process that has missed more loads a snapshot


class StoreError(Exception):
    """The store did not answer. It may or may not have done what was asked, and may come back."""


class UnusableStoreError(StoreError):
    """The store has failed in a way that retrying cannot fix, such as a damaged file."""


class Reservation(NamedTuple):
    """One call's request for room in one window."""

    window: str
    limit: int
    amount: int
    expiry: int  # identifies the bucket
    known: int = 0  # what the sender knows the bucket to hold, in case the store has lost it
    # If set, the amount is only reserved, and this much is charged should the process die. If None, it is spent now.
    forfeit: int | None = None


class Level(NamedTuple):
    """How full a window is."""

    total: int
    first_expiry: int  # when its oldest bucket expires; 0 if it is empty
    elsewhere: int = 0  # reserved by other processes


class Decision(NamedTuple):
    """Whether a call got all of its reservations or none, and the level of each reservation's window afterwards."""

    granted: bool
    levels: list[Level]


class Position(NamedTuple):
    """How far a process has read a store's change feed."""

    epoch: str  # changes whenever the store has lost its data
    told: int  # how many entries the store has ever added to its feed


class Posted(NamedTuple):
    """A process's report to the dashboard. The process is presumed alive up to the time `until`."""

    report: Report
    until: float


class Retention(NamedTuple):
    """How much history is kept. A segment is deleted once all of its requests are past either bound."""

    requests: int
    seconds: float


NO_HISTORY = Retention(0, 0)


@dataclass
class Commit:
    """A batch of one process's changes and calls. A store applies it atomically: `changes`, `floors`, then `calls`."""

    writer: str  # the id of the process
    serial: int  # a batch whose serial is not above the writer's last is a repeat, and changes nothing
    now: float
    since: Position | None = None  # how far the writer has read the change feed
    changes: Changes = field(default_factory=Changes)
    floors: dict[Bucket, int] = field(default_factory=dict)  # minimum counts, sent to repair a loss of data
    calls: list[list[Reservation]] = field(default_factory=list)
    retention: Retention = NO_HISTORY  # applied when the batch adds to the history
    earliest_time: float = 0  # a lower bound on the present time, for a store that has its own clock


@dataclass
class CommitResult:
    """A store's answer to a batch."""

    now: float  # the store's time, which never steps back
    position: Position
    feed: list[Entry] | None  # the entries added after the batch's `since`; None if a snapshot is needed instead
    decisions: list[Decision]  # one for each call, unless the batch was a repeat
    restored: int = 0  # how many buckets had to be raised to the batch's `floors` or a reservation's `known`
    is_full: bool = False  # the store has run out of memory, and is dropping history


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
    """Reads the request history, which is kept in numbered segments.

    A segment's number is the previous segment's number plus its own size.
    """

    @abstractmethod
    async def last_segment(self) -> int:
        """Returns the highest segment number, or 0 if there are no segments."""

    @abstractmethod
    async def segments(self, numbers: range) -> dict[int, bytes]:
        """Returns the text of each stored segment in the range, by number. Some may have just expired."""


class Store(Archive):
    """Holds the state that processes share.

    Every method except `listen` ends within a bounded time, and reports a failure by raising StoreError.
    """

    kind: str
    place: str  # where the store is, for messages; never contains a password
    shared = True  # other processes may be using it
    remote = False  # it is a server, and the operator expects it to be there
    poll_every: float  # seconds of silence after which an idle process asks for the position
    report_life: float  # seconds for which an idle process's report is valid

    @abstractmethod
    async def open(self) -> Counts:
        """Opens the store. It is called first, and again after any failure."""

    async def may_hold_state(self) -> bool:
        """Returns False if a store that fails to open is known to be empty."""
        return True

    async def salvage(self) -> Salvage | None:
        """Returns the contents of a store that fails to open, or None if it cannot even be read."""
        return None

    async def save_copy(self) -> None:
        """Updates the store's backup copy, if it has one. This also works after `aclose`."""
        return

    @abstractmethod
    async def aclose(self) -> None:
        """Closes the store. It never raises."""

    @abstractmethod
    async def commit(self, batch: Commit) -> CommitResult:
        """Applies a batch, unless it is a repeat, and returns the decisions on its calls and the new feed entries."""

    @abstractmethod
    async def position(self) -> Position:
        """Returns the end of the change feed. This is the cheapest way to learn whether there are new entries."""

    @abstractmethod
    async def entries(self) -> list[Entry]:
        """Returns a snapshot of all stored entries. Some may have just expired."""

    async def listen(self) -> AsyncIterator[list[Entry]]:
        """Yields new entries, if the store can push them. An empty list signals that the subscription has begun."""
        return
        yield

    @abstractmethod
    async def owners(self, references: list[str]) -> dict[str, str]:
        """Returns the recorded owner of each of these references to responses. Unknown ones are left out."""

    @abstractmethod
    async def usage(self, days: range) -> dict[UsageRow, Totals]: ...

    @abstractmethod
    async def post_report(self, writer: str, posted: Posted) -> None: ...

    @abstractmethod
    async def reports(self, now: float) -> dict[str, Posted]:
        """Returns each writer's report, if it is valid or expired less than EXPIRED_REPORT_SECONDS seconds ago."""


def has_missed_entries(since: Position, position: Position) -> bool:
    """Returns True if the change feed cannot bring a reader from `since` to `position`, so it needs a snapshot."""
    return since.epoch != position.epoch or not 0 <= position.told - since.told <= MAX_FEED_ENTRIES


async def within(seconds: float, work: Awaitable[T]) -> T:
    """Awaits `work`, and raises StoreError if it takes longer than `seconds`.

    The wait is split into parts. A stall of our own event loop then uses up only one, and is not blamed on the store.
    """
    task, parts = asyncio.ensure_future(work), 4
    try:
        for _ in range(parts):
            await asyncio.wait([task], timeout=seconds / parts)
            if task.done():
                return task.result()
        raise StoreError(f"no answer in {seconds:.1f} s")
    finally:
        if not task.cancel() and not task.cancelled():
            task.exception()  # it may have failed as our caller was cancelled; stops asyncio logging that
