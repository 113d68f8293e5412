"""Adds up the usage of finished requests, by day, client, model and key."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from operator import add
from typing import NamedTuple, TypeVar

from rotator.model.record import NO_FAILURE, AttemptRecord, Record

T = TypeVar("T")

NOTHING = "-"  # stands for the model or key of a request that ended before it had one
OTHER = "other"  # stands for the models or keys that a day has no room for
FIRST_RELEASE = ""  # the key in rows written by the first release, which stored no keys, errors or costs

MAX_USAGE_ROWS = 4_000  # rows in a day that name a key; as many again may follow that name only a model
MAX_KEYS = 1_000  # distinct keys that a process counts in a day, since each costs a write at every commit
MAX_UNSERVED_MODELS = 50  # for each client in a day, since a caller can invent names
# A provider's wild figure must not overflow a store's counter.
MAX_TOKENS = 10**12
MAX_DOLLARS = 10**4  # for one call
COST_UNITS = 10**9  # in a dollar
MAX_DROPPED, MAX_DROPPED_LENGTH = 32, 64  # bound the names of a request's dropped fields, which the caller chose


class UsageRow(NamedTuple):
    """Identifies one row of usage: a day, client, model and key."""

    day: int  # UTC days since the epoch
    client: str  # the client's identity: its name, with `#<serial>` appended if it has a serial
    model: str
    key: str = FIRST_RELEASE  # the key's label

    @property
    def client_name(self) -> str:
        return self.client.partition("#")[0]


class Totals(NamedTuple):
    """The counts in one row of usage. Stores keep the fields in this order."""

    requests: int = 0  # requests that a provider served
    input: int = 0
    output: int = 0
    cached: int = 0
    unserved: int = 0  # the other requests; they may still have used tokens, as when the caller disconnected
    errors: int = 0  # a stream that broke counts both as served and as an error
    cost: int = 0  # in COST_UNITS, of the calls whose price is known
    unpriced: int = 0  # requests whose price is not known
    estimated: int = 0  # requests whose tokens are our estimate
    failed_attempts: int = 0  # on this key and model, whatever became of their requests

    def plus(self, other: "Totals") -> "Totals":
        return Totals._make(map(add, self, other))

    @staticmethod
    def sum(parts: Sequence[tuple[int, ...]]) -> "Totals":
        return Totals._make(map(sum, zip(*parts, strict=True)))


def add_usage(rows: dict[T, Totals], row: T, totals: Totals) -> None:
    rows[row] = rows[row].plus(totals) if row in rows else totals


def row_with_room(row: UsageRow, exists: Callable[[UsageRow], bool], rows_that_day: int) -> UsageRow:
    """Returns the row under which `row` is counted, so that a day has a bounded number of rows.

    Once the day has MAX_USAGE_ROWS, a new row's key becomes OTHER. At twice as many, so does its model.
    store/lua/usage.lua does the same in Redis.
    """
    if rows_that_day < MAX_USAGE_ROWS or exists(row):
        return row
    row = row._replace(key=OTHER)
    if rows_that_day < 2 * MAX_USAGE_ROWS or exists(row):
        return row
    return row._replace(model=OTHER)


class Names(dict[str, str]):
    """Bounds the number of distinct names: each of the first `most` maps to itself, and the rest map to OTHER."""

    def __init__(self, most: int) -> None:
        super().__init__({NOTHING: NOTHING})
        self._most = most

    def __missing__(self, name: str) -> str:
        return self.setdefault(name, name) if len(self) <= self._most else OTHER


class Tally:
    """Adds up requests into rows of usage. It bounds each day's distinct keys, and models that never answered."""

    def __init__(self) -> None:
        self._begin(day=0)

    def rows(self, records: list[Record], calls: list[AttemptRecord]) -> dict[UsageRow, Totals]:
        """Returns the totals of some requests, and of some calls. Tokens and costs count on the key of each call."""
        # This runs for every request, so it works with plain tuples in the order of UsageRow and Totals.
        parts: defaultdict[tuple[int, str, str, str], list[tuple[int, ...]]] = defaultdict(list)
        for record in records:
            attempts, is_served = record.attempts, record.target != ""
            if not (is_served or record.error or attempts):
                continue  # it used nothing; a request for the list of models is an example
            day, client = self._day_of(record.ended), record.identity or record.caller
            key = self._keys[record.last_attempt.key] if attempts else NOTHING
            model = (
                record.target or self._unserved[client][attempts[-1].target if attempts else record.model or NOTHING]
            )
            counts = (is_served, 0, 0, 0, not is_served, record.error is not None)
            parts[day, client, model, key].append((*counts, 0, record.cost is None, record.estimated, 0))
            for attempt in attempts:
                if attempt.outcome not in NO_FAILURE:
                    is_real = attempt.target == record.target or attempt.usage.total
                    model = attempt.target if is_real else self._unserved[client][attempt.target]
                    parts[day, client, model, self._keys[attempt.key]].append(Totals(failed_attempts=1))
        for call in calls:
            sent, received, cached, _, _ = call.usage
            if sent or received or call.cost:
                row = self._day_of(call.ended), call.client, call.target, self._keys[call.key]
                parts[row].append((0, sent, received, cached, 0, 0, round((call.cost or 0) * COST_UNITS), 0, 0, 0))
        return {UsageRow(*row): Totals.sum(added) for row, added in parts.items()}

    def _day_of(self, time: float) -> int:
        if (day := int(time // 86400)) > self._day:
            self._begin(day)
        return day

    def _begin(self, day: int) -> None:
        self._day, self._keys = day, Names(MAX_KEYS)
        self._unserved: defaultdict[str, Names] = defaultdict(partial(Names, MAX_UNSERVED_MODELS))  # by client


def make_storable(records: list[Record]) -> None:
    """Edits records in place, to remove or shorten text from a provider or a caller that is unsafe to store."""
    for record in records:
        if record.error is not None:
            record.error = record.safe_error
        if record.dropped:
            record.dropped = [name[:MAX_DROPPED_LENGTH] for name in record.dropped[:MAX_DROPPED]]
