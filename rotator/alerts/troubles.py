"""What is wrong now, read from the state that the scheduler itself uses. No message quotes a provider."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from math import inf
from typing import NamedTuple

from rotator.failures.rules import Kind
from rotator.limits.declared import Limit, Period, Unit, caller_limits
from rotator.model.key import Key
from rotator.pool.demand import Barred
from rotator.pool.pool import Pool
from rotator.pool.upstream import Upstream
from rotator.routing.provider import Provider

HOUR, DAY = 3600, 86400
NEARLY_SPENT = 0.8  # of a budget
SHORT_REST = 120  # seconds; a pool that is back so soon is only busy
KEYS_AT_ONCE = 200  # before requests get a turn

_DEATHS = {Kind.BAD_KEY: "rejected", Kind.NO_CREDIT: "out of credit"}
_SPENT = _DEATHS | {Kind.QUOTA: "out of quota", Kind.RATE: "rate limited"}


class Trouble(NamedTuple):
    """Something that an operator should hear of, once."""

    name: str  # the same in every process
    text: str
    quiet_until: float  # it is not told again before this


async def find_troubles(pool: Pool) -> list[Trouble]:
    troubles = list(_client_budgets(pool))
    for count, (provider, key) in enumerate(pool.snapshot.keys.values(), 1):
        troubles += _dead_key(pool, provider, key)
        if count % KEYS_AT_ONCE == 0:
            await asyncio.sleep(0)
    for upstream in list(pool.upstreams.values()):
        troubles += await _spent_pool(pool, upstream)
        if upstream.served:
            troubles += await _key_budgets(pool, upstream)
        await asyncio.sleep(0)
    return troubles


def _dead_key(pool: Pool, provider: Provider, key: Key) -> Iterator[Trouble]:
    now = pool.state.now()
    _, kind = pool.state.cooldowns.blocking(key, "", now)
    if kind in _DEATHS:
        text = f"The key {key.label} of {provider.name} is {_DEATHS[kind]}, and is set aside."
        yield Trouble(f"key|{key.fingerprint}", text, now + DAY)


async def _spent_pool(pool: Pool, upstream: Upstream) -> list[Trouble]:
    now, soonest = pool.state.now(), inf
    reasons: Counter[Kind] = Counter()
    for count, key in enumerate(list(upstream.rotation.all_keys()), 1):
        hold = upstream.holds(key, now)
        if hold is None or hold.barred is not Barred.EVERYONE:
            return []
        if hold.kind in (Kind.QUOTA, Kind.RATE, Kind.BUSY):
            soonest = min(soonest, hold.until)
        if hold.kind is Kind.BUSY or soonest < now + SHORT_REST:
            return []
        reasons[hold.kind] += 1
        if count % KEYS_AT_ONCE == 0:
            await asyncio.sleep(0)
    if not reasons.keys() & _SPENT.keys():
        return []  # paused on purpose, say, or a mistyped model
    # Dead keys are dead for every model, which is one trouble and not many.
    name = upstream.rotation.provider.name + (f"/{upstream.model}" if soonest < inf else "")
    counted = ", ".join(f"{keys} {_SPENT.get(kind, kind.value.replace('_', ' '))}" for kind, keys in reasons.items())
    text = f"The pool for {name} is spent: no key is left ({counted})."
    if soonest == inf:
        return [Trouble(f"pool|{name}", text, now + DAY)]
    return [Trouble(f"pool|{name}", f"{text} The first is back at {_time(soonest)}.", max(soonest, now + HOUR))]


def _client_budgets(pool: Pool) -> Iterator[Trouble]:
    for caller in pool.snapshot.callers.values():
        for limit in caller_limits(caller):
            if limit.period is not Period.MINUTE:
                yield from _budget(pool, f"The client {caller.name}", limit)


async def _key_budgets(pool: Pool, upstream: Upstream) -> list[Trouble]:
    """Only money: a key's other daily limits are meant to be used up, and the next key takes over."""
    troubles: list[Trouble] = []
    for count, key in enumerate(list(upstream.rotation.all_keys()), 1):
        for limit in upstream.rotation.limits(key):
            if limit.unit is Unit.MONEY:
                troubles += _budget(pool, f"The key {key.label}", limit)
        if count % KEYS_AT_ONCE == 0:
            await asyncio.sleep(0)
    return troubles


def _budget(pool: Pool, owner: str, limit: Limit) -> Iterator[Trouble]:
    now = pool.state.now()
    used = limit.amount - pool.state.windows.left(limit, now)
    if used >= NEARLY_SPENT * limit.amount > 0:
        renewed = limit.expiry(now)
        figures = f"{limit.shown(used)} of {limit.shown(limit.amount)}"
        text = f"{owner} has used or reserved {used / limit.amount:.0%} of its {limit.name} budget ({figures})."
        yield Trouble(f"budget|{limit.window}|{limit.amount}", f"{text} It renews at {_time(renewed)}.", renewed)


def _time(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M} UTC"
