"""Reads a day's usage from Redis.

It is written to `totals:v2:<day>`, a hash with a field `<client>|<key>|<model>` for each row, and the row's totals
as a JSON array. Earlier releases left two other hashes, which are read until they expire:

- 0.1 wrote `usage:<day>`, with a field `<column>|<client>|<model>` for each of a row's first four totals.
- 0.2 wrote `totals:v1:<day>`, laid out like `totals:v2`, and added the same counts to 0.1's hash. So only what that
  hash holds beyond `totals:v1` was counted by 0.1.
"""

import orjson

from rotator.usage.totals import FIRST_RELEASE, Totals, UsageRow, add_usage

Hash = dict[bytes, bytes]

HASHES = ("usage", "totals:v1", "totals:v2")  # in the order of the arguments of `rows_of_day`


def rows_of_day(day: int, by_model: Hash, earlier: Hash, current: Hash) -> dict[UsageRow, Totals]:
    """Merges one day's three hashes into rows of usage, counting each request once."""
    rows = _rows(day, earlier)
    counted_twice: dict[UsageRow, Totals] = {}
    for row, totals in rows.items():
        add_usage(counted_twice, row._replace(key=FIRST_RELEASE), totals)
    for field, amount in by_model.items():
        column, client, model = field.decode().split("|", 2)
        row, name = UsageRow(day, client, model, FIRST_RELEASE), Totals._fields[int(column) - 1]
        if (beyond := int(amount) - getattr(counted_twice.get(row, Totals()), name)) > 0:
            add_usage(rows, row, Totals(**{name: beyond}))
    for row, totals in _rows(day, current).items():
        add_usage(rows, row, totals)
    return rows


def _rows(day: int, by_key: Hash) -> dict[UsageRow, Totals]:
    rows = {}
    for field, text in by_key.items():
        client, key, model = field.decode().split("|", 2)
        rows[UsageRow(day, client, model, key)] = Totals(*orjson.loads(text)[: len(Totals._fields)])
    return rows
