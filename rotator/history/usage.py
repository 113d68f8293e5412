"""Usage, added up by any of day, client, model and key."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from rotator.model.usage import Usage
from rotator.pipeline.services import Services
from rotator.pool.accounts import COST_UNITS, FIRST_RELEASE, NOTHING, Totals, UsageRow, add_usage
from rotator.providers.prices import listed_tariff

GROUPINGS = UsageRow._fields


@dataclass
class UsageReport:
    """One row for each group, in order, and the figures for all of them together."""

    rows: list[dict[str, Any]]
    total: dict[str, Any]


async def usage_report(
    services: Services, days: int, by: Sequence[str] = (), only: Mapping[str, str] | None = None
) -> UsageReport:
    """Over the last UTC days, today included. `only` picks a client, model or key.

    With no `by`, the rows are the first release's: each client and model that was served or used tokens.
    """
    services.observers.flush()
    today = int(services.clock.now() // 86400)
    stored = await services.store.usage(range(today - days + 1, today + 1))
    report = await asyncio.to_thread(_add_up, stored, by or ("client", "model"), only or {})
    if not by:
        report.rows = [row for row in report.rows if row["requests"] or row["input_tokens"]]
    return report


def _add_up(stored: list[tuple[UsageRow, Totals]], by: Sequence[str], only: Mapping[str, str]) -> UsageReport:
    groups: dict[tuple[str, ...], Totals] = {}
    total = Totals()
    for row, totals in stored:
        names = _names(row)
        if only.items() <= names.items():
            priced = _priced_from_tokens(row.model, totals) if row.key == FIRST_RELEASE else totals
            add_usage(groups, tuple(names[grouping] for grouping in by), priced)
            total = total.plus(priced)
    rows = [dict(zip(by, group, strict=True)) | _figures(totals) for group, totals in sorted(groups.items())]
    return UsageReport(rows, _figures(total))


def _names(row: UsageRow) -> dict[str, str]:
    day = datetime.fromtimestamp(row.day * 86400, UTC).date().isoformat()
    return {"day": day, "client": row.client, "model": row.model, "key": row.key or NOTHING}


def _figures(totals: Totals) -> dict[str, Any]:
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


def _priced_from_tokens(model: str, totals: Totals) -> Totals:
    """The first release stored no cost. Totals show no long prompts or cache writes, so this is an estimate."""
    provider, _, name = model.partition("/")
    if provider == "local":
        return totals
    price = listed_tariff(provider, name).price
    dollars = price and price._replace(long_context=()).cost(Usage(totals.input, totals.output, totals.cached))
    if dollars is None:
        return totals._replace(unpriced=totals.requests)
    return totals._replace(cost=round(dollars * COST_UNITS), estimated=totals.requests)
