"""Reports what is left today of each model in use, when that resets, and when it will run out."""

import asyncio
from math import inf
from typing import NamedTuple

from rotator.failures.retry_after import next_midnight
from rotator.failures.rules import Kind
from rotator.limits.declared import Limit, Period
from rotator.model.key import Key
from rotator.operations.paging import in_turns
from rotator.operations.usage import usage_report
from rotator.pipeline.quota_watch import MAX_COUNTED_KEYS, RECENT, day_counts, recent_counts
from rotator.pipeline.services import Services
from rotator.pool.hold import Hold
from rotator.pool.key_limits import UNMETERED
from rotator.pool.report import quota
from rotator.pool.status import Row
from rotator.routing.budgets import shared_budgets
from rotator.routing.provider import Target

MAX_MODELS = 200
DAILY = ("rpd", "tpd")


class _Share(NamedTuple):
    """One quota group's part of a model's daily quota."""

    limit: int
    left: int
    is_estimate: bool


async def quota_report(services: Services) -> list[Row]:
    """Returns a row for each model that was served recently, or is out of quota."""
    await services.store.flush()
    return [await _ModelQuota(services, target).row() for target in (await _in_use(services))[:MAX_MODELS]]


async def _in_use(services: Services) -> list[Target]:
    snapshot, health, now = services.pool.snapshot, services.pool.state.health, services.clock.now()
    usage = await usage_report(services, days=2)  # a provider's day may have begun in the UTC day before
    served = [row["model"].partition("/") for row in await asyncio.to_thread(usage.by, "model") if row["requests"]]
    remote = {provider.name: provider for provider in snapshot.remote}
    found = [(remote[name], model) for name, _, model in served if name in remote]
    async for provider, key in in_turns(list(snapshot.keys.values())):
        found += [(provider, one.model) for one in health.of(key) if one.kind is Kind.QUOTA and now < one.until]
    targets = {Target(provider, provider.model_id(model)) for provider, model in found}
    return sorted((target for target in targets if not target.model.endswith(UNMETERED)), key=str)


class _ModelQuota:
    """Adds up one model's quotas over the keys that may be used. Keys of one quota group count once."""

    def __init__(self, services: Services, target: Target) -> None:
        self._services, self._target, self._windows = services, target, services.pool.state.windows
        self._upstream = services.pool.peek(*target)
        self._now = services.clock.now()

    async def row(self) -> Row:
        provider, model = self._target
        budgets = [limit for limit, glob in shared_budgets(provider).items() if provider.matches(model, glob or "*")]
        limits = {limit: None async for key in in_turns(provider.keys) for limit in self._daily_windows(key)}
        await self._services.store.read([*limits, *budgets, *recent_counts(provider, model)])
        holds = {key: self._upstream.hold(key, self._now) async for key in in_turns(provider.keys)}
        usable = {key.group: (key, hold) for key, hold in holds.items() if not (hold and hold.is_lasting)}
        spent = [hold.until for _, hold in usable.values() if hold and hold.kind is Kind.QUOTA]
        is_spent = 0 < len(spent) == len(usable)
        resets_at = min(spent) if is_spent else next_midnight(self._now, provider.profile.day_zone)
        quotas = [row for name in DAILY if (row := await self._quota(name, list(usable.values()), resets_at))]
        return {
            "model": str(self._target),
            "state": "spent" if is_spent else "ready" if usable else "no_usable_key",
            "resets_at": resets_at,
            "runs_out_at": min((row["runs_out_at"] for row in quotas if row["runs_out_at"]), default=None),
            "quota": quotas,
            "budgets": [quota(limit, self._windows, self._now) for limit in budgets],
        }

    def _daily_windows(self, key: Key) -> list[Limit]:
        provider, model = self._target
        counts = day_counts(provider, key.group, model) if len(provider.keys) <= MAX_COUNTED_KEYS else []
        return [*self._declared(key).values(), *counts]

    def _declared(self, key: Key) -> dict[str, Limit]:
        return {limit.name: limit for limit in self._upstream.rotation.declared.of(key) if limit.period is Period.DAY}

    async def _quota(self, name: str, keys: list[tuple[Key, Hold | None]], resets_at: float) -> Row | None:
        """Returns the sum of one kind of daily quota over the keys.

        A key that has never run out is assumed to have the smallest quota that was estimated for the others.
        """
        provider, model = self._target
        estimates = {key: self._services.quotas.estimate(key.group, model) for key, _ in keys}
        amounts = {key: one.amount for key, one in estimates.items() if one and one.limit == name}
        usual = min(amounts.values(), default=0)
        found = [self._share(name, key, hold, amounts.get(key, usual)) async for key, hold in in_turns(keys)]
        if not (shares := [share for share in found if share]):
            return None
        left, unknown = sum(share.left for share in shares), len(keys) - len(shares)
        a_second = self._windows.used(recent_counts(provider, model)[DAILY.index(name)], self._now) / RECENT
        runs_out_at = self._now + left / a_second if a_second and left and not unknown else inf
        return {
            "name": name,
            "limit": sum(share.limit for share in shares),
            "left": left,
            "estimated": any(share.is_estimate for share in shares),
            "keys_unknown": unknown,
            "runs_out_at": runs_out_at if runs_out_at < resets_at else None,
        }

    def _share(self, name: str, key: Key, hold: Hold | None, estimate: int) -> _Share | None:
        is_spent = hold is not None and hold.kind is Kind.QUOTA
        if limit := self._declared(key).get(name):
            return _Share(limit.amount, 0 if is_spent else self._windows.left(limit, self._now), is_estimate=False)
        if not estimate:
            return None
        provider, model = self._target
        used = self._windows.used(day_counts(provider, key.group, model)[DAILY.index(name)], self._now)
        return _Share(max(estimate, used), 0 if is_spent else max(estimate - used, 0), is_estimate=True)
