"""Clients share a pool's time, queue places, retries and declared limits. On the virtual clock."""

import asyncio
import math
from collections import Counter

import pytest

from rotator import RotatorError
from rotator.failures.demand import ANY_KEY, Demand
from rotator.failures.policy import Option
from rotator.pool.lease import UNSENT
from rotator.pool.upstream import Candidate
from tests import clock
from tests.clock import virtual
from tests.world import World, refusal

CLIENTS = ("hog", "ann")


def flood(world, callers=200, **options):
    async def caller():
        while True:
            try:
                await world.ask(client="hog", **options)
            except RotatorError:
                await asyncio.sleep(1)

    return [asyncio.create_task(caller()) for _ in range(callers)]


async def waits(world, times, every=1, **options):
    """How long each of Ann's requests takes. Any failure is raised."""

    async def timed(delay):
        await asyncio.sleep(delay)
        began = clock.now()
        await world.ask(client="ann", **options)
        return clock.now() - began

    return await asyncio.gather(*(timed(number * every) for number in range(times)))


async def stop(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


@pytest.mark.parametrize("model", ["m", "another"])
@virtual
async def test_a_light_client_does_not_wait_behind_a_flood(model):
    world = World("ab", lambda key: asyncio.sleep(0.5), clients=CLIENTS, concurrency=1)
    hog = flood(world)
    assert max(await waits(world, 40, model=model)) < 1.6
    await stop(hog)


@pytest.mark.parametrize("limit", [{"rpm": 90}, {"tpm": 9000}])
@virtual
async def test_a_flood_leaves_room_in_a_declared_minute_and_the_rest_is_not_wasted(limit):
    world = World("ab", clients=CLIENTS, **limit)
    hog = flood(world, 10, tokens=100)
    settling = []  # the flood has had the first minute's quota, and Ann's backlog takes her share of the second
    for _ in range(62):
        await asyncio.sleep(2)
        settling.append(asyncio.create_task(waits(world, 1, tokens=100)))
    await asyncio.gather(*settling, return_exceptions=True)
    assert max(await waits(world, 90, every=2, tokens=100)) < 3
    assert len(world.calls) > 0.9 * 180 * math.ceil(world.elapsed / 61)
    await stop(hog)


@virtual
async def test_small_requests_pass_another_clients_large_one_but_cannot_starve_it():
    world = World("a", clients=CLIENTS, tpm=1000)
    await world.ask(600, client="hog")
    large = asyncio.create_task(world.ask(500, client="hog", max_wait=200))
    assert max(await waits(world, 5, tokens=10)) < 0.2
    assert await large == "a"


@virtual
async def test_a_full_queue_costs_the_client_that_filled_it():
    world = World("a", max_waiting=10, clients=CLIENTS, concurrency=1)
    hog = asyncio.gather(*(world.ask(client="hog") for _ in range(11)), return_exceptions=True)
    await asyncio.sleep(0.01)
    await waits(world, 3, every=0)
    assert Counter(getattr(outcome, "code", outcome) for outcome in await hog) == {"a": 8, "queue_full": 3}


@virtual
async def test_one_clients_poison_does_not_use_up_anothers_retries():
    passing = []

    async def upstream(key):
        if world.asking == "poison" or (passing and passing.pop()):
            raise refusal(500)

    world = World("a", upstream, clients=CLIENTS)
    hog = flood(world, 30, text="poison")
    await asyncio.sleep(20)
    for _ in range(5):
        passing += [True] * 3
        await waits(world, 1)
    await stop(hog)
    assert not passing


@virtual
async def test_waiters_for_one_key_cost_the_same_each_however_many_they_are(monkeypatch):
    world = World("ab", concurrency=1)
    target = world.pool.snapshot.named("p/m")
    upstream, offers = world.pool.upstream(target.provider, "m"), []
    choose = upstream.choose
    monkeypatch.setattr(upstream, "choose", lambda *arguments: offers.append(1) or choose(*arguments))

    async def follow_up():
        candidate = Candidate(target, upstream, Demand(required=target.provider.keys[0].fingerprint))
        lease = await world.pool.wait([Option(candidate, ANY_KEY)], (0, next(world.pool.arrivals)), clock.now() + 1000)
        await asyncio.sleep(0.1)
        lease.finish(UNSENT)

    await asyncio.gather(*(follow_up() for _ in range(1000)))
    assert len(offers) < 6 * 1000


@virtual
async def test_a_call_that_was_never_sent_uses_none_of_its_clients_share():
    world = World("a", clients=CLIENTS, rpm=20)
    target, demand = world.pool.snapshot.named("p/m"), Demand(client="hog")
    upstream = world.pool.upstream(target.provider, "m")
    await waits(world, 4)
    upstream.expect(demand)
    for _ in range(30):
        lease = world.pool.take([Option(Candidate(target, upstream, demand), ANY_KEY)], clock.now())
        assert lease
        lease.finish(UNSENT)
