"""Finds what is wrong now, from the state that the pool itself uses. No message quotes a provider."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from math import inf
from typing import NamedTuple

from rotator.failures.demand import Demand
from rotator.failures.rules import Kind
from rotator.limits.declared import Limit, Period, caller_limits
from rotator.model.key import Key
from rotator.pool.hold import LastResort
from rotator.pool.pool import Pool
from rotator.pool.upstream import Upstream
from rotator.routing.budgets import has_budget, own_budgets, shared_budgets
from rotator.routing.provider import Provider

HOUR, DAY = 3600, 86400
NEARLY_SPENT = 0.8  # of a budget
SHORT_COOLDOWN = 120  # seconds; a pool that is usable again this soon is only busy, and raises no alert
AT_ONCE = 200  # keys or budgets that are checked before yielding to the event loop

_DEAD_KEY_WORDS = {Kind.BAD_KEY: "rejected", Kind.NO_CREDIT: "out of credit"}
_SPENT_KEY_WORDS = _DEAD_KEY_WORDS | {Kind.QUOTA: "out of quota", Kind.RATE: "rate limited"}


class Alert(NamedTuple):
    """Something that an operator should hear of, once."""

    name: str  # the same in every process
    text: str
    quiet_until: float  # the alert is not posted again before this time
    provisional: bool = False  # it rests on a provisional cooldown, which a call in flight may yet lift


async def find_alerts(pool: Pool) -> list[Alert]:
    """Returns an alert for each dead key, each model with no usable key, and each budget that is nearly spent."""
    alerts: list[Alert] = []
    for count, (provider, key) in enumerate(pool.snapshot.keys.values(), 1):
        alerts += _dead_key(pool, provider, key)
        if count % AT_ONCE == 0:
            await asyncio.sleep(0)
    for upstream in list(pool.upstreams.values()):
        alerts += await _spent_pool(pool, upstream)
        await asyncio.sleep(0)
    for count, (owner, limit) in enumerate(_budgets(pool), 1):
        alerts += _nearly_spent(pool, owner, limit)
        if count % AT_ONCE == 0:
            await asyncio.sleep(0)
    return alerts


def _dead_key(pool: Pool, provider: Provider, key: Key) -> Iterator[Alert]:
    now = pool.state.now()
    for hold in pool.state.health.holds(key, "", Demand(client=""), now):
        if hold.kind in _DEAD_KEY_WORDS:
            text = f"The key {key.label} of {provider.name} is {_DEAD_KEY_WORDS[hold.kind]}, and is set aside."
            yield Alert(f"key|{key.fingerprint}", text, now + DAY, hold.last_resort is LastResort.PROBE)


async def _spent_pool(pool: Pool, upstream: Upstream) -> list[Alert]:
    """Returns an alert if every key of the upstream is unusable for at least SHORT_COOLDOWN seconds."""
    now, soonest, provisional = pool.state.now(), inf, False
    reasons: Counter[Kind] = Counter()
    for count, key in enumerate(list(upstream.rotation.keys.values()), 1):
        hold = upstream.hold(key, now)
        if hold is None or hold.scope.client or hold.kind is Kind.HANGING:
            return []
        if hold.kind in (Kind.QUOTA, Kind.RATE, Kind.BUSY):
            soonest = min(soonest, hold.until)
        if hold.kind is Kind.BUSY or soonest < now + SHORT_COOLDOWN:
            return []
        reasons[hold.kind] += 1
        provisional = provisional or hold.last_resort is LastResort.PROBE
        if count % AT_ONCE == 0:
            await asyncio.sleep(0)
    if not reasons.keys() & _SPENT_KEY_WORDS.keys():
        return []  # for example, the keys were paused on purpose or the model's name was mistyped
    # Dead keys fail for every model, so if none will come back the alert names only the provider, and is posted once.
    name = upstream.rotation.provider.name + (f"/{upstream.model}" if soonest < inf else "")
    counted = ", ".join(
        f"{keys} {_SPENT_KEY_WORDS.get(kind, kind.value.replace('_', ' '))}" for kind, keys in reasons.items()
    )
    text = f"The pool for {name} is spent: no key is left ({counted})."
    if soonest == inf:
        return [Alert(f"pool|{name}", text, now + DAY, provisional)]
    text += f" The first is back at {_time(soonest)}."
    return [Alert(f"pool|{name}", text, max(soonest, now + HOUR), provisional)]


def _budgets(pool: Pool) -> Iterator[tuple[str, Limit]]:
    """Yields each budget to watch, with its owner's name for the message.

    For keys and providers only money is watched, since their other daily limits are meant to be used up.
    """
    issued = [client.caller for client in pool.state.clients.by_name.values()]
    for caller in [*pool.snapshot.callers.values(), *issued]:
        lasting = (limit for limit in caller_limits(caller) if limit.period is not Period.MINUTE)
        yield from ((f"The client {caller.name}", limit) for limit in lasting)
    for provider in filter(has_budget, pool.snapshot.remote):
        for limit, models in shared_budgets(provider).items():
            yield f"The provider {provider.name}" + (f", for {models}," if models else ""), limit
        for key in provider.keys:
            yield from ((f"The key {key.label}", limit) for limit in own_budgets(provider, key))


def _nearly_spent(pool: Pool, owner: str, limit: Limit) -> Iterator[Alert]:
    now, window = pool.state.now(), pool.state.windows.by_name.get(limit.window)
    used = window.used(now) if window else 0
    if used >= NEARLY_SPENT * limit.amount > 0:
        renewed, figures = limit.expiry(now), f"{limit.shown(used)} of {limit.shown(limit.amount)}"
        text = f"{owner} has used {used / limit.amount:.0%} of its {limit.name} budget ({figures})."
        text += f" It renews at {_time(renewed)}."
        yield Alert(f"budget|{limit.window}|{limit.amount}", text, renewed)


def _time(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M} UTC"
