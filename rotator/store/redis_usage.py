"""Reading a day's usage from Redis, where it is kept twice.

`usage:<day>` is the first release's hash, which its replicas read and add to. It has a field
`<column>|<client>|<model>` for each of a row's first four totals. `totals:v1:<day>` has a field
`<client>|<key>|<model>` with all of a row's totals, as a JSON array. We add to both, so whatever
the first holds beyond the second was counted by the first release.
"""

import orjson

from rotator.usage.totals import FIRST_RELEASE, Totals, UsageRow, add_usage

Hash = dict[bytes, bytes]


def rows_of_day(day: int, by_model: Hash, by_key: Hash) -> dict[UsageRow, Totals]:
    rows: dict[UsageRow, Totals] = {}
    ours: dict[UsageRow, Totals] = {}
    for field, text in by_key.items():
        client, key, model = field.decode().split("|", 2)
        totals = rows[UsageRow(day, client, model, key)] = Totals(*orjson.loads(text)[: len(Totals._fields)])
        add_usage(ours, UsageRow(day, client, model, FIRST_RELEASE), totals)
    for field, amount in by_model.items():
        column, client, model = field.decode().split("|", 2)
        row, name = UsageRow(day, client, model, FIRST_RELEASE), Totals._fields[int(column) - 1]
        if (theirs := int(amount) - getattr(ours.get(row, Totals()), name)) > 0:
            add_usage(rows, row, Totals(**{name: theirs}))
    return rows
