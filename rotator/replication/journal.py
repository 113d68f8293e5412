"""What has changed here and is not yet in the store. Nothing on the request path waits for it."""

import asyncio
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rotator.model.record import Record
from rotator.usage.segments import MAX_RECORDS, Segment
from rotator.usage.totals import MAX_TOKENS, Totals, UsageRow, add_usage, row_with_room

# A fact has a `name`, a `rank` and a time at which it `expires`. Of two with one name the higher
# rank wins, so repeats and reordering are harmless. One that expires at 0 is only told to live processes.
Fact = dict[str, Any]

MAX_CHANGES = 50_000  # of each sort, should the store be unreachable for long
MAX_UNSAVED_HISTORY = 10_000  # requests, likewise


class Bucket(NamedTuple):
    """The part of a window that stops counting at one moment."""

    window: str
    expiry: int


@dataclass
class Changes:
    """What a store is to add to what it holds."""

    facts: dict[str, Fact] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)  # names of facts
    spent: dict[Bucket, int] = field(default_factory=dict)  # a refund is negative
    usage: dict[UsageRow, Totals] = field(default_factory=dict)
    history: list[Segment] = field(default_factory=list)
    owners: dict[str, str] = field(default_factory=dict)  # a response's reference, to its owner

    def __bool__(self) -> bool:
        return any(vars(self).values())


class Journal:
    """Gathers changes until they are taken to the store, and signals when some should go at once."""

    def __init__(self) -> None:
        self.changes = Changes()
        self.urgent = asyncio.Event()

    def hurry(self) -> None:
        self.urgent.set()

    def take(self, *, usage: bool = True) -> Changes:
        """Without `usage`, that and the history stay for a later batch."""
        taken, self.changes = self.changes, Changes()
        if not usage:
            self.changes.usage, taken.usage = taken.usage, {}
            self.changes.history, taken.history = taken.history, []
        self.urgent.clear()
        return taken

    def share(self, fact: Fact) -> None:
        _bounded(self.changes.facts)[fact["name"]] = fact
        self.hurry()

    def drop(self, names: list[str]) -> None:
        for name in names:
            self.changes.facts.pop(name, None)
        self.changes.dropped = (self.changes.dropped + names)[-MAX_CHANGES:]

    def spend(self, window: str, expiry: int, amount: int) -> None:
        spent, bucket = _bounded(self.changes.spent), Bucket(window, expiry)
        spent[bucket] = min(spent.get(bucket, 0) + amount, MAX_TOKENS)
        if not spent[bucket]:
            del spent[bucket]

    def own(self, reference: str, owner: str) -> None:
        _bounded(self.changes.owners)[reference] = owner
        self.hurry()

    def count(self, usage: dict[UsageRow, Totals]) -> None:
        rows = self.changes.usage
        for row, totals in usage.items():
            add_usage(rows, row_with_room(row, rows.__contains__, len(rows)), totals)

    def remember(self, records: list[Record], most: int) -> None:
        """Add to the history. What a store that keeps `most` requests would drop at once is never built or sent."""
        history, most = self.changes.history, min(most, MAX_UNSAVED_HISTORY)
        for start in range(max(len(records) - most, 0), len(records), MAX_RECORDS):
            history.append(Segment.of(records[start : start + MAX_RECORDS]))
        held = sum(segment.size for segment in history)
        while history and held - history[0].size >= most:
            held -= history.pop(0).size

    def forget_expired(self, now: float) -> None:
        """While the store is unreachable, spending that no longer counts must not crowd out the day's."""
        self.changes.spent = {bucket: amount for bucket, amount in self.changes.spent.items() if bucket.expiry > now}


def _bounded(changes: dict[Any, Any]) -> dict[Any, Any]:
    if len(changes) > MAX_CHANGES:
        del changes[next(iter(changes))]
    return changes
