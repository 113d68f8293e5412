"""Looking over all keys: counting, searching and paging them, in a pool of any size."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from rotator.limits.declared import Limit
from rotator.model.key import Key
from rotator.operations.sharing import is_shared, read_windows
from rotator.pipeline.services import Services
from rotator.pool.report import STATES, Condition, ProviderReport, Row, Status
from rotator.routing.provider import Provider

KEYS_IN_A_TURN, ROWS_IN_A_TURN = 100, 10  # of the event loop
MOST_LIMITS_READ = 2000  # in one look; a larger pool's are read in turns
ATTENTION = "attention"


@dataclass(frozen=True)
class KeyQuery:
    """Which keys to list. An empty filter takes all."""

    start: int = 0
    limit: int = 200
    search: str = ""  # words, each of which must be in the label, group, reason or detail
    state: str = ""  # one of STATES, or ATTENTION
    provider: str = ""
    model: str = ""  # as its provider names it; states are then for that model alone
    labels: tuple[str, ...] = ()  # just these keys, in this order, whatever the filters say
    attention_first: bool = False  # or else in the configuration's order


class _Surveyed(NamedTuple):
    """One key, and its overall status."""

    report: ProviderReport
    key: Key
    status: Status

    def matches(self, query: KeyQuery) -> bool:
        key, status = self.key, self.status
        in_state = status.urgency > 0 if query.state == ATTENTION else query.state in ("", status.state)
        if not in_state or query.provider not in ("", self.report.provider.name):
            return False
        text = f"{key.label} {key.group.partition(':')[2]} {status.reason or ''} {status.detail or ''}".lower()
        return all(word in text for word in query.search.lower().split())


class Survey:
    """The one source of keys' states for the admin API, the dashboard and the metrics."""

    def __init__(self, services: Services) -> None:
        self._pool, self._store, self._now = services.pool, services.store, services.clock.now
        self._served_elsewhere: dict[str, list[str]] = {}  # models, by provider
        self._next_key = 0  # whose limits are to be read first

    async def catch_up(self, targets: list[str], only_model: str = "") -> None:
        """Learn what other processes, and this one's predecessors, have spent of the limits on these targets."""
        served = defaultdict(list)
        for target in targets:
            provider, _, model = target.partition("/")
            served[provider].append(model)
        self._served_elsewhere = served
        if is_shared(self._store):
            await read_windows(self._store, await self._next_limits(only_model))

    async def states(self) -> Counter[tuple[str, str]]:
        """How many keys each provider has in each state."""
        return Counter([(report.provider.name, status.state) async for report, _, status in self._each_key()])

    async def find(self, query: KeyQuery) -> Row:
        surveyed = [entry async for entry in self._each_key(query.model)]
        found = [entry for entry in surveyed if entry.matches(query)]
        if query.attention_first:
            found.sort(key=lambda entry: -entry.status.urgency)
        page = found[query.start : query.start + query.limit]
        if query.labels:
            by_label = {entry.key.label: entry for entry in surveyed}
            page = [by_label[label] for label in query.labels[: query.limit] if label in by_label]
        rows = []
        for report, key, _ in page:
            rows.append(report.describe(key, self._now()))
            if len(rows) % ROWS_IN_A_TURN == 0:
                await asyncio.sleep(0)
        return {"keys": rows, "total": len(surveyed), "matching": len(found), "counts": _counts(surveyed)}

    def describe(self, entries: list[tuple[Provider, Key]]) -> list[Row]:
        reports = {provider: self._report(provider) for provider in {provider for provider, _ in entries}}
        return [reports[provider].describe(key, self._now()) for provider, key in entries]

    def known_only_here(self, most: int) -> list[Row]:
        """Calls in flight and learned quotas, for other processes' dashboards: of the busy keys, and the first."""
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
        return ProviderReport(self._pool, provider, self._served_elsewhere.get(provider.name, []), only_model)

    async def _each_key(self, only_model: str = "") -> AsyncIterator[_Surveyed]:
        for provider in self._pool.snapshot.remote:
            report = self._report(provider, only_model)
            for position, key in enumerate(provider.keys, 1):
                yield _Surveyed(report, key, report.overall(key, self._now()))
                if position % KEYS_IN_A_TURN == 0:
                    await asyncio.sleep(0)

    async def _next_limits(self, only_model: str) -> list[Limit]:
        reports = [self._report(provider, only_model) for provider in self._pool.snapshot.remote]
        keys = [(report, key) for report in reports if report.has_limits for key in report.provider.keys]
        limits: dict[Limit, None] = {}  # a group's keys share theirs
        for looked_at in range(1, len(keys) + 1):
            self._next_key = (self._next_key + 1) % len(keys)
            report, key = keys[self._next_key]
            limits |= dict.fromkeys(report.limits(key))
            if len(limits) >= MOST_LIMITS_READ:
                break
            if looked_at % KEYS_IN_A_TURN == 0:
                await asyncio.sleep(0)
        return list(limits)


def _counts(surveyed: list[_Surveyed]) -> dict[str, int]:
    """Keys by state. Those that need attention, and the ready ones that are in doubt, are also counted apart."""
    counts = dict.fromkeys((*STATES, ATTENTION, "in_doubt"), 0)
    for _, _, status in surveyed:
        counts[status.state] += 1
        counts[ATTENTION] += status.urgency > 0
        counts["in_doubt"] += status.state == "ready" and status.condition is not Condition.READY
    return counts
