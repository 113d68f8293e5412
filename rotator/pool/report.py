"""The state of each key, for people to read."""

from collections import Counter
from typing import Any

from rotator.failures.rules import SET_ASIDE, Kind
from rotator.model.key import Key
from rotator.pool.pool import Pool
from rotator.routing.provider import Provider

MOST_MODELS = 20


def key_state(pool: Pool, key: Key, now: float) -> str:
    kind = pool.state.cooldowns.blocking(key, "", now)[1]
    if kind in SET_ASIDE:
        return "paused" if kind is Kind.PAUSED else "set_aside"
    resting = any(
        cooldown.until > now and (cooldown.kind not in SET_ASIDE or cooldown.kind is Kind.FAILING)
        for _, cooldown in pool.state.cooldowns.of(key)
    )
    return "cooling" if resting else "ready"


def count_keys(pool: Pool) -> Counter[tuple[str, str]]:
    now = pool.state.now()
    return Counter((provider.name, key_state(pool, key, now)) for provider, key in pool.snapshot.keys.values())


def describe(pool: Pool, provider: Provider, key: Key) -> dict[str, Any]:
    now = pool.state.now()
    rests = {
        model: {"reason": cooldown.kind.value, "detail": cooldown.detail, "seconds_left": cooldown.until - now}
        for model, cooldown in sorted(pool.state.cooldowns.of(key), key=lambda item: item[1].until)
        if cooldown.until > now
    }
    quotas: dict[str, list[dict[str, Any]]] = {}
    learned: dict[str, dict[str, Any]] = {}
    for (name, model), upstream in reversed(pool.upstreams.items()):
        if name != provider.name or not upstream.served or len(quotas) >= MOST_MODELS:
            continue
        limits, learned[model] = upstream.rotation.limits(key), upstream.pacer.describe(key.group, now)
        quotas[model] = [
            {"name": limit.name, "limit": limit.amount, "left": pool.state.windows.left(limit, now), "learned": False}
            for limit in limits
        ] + learned[model].pop("quota", [])
        at, full = pool.state.windows.free_at(limits, 1, 1, now)
        if full and model not in rests:
            reason = Kind.QUOTA if full.zone else Kind.RATE
            rests[model] = {
                "reason": reason.value,
                "detail": f"Declared {full.name} is used up.",
                "seconds_left": at - now,
            }
    unhindered = {"reason": None, "detail": None, "seconds_left": 0}
    models = [model for model in {**rests, **quotas} if model and (model in rests or quotas[model] or learned[model])]
    state = key_state(pool, key, now)
    if state == "ready" and any(rest["reason"] in (Kind.RATE, Kind.QUOTA) for rest in rests.values()):
        state = "cooling"
    return {
        "label": key.label,
        "provider": provider.name,
        "group": key.group.partition(":")[2] or None,
        "priority": key.priority,
        "state": state,
        **rests.get("", unhindered),
        "in_flight": pool.state.in_flight[key.fingerprint],
        "models": [
            {"model": model, **rests.get(model, unhindered), "quota": quotas.get(model, []), **learned.get(model, {})}
            for model in models[:MOST_MODELS]
        ],
    }
