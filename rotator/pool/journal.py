"""What has changed here and is not yet in the store. Nothing on the request path waits for it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rotator.model.usage import Usage

# A fact has a `name`, a `rank` and a time at which it `expires`. Of two with one name the higher
# rank wins, so repeats and reordering are harmless.
Fact = dict[str, Any]

MOST_CHANGES = 50_000  # of each sort, should the store be away for long
MOST_USAGE_ROWS = 2_000


@dataclass
class Changes:
    facts: dict[str, Fact] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    spent: dict[tuple[str, int], int] = field(default_factory=dict)  # by window and expiry
    usage: dict[tuple[int, str, str], list[int]] = field(default_factory=dict)  # by day, client and model
    owners: dict[str, str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(vars(self).values())


class Journal:
    def __init__(self) -> None:
        self.changes = Changes()
        self.hurry: Callable[[], None] = lambda: None

    def take(self) -> Changes:
        taken, self.changes = self.changes, Changes()
        return taken

    def share(self, fact: Fact) -> None:
        _bounded(self.changes.facts)[fact["name"]] = fact
        self.hurry()

    def drop(self, names: list[str]) -> None:
        for name in names:
            self.changes.facts.pop(name, None)
        self.changes.dropped = (self.changes.dropped + names)[-MOST_CHANGES:]

    def spend(self, window: str, expiry: int, amount: int) -> None:
        spent = _bounded(self.changes.spent)
        spent[window, expiry] = spent.get((window, expiry), 0) + amount

    def own(self, reference: str, key: str) -> None:
        _bounded(self.changes.owners)[reference] = key
        self.hurry()

    def count(self, now: float, client: str, model: str, usage: Usage) -> None:
        rows, day = self.changes.usage, int(now // 86400)
        if (row := rows.get((day, client, model))) is None:
            row = rows.setdefault((day, client, model if len(rows) < MOST_USAGE_ROWS else "other"), [0, 0, 0, 0])
        row[0] += 1
        row[1] += usage.input
        row[2] += usage.output
        row[3] += usage.cached


def _bounded(changes: dict[Any, Any]) -> dict[Any, Any]:
    if len(changes) > MOST_CHANGES:
        del changes[next(iter(changes))]
    return changes
