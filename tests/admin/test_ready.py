"""Whatever has happened, a key is shown as ready for a model exactly if the pool would lease it for that model.

The one key that can be leased and is not called ready is one on trial, which failed when it was last tried.
"""

import asyncio
import contextlib
import random
from collections import Counter

import pytest

from rotator import RotatorError
from rotator.failures.demand import Demand, KeyChoice
from rotator.failures.policy import Option
from rotator.operations import Operations
from rotator.pool.lease import UNSENT
from rotator.pool.report import ProviderReport
from rotator.pool.status import STATES
from rotator.pool.upstream import Candidate
from rotator.routing.provider import Target
from tests import clock
from tests.world import World, refusal

MODELS = ("m", "n")
SETUPS = [
    {},
    {"rpm": 4, "concurrency": 1},
    {"rpd": 12, "tpm": 300, "keys": {"a": {"group": "lab"}, "b": {"group": "lab"}}},
    {"price": {"input": 100}, "usd_per_day": 0.2, "keys": {"a": {"usd_per_day": 0.02}, "c": {"priority": 1}}},
    {"rotation": "sequential", "clients": ["ann"]},
]
REFUSALS = [
    refusal(429, 20),
    refusal(429),
    refusal(429, 4000, "Quota exceeded: requests per day"),
    refusal(401, code="invalid_api_key"),
    refusal(402, message="Insufficient credits"),
    refusal(403, message="Your project does not have access to model"),
    refusal(403),
    refusal(404, code="model_not_found"),
    refusal(400),
    refusal(500),
]


def fickle_provider(chance):
    async def upstream(key):
        await asyncio.sleep(chance.choice([0.05] * 8 + [3, 90]))
        if chance.random() < 0.3:
            raise chance.choice(REFUSALS).with_traceback(None)
        if chance.random() < 0.1:
            reset = chance.choice(["5s", "2h"])
            return {"x-ratelimit-remaining-requests": str(chance.randrange(2)), "x-ratelimit-reset-requests": reset}
        return None

    return upstream


def can_lease(pool, provider, key, model, client):
    """By the pool's usual way, with every other key ruled out."""
    keys = KeyChoice(excluded=frozenset(provider.by_fingerprint) - {key.fingerprint}, may_probe=False)
    candidate = Candidate(Target(provider, model), pool.upstream(provider, model), Demand(client=client))
    if lease := pool.take([Option(candidate, keys)], clock.now()):
        lease.finish(UNSENT)
    return lease is not None


def shown_states(pool, provider, key, model):
    """When the list is filtered by the model, and when it is not."""
    report = ProviderReport(pool, provider, {})
    row = report.describe(key, clock.now())
    own_row = next((part for part in row["models"] if part["model"] == model), None)
    filtered = ProviderReport(pool, provider, {}, model).describe(key, clock.now())
    unfiltered = own_row["state"] if own_row else row["other_models"]
    return filtered, {filtered["state"], unfiltered if own_row or model in report.served else filtered["state"]}


async def live_through(seed, seen):
    chance, setup = random.Random(seed), SETUPS[seed % len(SETUPS)]
    random.seed(seed)
    world = World("abc", fickle_provider(chance), **setup)
    pool, operations, calls = world.pool, Operations(world.services), []
    provider, clients = pool.snapshot.providers["p"], ["default", *setup.get("clients", ())]

    async def call(**options):
        with contextlib.suppress(RotatorError):
            await world.ask(max_wait=0, **options)

    for _ in range(80):
        for _ in range(chance.randrange(3)):
            options = {
                "model": chance.choice(MODELS),
                "tokens": chance.choice([1, 60]),
                "client": chance.choice(clients),
            }
            calls.append(asyncio.create_task(call(**options)))
        if calls and chance.random() < 0.1:
            chance.choice(calls[-4:]).cancel()
        if chance.random() < 0.1:
            operations.switch(f"p-{chance.choice('abc')}", chance.choice(["pause", "resume", "resume", "reset"]))
        await asyncio.sleep(chance.choice([0.01, 0.2, 0.2, 2, 15, 70, 400]))
        key, model = chance.choice(provider.keys), chance.choice(MODELS)
        row, states = shown_states(pool, provider, key, model)
        assert len(states) == 1, (seed, row)
        # A rest may hold for one client alone, and the row then names it.
        leasable = all(can_lease(pool, provider, key, model, client) for client in chance.sample(clients, 1))
        if len(clients) == 1 or row["state"] in ("ready", "on_trial"):
            assert leasable == (row["state"] in ("ready", "on_trial")), (seed, row)
        seen[row["state"]] += 1
    for task in calls:
        task.cancel()
    await asyncio.gather(*calls, return_exceptions=True)


@pytest.mark.slow
@clock.virtual
async def test_a_key_is_shown_as_ready_for_a_model_exactly_if_it_can_be_leased():
    seen = Counter()
    for seed in range(16):
        await live_through(seed, seen)
    assert min(seen[state] for state in STATES) > 10, seen
