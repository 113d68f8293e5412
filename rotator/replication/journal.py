"""Collects this process's changes that are not yet in the store. Nothing on the request path waits for them."""

import asyncio
from typing import Any

from rotator.model.record import Record
from rotator.store.changes import MAX_CHANGES, Bucket, Changes, Entry, Reserved
from rotator.usage.segments import MAX_RECORDS, Segment
from rotator.usage.totals import MAX_TOKENS, Totals, UsageRow, add_usage, row_with_room

MAX_UNSAVED_HISTORY = 10_000  # requests; bounds memory while the store is unreachable


class Journal:
    """Gathers changes until they are taken to the store, and signals when some should go at once."""

    def __init__(self) -> None:
        self.changes = Changes()
        self.urgent = asyncio.Event()

    def hurry(self) -> None:
        """Asks for a commit now, instead of at the next periodic flush."""
        self.urgent.set()

    def take(self, *, usage: bool = True) -> Changes:
        """Removes and returns the changes. With `usage` false, usage and history stay for a later commit."""
        taken, self.changes = self.changes, Changes()
        if not usage:
            self.changes.usage, taken.usage = taken.usage, {}
            self.changes.history, taken.history = taken.history, []
        self.urgent.clear()
        return taken

    def share(self, entry: Entry) -> None:
        _bounded(self.changes.entries)[entry.name] = entry
        self.hurry()

    def spend(self, window: str, expiry: int, amount: int) -> None:
        spent, bucket = _bounded(self.changes.spent), Bucket(window, expiry)
        spent[bucket] = min(spent.get(bucket, 0) + amount, MAX_TOKENS)
        if not spent[bucket]:
            del spent[bucket]

    def reserve(self, window: str, reserved: Reserved) -> None:
        self.changes.reserved[window] = reserved
        self.hurry()

    def own(self, reference: str, owner: str) -> None:
        """Records the owner of a reference to a response."""
        _bounded(self.changes.owners)[reference] = owner
        self.hurry()

    def count(self, usage: dict[UsageRow, Totals]) -> None:
        """Adds to the unsaved usage."""
        rows = self.changes.usage
        for row, totals in usage.items():
            add_usage(rows, row_with_room(row, rows.__contains__, len(rows)), totals)

    def remember(self, records: list[Record], most: int) -> None:
        """Adds records to the unsaved history.

        The store keeps only the last `most` requests, so older records are dropped here and never sent.
        """
        history, most = self.changes.history, min(most, MAX_UNSAVED_HISTORY)
        for start in range(max(len(records) - most, 0), len(records), MAX_RECORDS):
            history.append(Segment.of(records[start : start + MAX_RECORDS]))
        held = sum(segment.size for segment in history)
        while history and held - history[0].size >= most:
            held -= history.pop(0).size

    def forget_expired(self, now: float) -> None:
        """Drops spending that has expired, so that in a long outage it cannot push daily counts out of the journal."""
        self.changes.spent = {bucket: amount for bucket, amount in self.changes.spent.items() if bucket.expiry > now}


def _bounded(changes: dict[Any, Any]) -> dict[Any, Any]:
    """Returns the dictionary, after dropping its oldest item if it has more than MAX_CHANGES."""
    if len(changes) > MAX_CHANGES:
        del changes[next(iter(changes))]
    return changes
