"""Rules of the pool and the retry loop that no broader test would miss. On the virtual clock."""

import asyncio
import contextlib

import pytest

from rotator import RateLimitError, RotatorError, Settings
from tests import clock
from tests.clock import virtual
from tests.pool.limiters import Bucket
from tests.pool.saturation import Case, Saturation
from tests.world import World, ask, provider, refusal, services_for


@pytest.mark.parametrize("waits", [(100, 5), (5, 100)])
@virtual
async def test_of_two_cooldowns_the_later_deadline_wins(waits):
    async def upstream(key):
        number = len(world.calls)
        await asyncio.sleep(0.1 * number)
        raise refusal(429, waits[number - 1])

    world = World("a", upstream)
    await asyncio.gather(world.ask(max_wait=0), world.ask(max_wait=0), return_exceptions=True)
    with pytest.raises(RateLimitError) as raised:
        await world.ask(max_wait=0)
    assert raised.value.retry_after > 99


@virtual
async def test_one_request_that_fails_on_every_key_does_not_send_others_to_the_fallback():
    async def answer(request, target, key):
        if request.body["messages"][0]["content"] == "poison":
            raise refusal(500)

    providers = {"p": provider("abcde"), "q": provider("f")}
    services = services_for(Settings(providers=providers, aliases={"x": ["p/m", "q/m"]}), answer)
    with pytest.raises(RotatorError):
        await ask(services, "p/m", text="poison", max_wait=1)
    assert await ask(services, "x") != "f"


@pytest.mark.parametrize(("keys", "calls"), [("a", 2), ("ab", 2), ("abc", 3)])
@virtual
async def test_a_call_that_may_be_billed_is_repeated_only_within_its_cap(keys, calls):
    async def upstream(key):
        raise refusal(504)

    world = World(keys, upstream)
    with pytest.raises(RotatorError):
        await world.ask()
    assert len(world.calls) == calls


@virtual
async def test_the_tokens_of_a_call_that_timed_out_stay_spent():
    world = World("a", lambda key: asyncio.sleep(10_000), tpd=2500)
    with pytest.raises(RotatorError):
        await world.ask(1000)
    world.upstream = lambda key: asyncio.sleep(0)
    with pytest.raises(RateLimitError):
        await world.ask(1000)


@virtual
async def test_a_flood_of_small_requests_cannot_starve_another_clients_large_one():
    world = World("a", clients=["ann", "hog"], tpm=1000)

    async def flood():
        while True:
            with contextlib.suppress(RotatorError):
                await world.ask(20, client="hog")
            await asyncio.sleep(1.25)  # just under the limit, so that room never gathers by itself

    flooding = asyncio.create_task(flood())
    await asyncio.sleep(130)
    began = clock.now()
    assert await world.ask(900, client="ann", max_wait=600) == "a"
    assert clock.now() - began < 3 * 61
    flooding.cancel()


@pytest.mark.slow
@virtual
async def test_pacing_ends_once_calls_run_freely():
    run = Saturation(Case(Bucket(1, 1)), keys=1)

    def lift():
        run.provider.limiters[0].limit = run.provider.limiters[0].rate = 1e9

    asyncio.get_running_loop().call_later(20, lift)
    await run.run(75)
    [key] = run.replicas[0].pool.snapshot.providers["p"].keys
    assert run.learned(key) == {}
