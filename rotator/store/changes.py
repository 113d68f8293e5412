"""Defines what a process sends to its store: replicated entries, spending, usage and history."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

from rotator.usage.segments import Segment
from rotator.usage.totals import Totals, UsageRow

MAX_CHANGES = 50_000  # of each kind; bounds memory while the store is unreachable


class Entry(NamedTuple):
    """One piece of replicated state, such as a cooldown.

    Of two entries with one name the higher version wins, so repeats and reordering are harmless.
    An entry that expires at 0 is a message: running processes get it, and it is not stored.
    """

    name: str  # "<sort>|<key>"
    version: float
    expires: float
    fields: dict[str, Any]

    def encode(self) -> bytes:
        """Returns the JSON that stores hold. They call the version `rank`."""
        return orjson.dumps({"name": self.name, "rank": self.version, "expires": self.expires, **self.fields})

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Entry":
        """Builds an entry from its stored JSON. Raises KeyError, TypeError or ValueError if that is malformed."""
        fields = dict(stored)
        return cls(str(fields.pop("name")), float(fields.pop("rank")), float(fields.pop("expires")), fields)


def decode_entries(texts: Iterable[bytes | str]) -> list[Entry]:
    """Decodes entries, and skips any text that is not one, since anyone may publish on a Redis channel."""
    entries = []
    for text in texts:
        try:
            entries.append(Entry.from_json(orjson.loads(text)))
        except (KeyError, TypeError, ValueError):
            continue
    return entries


class Bucket(NamedTuple):
    """The part of a window that stops counting at one moment."""

    window: str
    expiry: int


class Reserved(NamedTuple):
    """The total that one process has reserved in one window. It replaces the total that the process last sent."""

    amount: int
    forfeit: int  # what is charged instead if the process stops renewing the reservation
    expiry: int  # of the bucket that the forfeit goes into


@dataclass
class Changes:
    """What a store is to add to what it holds."""

    entries: dict[str, Entry] = field(default_factory=dict)
    spent: dict[Bucket, int] = field(default_factory=dict)  # a refund is negative
    floors: dict[Bucket, int] = field(default_factory=dict)  # what usage shows was spent before a budget was set
    reserved: dict[str, Reserved] = field(default_factory=dict)  # by window
    usage: dict[UsageRow, Totals] = field(default_factory=dict)
    history: list[Segment] = field(default_factory=list)
    owners: dict[str, str] = field(default_factory=dict)  # a response's reference, to its owner

    def __bool__(self) -> bool:
        return any(vars(self).values())
