"""Reads each budget's spending from the store before any call draws on it, and refreshes it periodically."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial

from rotator.limits.declared import Limit, Period, Unit, caller_limits
from rotator.model.caller import Caller
from rotator.model.price import MICRODOLLARS
from rotator.pipeline.observers import Observers
from rotator.pool.pool import Pool
from rotator.replication.replicator import Replicator
from rotator.routing.budgets import has_budget, own_budgets, shared_budgets
from rotator.routing.provider import Provider
from rotator.usage.totals import COST_UNITS

REFRESH_EVERY = 15.0  # seconds; if the store becomes unreachable, the process relies on the last refresh
RETRY_EVERY = 0.25


class _Spending:
    """The recorded usage of one period, summed by client, key and model. Money is in COST_UNITS."""

    def __init__(self) -> None:
        self.by_client: Counter[tuple[str, Unit]] = Counter()
        self.by_key: Counter[str] = Counter()
        self.by_model: Counter[str] = Counter()

    def of_client(self, client: str, unit: Unit) -> int:
        return self.by_client[client, unit]

    def of_key(self, label: str) -> int:
        return self.by_key[label]

    def of_models(self, provider: Provider, glob: str) -> int:
        named = ((name.partition("/"), cost) for name, cost in self.by_model.items())
        return sum(
            cost for (owner, _, model), cost in named if owner == provider.name and provider.matches(model, glob or "*")
        )


_Part = Callable[[_Spending], int]  # picks the spending that one budget covers


class BudgetWatch:
    """Keeps this process's view of every budget's spending up to date.

    Nothing is counted against a budget before it is set, so a new budget starts from its period's recorded usage.
    """

    def __init__(self, pool: Pool, store: Replicator, observers: Observers) -> None:
        self._pool, self._state, self._store, self._observers = pool, pool.state, store, observers
        self._by_owner: dict[str | None, dict[Limit, _Part]] = {}  # by issued client, or None if configured
        self._changed, self._turn = asyncio.Event(), asyncio.Lock()

    async def start(self) -> None:
        """Reads the budgets, and subscribes to changes in them. Call it after the store has opened or failed to."""
        self._pool.on_budgets_changed = self._follow
        for owner in (None, *self._state.clients.by_name):
            self._follow(owner)
        if self._store.is_salvaged:
            self._state.windows.unread.clear()
        await self.catch_up()

    async def keep_reading(self) -> None:
        """Reads new budgets as they appear, and all of them every REFRESH_EVERY seconds. It never returns."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RETRY_EVERY if self._state.windows.unread else REFRESH_EVERY):
                    await self._changed.wait()
            self._changed.clear()
            await (self.catch_up() if self._state.windows.unread else self._store.read(list(self._budgets())))

    async def catch_up(self) -> None:
        """Reads the budgets that are new to this process, unless the store is unreachable."""
        async with self._turn:
            unread = self._state.windows.unread
            if not unread or self._store.is_unreachable:
                return
            new = {limit: part for limit, part in self._budgets().items() if limit.window in unread}
            await self._count_earlier_usage(new)
            await self._store.read(list(new))
            if not self._store.is_unreachable:
                unread -= {limit.window for limit in new}
                self._state.on_room_freed([limit.window for limit in new])

    def _budgets(self) -> dict[Limit, _Part]:
        return {limit: part for budgets in self._by_owner.values() for limit, part in budgets.items()}

    def _follow(self, owner: str | None) -> None:
        """Updates the budgets of an issued client or, for None, the configured ones. New ones are marked unread."""
        if owner is None:
            budgets = dict(self._configured())
        else:
            client = self._state.clients.by_name.get(owner)
            budgets = dict(_of_client(client.caller)) if client else {}
        before, after = ({limit.window for limit in some} for some in (self._by_owner.pop(owner, {}), budgets))
        self._state.windows.unread -= before - after
        self._state.windows.unread |= after - before
        if budgets:
            self._by_owner[owner] = budgets
        if after - before:
            self._changed.set()

    def _configured(self) -> Iterator[tuple[Limit, _Part]]:
        for caller in self._pool.snapshot.callers.values():
            yield from _of_client(caller)
        for provider in filter(has_budget, self._pool.snapshot.providers.values()):
            for limit, glob in shared_budgets(provider).items():
                yield limit, partial(_Spending.of_models, provider=provider, glob=glob)
            for key in provider.keys:
                yield from ((limit, partial(_Spending.of_key, label=key.label)) for limit in own_budgets(provider, key))

    async def _count_earlier_usage(self, budgets: dict[Limit, _Part]) -> None:
        """Raises each budget's spending to at least the usage recorded for its current day or month."""
        self._observers.flush()
        now = self._state.now()
        today, spending = int(now // 86400), _Spending()
        earlier_days = range(today - datetime.fromtimestamp(now, UTC).day + 1, today)
        for period, days in (Period.DAY, range(today, today + 1)), (Period.MONTH, earlier_days):
            if period is Period.MONTH and all(limit.period is Period.DAY for limit in budgets):
                return
            for day in days:
                await self._add_day(spending, day)
            for limit, part in budgets.items():
                amount = part(spending) // (COST_UNITS // MICRODOLLARS if limit.unit is Unit.MONEY else 1)
                if limit.period is period and amount:
                    self._state.raise_spending(limit, amount, now)

    async def _add_day(self, spending: _Spending, day: int) -> None:
        for row, totals in await self._store.usage(range(day, day + 1)):
            spending.by_client[row.client, Unit.MONEY] += totals.cost
            spending.by_client[row.client, Unit.TOKENS] += totals.input + totals.output
            spending.by_client[row.client, Unit.REQUESTS] += totals.requests
            spending.by_key[row.key] += totals.cost
            spending.by_model[row.model] += totals.cost


def _of_client(caller: Caller) -> Iterator[tuple[Limit, _Part]]:
    for limit in caller_limits(caller):
        if limit.is_budget:
            yield limit, partial(_Spending.of_client, client=caller.identity, unit=limit.unit)
