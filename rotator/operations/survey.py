"""Counts, searches and pages the keys, in a pool of any size."""

import asyncio
from collections import Counter, defaultdict
from itertools import islice
from math import inf
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from rotator.config.values import split_list
from rotator.limits.declared import Limit
from rotator.model.key import Key
from rotator.operations.paging import MAX_PAGE, Lower, Paging, in_turns
from rotator.operations.sharing import is_shared
from rotator.operations.usage import usage_report
from rotator.pipeline.services import Services
from rotator.pool.report import ProviderReport
from rotator.pool.status import STATES, Row, Status
from rotator.routing.provider import Provider
from rotator.routing.snapshot import MAX_MODEL_NAME_LENGTH

# One query reads MIN_READ limits from the store, plus READ_A_SECOND for each second since the last, up to MAX_READ.
# If the pool has more, the next query continues where this one stopped.
MIN_READ, MAX_READ, READ_A_SECOND = 2000, 25_000, 500
ATTENTION = "attention"

_Entry = tuple[ProviderReport, Key]


class KeyQuery(Paging):
    """Which keys to list. An empty filter matches every key."""

    state: Annotated[str, Field(pattern=f"^({'|'.join((*STATES, ATTENTION))})$"), Lower] = ""
    provider: Annotated[str, Lower] = ""
    model: Annotated[str, Field(max_length=MAX_MODEL_NAME_LENGTH)] = ""  # states are then for that model alone
    order: Annotated[Literal["attention", "configuration"], Lower] = "configuration"
    # Just these keys, in this order, whatever the filters say.
    labels: Annotated[tuple[str, ...], Field(max_length=MAX_PAGE), BeforeValidator(split_list)] = ()

    def takes(self, key: Key, status: Status) -> bool:
        in_state = status.urgency > 0 if self.state == ATTENTION else self.state in ("", status.state)
        return in_state and (not self.q or self.finds(f"{key.label} {key.group.partition(':')[2]} {status.words}"))


