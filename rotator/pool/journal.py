"""What has changed here and is not yet in the store. Nothing on the request path waits for it."""

import asyncio
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rotator.model.usage import Usage

# A fact has a `name`, a `rank` and a time at which it `expires`. Of two with one name the higher
# rank wins, so repeats and reordering are harmless. One that expires at 0 is only told to live processes.
Fact = dict[str, Any]

MOST_CHANGES = 50_000  # of each sort, should the store be away for long
MOST_USAGE_ROWS = 2_000  # in a day; further models are counted as OTHER_MODELS
OTHER_MODELS = "other"
MOST_TOKENS = 10**12  # in one change: a provider's wild figure must not overflow a store's counter


class Bucket(NamedTuple):
    """The part of a window that stops counting at one moment."""

    window: str
    expiry: int


class UsageRow(NamedTuple):
    """Whose usage is added up together."""

    day: int  # UTC days since the epoch
    client: str
    model: str


class Totals(NamedTuple):
    """The requests and tokens in one row of usage."""

    requests: int = 0
    input: int = 0
    output: int = 0
    cached: int = 0

    def plus(self, other: "Totals") -> "Totals":
        return Totals(
            self.requests + other.requests,
            self.input + other.input,
            self.output + other.output,
            self.cached + other.cached,
        )


@dataclass
class Changes:
    """What a store is to add to what it holds."""

    facts: dict[str, Fact] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)  # names of facts
    spent: dict[Bucket, int] = field(default_factory=dict)  # a refund is negative
    usage: dict[UsageRow, Totals] = field(default_factory=dict)
    owners: dict[str, str] = field(default_factory=dict)  # a response's reference, to the key that issued it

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
        taken, self.changes = self.changes, Changes()
        if not usage:
            self.changes.usage, taken.usage = taken.usage, {}
        self.urgent.clear()
        return taken

    def share(self, fact: Fact) -> None:
        _bounded(self.changes.facts)[fact["name"]] = fact
        self.hurry()

    def drop(self, names: list[str]) -> None:
        for name in names:
            self.changes.facts.pop(name, None)
        self.changes.dropped = (self.changes.dropped + names)[-MOST_CHANGES:]

    def spend(self, window: str, expiry: int, amount: int) -> None:
        spent, bucket = _bounded(self.changes.spent), Bucket(window, expiry)
        spent[bucket] = min(spent.get(bucket, 0) + amount, MOST_TOKENS)
        if not spent[bucket]:
            del spent[bucket]

    def own(self, reference: str, key: str) -> None:
        _bounded(self.changes.owners)[reference] = key
        self.hurry()

    def count(self, now: float, client: str, model: str, usage: Usage) -> None:
        rows, row = self.changes.usage, UsageRow(int(now // 86400), client, model)
        if row not in rows and len(rows) >= MOST_USAGE_ROWS:
            row = row._replace(model=OTHER_MODELS)
        if max(usage.input, usage.output, usage.cached) > MOST_TOKENS:
            usage = Usage()
        request = Totals(1, usage.input, usage.output, usage.cached)
        rows[row] = rows[row].plus(request) if row in rows else request

    def forget_expired(self, now: float) -> None:
        """While the store is away, spending that no longer counts must not crowd out the day's."""
        self.changes.spent = {bucket: amount for bucket, amount in self.changes.spent.items() if bucket.expiry > now}


def _bounded(changes: dict[Any, Any]) -> dict[Any, Any]:
    if len(changes) > MOST_CHANGES:
        del changes[next(iter(changes))]
    return changes
