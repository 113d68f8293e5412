"""Counts what each key serves in its provider's day, and records the count at which a daily quota runs out.

That count estimates a quota that was never declared. The usage totals cannot supply it, since they use UTC days. Each
count is a window with no effective limit, so every store keeps it as it does a declared limit's.
"""

import asyncio
from operator import add
from typing import NamedTuple

from rotator.failures.classify import ClassifiedError
from rotator.failures.retry_after import next_midnight
from rotator.limits.declared import Limit, limits_of
from rotator.model.key import Key
from rotator.pipeline.observers import Ended, Observer
from rotator.pool.pool import Pool
from rotator.replication.replicated_map import Codec
from rotator.replication.replicator import Replicator
from rotator.routing.provider import Provider, Target
from rotator.tasks import Supervisor
from rotator.usage.totals import MAX_TOKENS

FORMAT = 1
MAX_COUNTED_KEYS = 256  # a provider with more keys is not counted, since each count costs a write at every commit
# All in seconds.
RECENT, RECENT_STEP = 3600, 300  # the current rate is measured over the last hour, in 5-minute buckets
REMEMBERED = 30 * 86400
MAX_DAY_SECONDS = 26 * 3600
SAVE_WITHIN = 2.0


class Estimate(NamedTuple):
    """The count at which one quota group last ran out of one model."""

    limit: str  # rpd or tpd
    amount: int
    at: float
    format: int = FORMAT


def day_counts(provider: Provider, group: str, model: str) -> list[Limit]:
    """Returns the windows that count a group's requests and tokens in the provider's day."""
    return _counters(f"count:{group}", model, provider.profile.day_zone)


def recent_counts(provider: Provider, model: str) -> list[Limit]:
    """Returns the windows that count a model's requests and tokens in the last hour."""
    return _counters(f"recent:{provider.name}", model, "UTC")


def _counters(owner: str, model: str, zone: str) -> list[Limit]:
    limits = limits_of(owner, model, {"rpd": MAX_TOKENS, "tpd": MAX_TOKENS}, zone)
    return [limit._replace(reserves=False) for limit in limits]


class QuotaWatch(Observer):
    """Updates the daily and hourly counts from usage, and saves an estimate when a daily quota runs out."""

    def __init__(self, pool: Pool, store: Replicator) -> None:
        self._pool, self._state, self._store = pool, pool.state, store
        codec = Codec(Estimate._asdict, lambda fields: Estimate(**fields))
        self._estimates = self._state.new_map("quota", codec, lambda key, old, new: None)
        self._run_out: dict[tuple[Provider, str, str], str] = {}  # spent quotas with no estimate yet: rpd or tpd
        self._estimating: asyncio.Task[None] | None = None
        self._tasks = Supervisor()
        self._state.on_quota_spent = self._on_spent

    def estimate(self, group: str, model: str) -> Estimate | None:
        return self._estimates.values.get(f"{group}|{model}")

    def observe(self, ended: Ended) -> None:
        snapshot, now = self._pool.snapshot, self._state.now()
        recent: dict[tuple[Provider, str], tuple[int, ...]] = {}
        for row, totals in ended.usage.items():
            provider, key = snapshot.keys.get(row.key, (None, None))
            amounts = totals.requests, totals.input + totals.output
            if not (provider and key and any(amounts)):
                continue
            model = provider.model_id(row.model.partition("/")[2])
            recent[provider, model] = tuple(map(add, amounts, recent.get((provider, model), (0, 0))))
            if len(provider.keys) <= MAX_COUNTED_KEYS:
                self._add(
                    day_counts(provider, key.group, model), amounts, next_midnight(now, provider.profile.day_zone)
                )
        for target, added in recent.items():
            self._add(recent_counts(*target), added, (int(now) // RECENT_STEP + 1) * RECENT_STEP + RECENT)
        if self._run_out and not self._estimating:
            self._estimating = self._tasks.run_once("estimate quotas", self._save_estimates())

    async def aclose(self) -> None:
        """Waits briefly for pending estimates to be saved, since an agent often exits as soon as a quota runs out."""
        if self._estimating:
            await asyncio.wait([self._estimating], timeout=SAVE_WITHIN)
        await self._tasks.aclose()

    def _add(self, counts: list[Limit], amounts: tuple[int, ...], expiry: int) -> None:
        for count, amount in zip(counts, amounts, strict=True):
            self._state.count(count.window, expiry, amount)

    def _on_spent(self, target: Target, key: Key, error: ClassifiedError) -> None:
        """Queues an estimate for a spent quota. It is made after the next `observe` has counted the earlier calls."""
        provider, model = target
        if len(provider.keys) <= MAX_COUNTED_KEYS and (error.wait or 0) <= MAX_DAY_SECONDS:
            self._run_out[provider, key.group, provider.model_id(model)] = "tpd" if error.unit == "tokens" else "rpd"

    async def _save_estimates(self) -> None:
        try:
            while self._run_out:
                (provider, group, model), name = self._run_out.popitem()
                count = next(one for one in day_counts(provider, group, model) if one.name == name)
                await self._store.read([count])
                now = self._state.now()
                # With nothing served, the quota was spent elsewhere, and its size is unknown.
                if amount := self._state.windows.used(count, now):
                    self._estimates.put(f"{group}|{model}", Estimate(name, amount, now), now, now + REMEMBERED)
        finally:
            self._estimating = None