class Survey:
    """Reports the state of keys. The admin API, the dashboard and the metrics all get it from here."""

    def __init__(self, services: Services) -> None:
        self._services, self._pool, self._store, self._now = services, services.pool, services.store, services.clock.now
        self._models_in_usage: dict[str, dict[str, bool]] = {}  # by provider and model: whether it was served
        self._next_key, self._last_read = 0, -inf  # the key whose limits are read next; the time of the last read

    async def find(self, query: KeyQuery) -> Row:
        """Returns a page of the keys that match, and counts over all keys."""
        await self._learn_models()
        reports = {provider.name: self._report(provider) for provider in self._pool.snapshot.remote}
        chosen = self._chosen(reports, query)
        await self._read_next_limits([*reports.values(), *(chosen.values() if query.model else ())])
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        found: dict[int, list[_Entry]] = defaultdict(list)  # by urgency
        async for report, key in in_turns(_entries(list(reports.values()))):
            name, status = report.provider.name, report.overall(key, self._now())
            counts[name][status.state] += 1
            counts[name][ATTENTION] += status.urgency > 0
            if name in chosen:
                status = chosen[name].overall(key, self._now()) if query.model else status
                if query.takes(key, status):
                    found[status.urgency if query.order == ATTENTION else 0].append((chosen[name], key))
        matching = [entry for urgency in sorted(found, reverse=True) for entry in found[urgency]]
        page = self._labelled(query.labels, reports | chosen) if query.labels else query.page(matching)
        return {
            "keys": await self._read_and_describe(page),
            "total": sum(len(report.provider.keys) for report in reports.values()),
            "matching": len(matching),
            "counts": _all_counts(sum(counts.values(), Counter())),
            "providers": [self._provider_row(report, counts[name]) for name, report in reports.items()],
        }

    async def look_at(self, entries: list[tuple[Provider, Key]]) -> list[Row]:
        """Returns the state of these keys, as all processes on the store know it."""
        await self._learn_models()
        reports = {provider: self._report(provider) for provider in {provider for provider, _ in entries}}
        return await self._read_and_describe([(reports[provider], key) for provider, key in entries])

    def describe(self, entries: list[tuple[Provider, Key]]) -> list[Row]:
        """Returns the state of these keys as this process knows it, without asking the store."""
        reports = {provider: self._report(provider) for provider in {provider for provider, _ in entries}}
        return [reports[provider].describe(key, self._now()) for provider, key in entries]

    def known_only_here(self, most: int) -> list[Row]:
        """Returns the calls in flight and learned quotas that only this process knows, for other processes' dashboards.

        It covers up to `most` keys of each provider: first the busy ones, and then the others in order.
        """
        in_flight, now, rows = self._pool.state.in_flight, self._now(), []
        for provider in self._pool.snapshot.remote:
            report = self._report(provider)
            busy = [provider.by_fingerprint[mark] for mark in in_flight if mark in provider.by_fingerprint]
            for key in islice(dict.fromkeys(busy + provider.keys[:most]), most):
                row = {"label": key.label, "in_flight": in_flight[key.fingerprint], "models": report.learned(key, now)}
                if row["in_flight"] or row["models"]:
                    rows.append(row)
        return rows

    def _report(self, provider: Provider, only_model: str = "") -> ProviderReport:
        return ProviderReport(self._pool, provider, self._models_in_usage.get(provider.name, {}), only_model)

    def _chosen(self, reports: dict[str, ProviderReport], query: KeyQuery) -> dict[str, ProviderReport]:
        """Returns the reports of the providers that a query selects. Its model may be written as provider/model."""
        provider, model = query.provider, query.model
        prefix, _, rest = model.partition("/")
        if rest and prefix in reports and provider in ("", prefix):
            provider, model = prefix, rest
        return {
            name: self._report(report.provider, model) if model else report
            for name, report in reports.items()
            if provider in ("", name)
        }

    def _labelled(self, labels: tuple[str, ...], reports: dict[str, ProviderReport]) -> list[_Entry]:
        entries = filter(None, map(self._pool.snapshot.keys.get, labels))
        return [(reports[provider.name], key) for provider, key in entries if provider.name in reports]

    def _provider_row(self, report: ProviderReport, counts: Counter[str]) -> Row:
        return {
            "name": report.provider.name,
            "keys": len(report.provider.keys),
            "counts": _all_counts(counts),
            "models": sorted(report.served),
            "quota": report.describe_budgets(self._now()),
        }

    async def _learn_models(self) -> None:
        """Learns from stored usage which models any process, running or ended, was recently asked for."""
        await self._store.flush()
        in_usage: dict[str, dict[str, bool]] = defaultdict(dict)
        # A provider's day may have begun in the UTC day before.
        for row in await asyncio.to_thread((await usage_report(self._services, days=2)).by, "model"):
            provider, _, model = row["model"].partition("/")
            in_usage[provider][model] = row["requests"] > 0
        self._models_in_usage = in_usage

    async def _read_and_describe(self, page: list[_Entry]) -> list[Row]:
        if is_shared(self._store):
            limits = {limit: None async for report, key in in_turns(page) for limit in report.limits(key)}
            await self._store.read(list(islice(limits, MAX_READ)))
        return [report.describe(key, self._now()) async for report, key in in_turns(page)]

    async def _read_next_limits(self, reports: list[ProviderReport]) -> None:
        """Reads from the store what all processes have spent, for as many keys as one query may read."""
        entries = _entries([report for report in reports if report.has_limits])
        if not (entries and is_shared(self._store)):
            return
        most = min(MIN_READ + READ_A_SECOND * (self._now() - self._last_read), MAX_READ)
        self._last_read, first = self._now(), self._next_key % len(entries)
        # A group's keys share their limits.
        limits: dict[Limit, None] = {limit: None for report in reports for limit in report.shared_budgets}
        async for report, key in in_turns(entries[first:] + entries[:first]):
            limits |= dict.fromkeys(report.limits(key))
            self._next_key += 1
            if len(limits) >= most:
                break
        await self._store.read(list(limits))


def _entries(reports: list[ProviderReport]) -> list[_Entry]:
    return [(report, key) for report in reports for key in report.provider.keys]


def _all_counts(counts: Counter[str]) -> dict[str, int]:
    """Returns the number of keys in each state, and separately the number that need attention."""
    return {name: counts[name] for name in (*STATES, ATTENTION)}
