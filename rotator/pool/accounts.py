"""What ended requests leave in the store: totals of usage, and chunks of history."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

import orjson

from rotator.model.record import Record
from rotator.model.usage import Usage

T = TypeVar("T")

NOTHING = "-"  # the model or key of a request that got no further
OTHER = "other"  # stands for the models or keys that a day has no room for
FIRST_RELEASE = ""  # the key in its rows, which have no errors and no cost either

MOST_USAGE_ROWS = 2_000  # in a day, by key; as many again may follow by model alone
MOST_TOKENS = 10**12  # in one change: a provider's wild figure must not overflow a store's counter
MOST_DOLLARS = 10**6  # likewise
COST_UNITS = 10**9  # in a dollar
MOST_UNSERVED_MODELS = 50  # for each client in a day, since a caller can invent names

CHUNK_RECORDS = 256
RECORD_BYTES = 2048  # an ordinary record has under a third of this


class UsageRow(NamedTuple):
    """Whose usage is added up together."""

    day: int  # UTC days since the epoch
    client: str
    model: str
    key: str = FIRST_RELEASE  # a label


class Totals(NamedTuple):
    """One row of usage. Stores keep the fields in this order."""

    requests: int = 0  # that a provider served
    input: int = 0
    output: int = 0
    cached: int = 0
    unserved: int = 0  # the other requests
    errors: int = 0  # a stream that broke is served, and an error too
    cost: int = 0  # in COST_UNITS, of the requests whose price is known
    unpriced: int = 0  # served requests whose price is not
    estimated: int = 0  # served requests whose tokens are our estimate

    def plus(self, other: "Totals") -> "Totals":
        return Totals._make(map(int.__add__, self, other))

    @classmethod
    def of(cls, records: list[Record]) -> Self:
        served = [record for record in records if record.target]
        costs = [record.cost for record in served if record.cost is not None]
        return cls(
            requests=len(served),
            input=sum([record.usage.input for record in served]),
            output=sum([record.usage.output for record in served]),
            cached=sum([record.usage.cached for record in served]),
            unserved=len(records) - len(served),
            errors=len([record for record in records if record.error]),
            cost=round(min(sum(costs), MOST_DOLLARS) * COST_UNITS),
            unpriced=len(served) - len(costs),
            estimated=len([record for record in served if record.estimated]),
        )


def add_usage(rows: dict[T, Totals], row: T, totals: Totals) -> None:
    rows[row] = rows[row].plus(totals) if row in rows else totals


def row_with_room(row: UsageRow, exists: Callable[[UsageRow], bool], rows_that_day: int) -> UsageRow:
    """Where a row is counted. A day that fills up stops telling keys apart, and later models. See also usage.lua."""
    if rows_that_day < MOST_USAGE_ROWS or exists(row):
        return row
    row = row._replace(key=OTHER)
    if rows_that_day < 2 * MOST_USAGE_ROWS or exists(row):
        return row
    return row._replace(model=OTHER)


class Tally:
    """Adds up requests by day, client, model and key."""

    def __init__(self) -> None:
        self._day = 0
        self._unserved_models: dict[str, set[str]] = {}  # by client

    def rows(self, records: Iterable[Record]) -> dict[UsageRow, Totals]:
        groups: dict[tuple[int, str, str, str], list[Record]] = {}
        for record in records:
            if record.target or record.error or record.attempts:  # a list of models, say, uses nothing
                day = int(record.ended // 86400)
                model = record.target or self._unserved_model(record, day)
                key = record.attempts[-1].key if record.attempts else NOTHING
                groups.setdefault((day, record.caller, model, key), []).append(record)
        return {UsageRow(*row): Totals.of(group) for row, group in groups.items()}

    def _unserved_model(self, record: Record, day: int) -> str:
        if day != self._day:
            self._day, self._unserved_models = day, {}
        model = record.model or NOTHING
        if record.attempts:
            model = f"{record.attempts[-1].provider}/{record.attempts[-1].model}"
        named = self._unserved_models.setdefault(record.caller, set())
        if len(named) < MOST_UNSERVED_MODELS:
            named.add(model)
        return model if model in named else OTHER


@dataclass(frozen=True, slots=True)
class Chunk:
    """Some requests' records as one JSON array, oldest first. Storing them one by one would cost far more."""

    text: bytes
    size: int  # what it counts as against the history's bound: its records, or more if they are unusually long
    ended: float  # its last record's time

    @classmethod
    def of(cls, records: list[Record]) -> Self:
        text = orjson.dumps(records, default=list)  # a Usage becomes an array
        return cls(text, max(len(records), len(text) // RECORD_BYTES), records[-1].ended)


def make_storable(record: Record) -> None:
    """Take out what a provider may have made unfit to keep."""
    if max(record.usage) > MOST_TOKENS:
        record.usage, record.cost = Usage(), None
    if record.error:
        record.error = record.plain_error
