"""Reports usage, grouped by any of day, client, model and key."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from rotator.model.usage import Bill, Usage
from rotator.pipeline.services import Services
from rotator.providers.prices import table_tariff
from rotator.usage.totals import COST_UNITS, FIRST_RELEASE, NOTHING, Totals, UsageRow

GROUPINGS = UsageRow._fields

Figures = dict[str, Any]


class UsageReport:
    """The usage of some days. Building or grouping a large report is slow, so callers do it on a thread."""

    def __init__(self, stored: list[tuple[UsageRow, Totals]], only: Mapping[str, str]) -> None:
        named = ((_names(row), _priced(row, totals)) for row, totals in stored)
        self._rows = [(names, totals) for names, totals in named if only.items() <= names.items()]

    def by(self, *groupings: str) -> list[Figures]:
        """Returns one row of figures for each group, sorted by the groups' names."""
        groups: defaultdict[tuple[str, ...], list[Totals]] = defaultdict(list)
        for names, totals in self._rows:
            groups[tuple(names[grouping] for grouping in groupings)].append(totals)
        return [dict(zip(groupings, group, strict=True)) | _figures(groups[group]) for group in sorted(groups)]

    def served(self) -> list[Figures]:
        """Returns a row for each client and model that was served or used tokens."""
        return [row for row in self.by("client", "model") if row["requests"] or row["input_tokens"]]

    def total(self) -> Figures:
        return _figures([totals for _, totals in self._rows])


async def usage_report(services: Services, days: int, only: Mapping[str, str] | None = None) -> UsageReport:
    """Returns the usage of the last `days` UTC days, today included. `only` selects a client, model or key."""
    services.observers.flush()
    today = int(services.clock.now() // 86400)
    stored = await services.store.usage(range(today - days + 1, today + 1))
    return await asyncio.to_thread(UsageReport, stored, only or {})


def _names(row: UsageRow) -> dict[str, str]:
    day = datetime.fromtimestamp(row.day * 86400, UTC).date().isoformat()
    return {"day": day, "client": row.client_name, "model": row.model, "key": row.key or NOTHING}


def _figures(parts: list[Totals]) -> Figures:
    totals = Totals.sum([Totals(), *parts])
    known_cost = totals.cost / COST_UNITS
    return {
        "requests": totals.requests,
        "errors": totals.errors,
        "total": totals.requests + totals.unserved,
        "failed_attempts": totals.failed_attempts,
        "input_tokens": totals.input,
        "output_tokens": totals.output,
        "cached_tokens": totals.cached,
        "cost": None if totals.unpriced else known_cost,
        "known_cost": known_cost,
        "unpriced": totals.unpriced,
        "estimated": totals.estimated > 0,
    }


def _priced(row: UsageRow, totals: Totals) -> Totals:
    """Returns the totals, with a cost added if the row is from the first release, which stored none.

    The cost is an estimate, since totals do not show long prompts or cache writes.
    """
    provider, _, name = row.model.partition("/")
    if row.key != FIRST_RELEASE or provider == "local":
        return totals
    price = table_tariff(provider, name).price
    dollars = price and price._replace(long_context=()).cost(Bill(Usage(totals.input, totals.output, totals.cached)))
    if dollars is None:
        return totals._replace(unpriced=totals.requests)
    return totals._replace(cost=round(dollars * COST_UNITS), estimated=totals.requests)
