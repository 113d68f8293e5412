"""A call that is far past the usual time is raced, within a budget, and only where that can do no harm."""

import asyncio
import random
from collections import Counter

import pytest

from rotator import Settings
from rotator.model.record import Record
from rotator.model.request import CHAT, Reply, Request
from rotator.pipeline.context import Context
from rotator.pipeline.serve import serve as serve_request
from tests import clock
from tests.clock import virtual
from tests.embeddings.simulated import Simulated
from tests.harness import HI, TEXT, until
from tests.provider import after
from tests.world import provider as section
from tests.world import refusal, services_for


class Stalls:
    """Providers on the virtual clock. `seconds(key)` is the time that a call takes to give output."""

    def __init__(self, providers=None, **settings):
        providers = providers or {"p": section("abc")}
        aliases = {"all": [f"{name}/m" for name in providers]}
        self.services = services_for(Settings(providers=providers, aliases=aliases, **settings), self._answer)
        self.seconds, self.calls = lambda key: 0.4, []

    async def _answer(self, request, target, key):
        self.calls.append(key.secret)
        await asyncio.sleep(self.seconds(key.secret))

    async def ask(self, size=40, **fields):
        """Returns the request's record."""
        with Context(self.services, Record(route=CHAT)) as context:
            began = clock.now()
            answer = await serve_request(context, Request(CHAT, {"model": "all", "messages": HI, **fields}, size=size))
            context.record.first_output = clock.now() - began
            while not isinstance(answer, Reply) and await answer.read():
                pass
        return context.record

    async def warm(self, **fields):
        for _ in range(30):
            await self.ask(**fields)
        self.calls.clear()
        return self

    async def traffic(self, count, gap=0.2):
        async def later(number):
            await asyncio.sleep(number * gap)
            return await self.ask(stream=True)

        return await asyncio.gather(*map(later, range(count)))

    def stall_next(self, count=1, seconds=30):
        first = len(self.calls)
        self.seconds = lambda key: seconds if len(self.calls) <= first + count else 0.4


@pytest.mark.parametrize("streamed", [False, True])
async def test_one_key_of_three_hangs_and_thirty_callers_at_once_are_all_answered(serve, provider, streamed):
    proxy, provider.script = await serve("a b c"), {"a": after(600), "*": after(0.05)}
    answers = await asyncio.gather(*(proxy.chat(stream=streamed) for _ in range(30)))
    assert all(TEXT[-8:] in answer.text and answer.headers["x-rotator-key"] != "mock-a" for answer in answers)
    await until(lambda: all(call.dropped for call in provider.calls if call.key == "a"))
    hedged = [one for one in (await proxy.get("/admin/requests")).json["requests"] if len(one["attempts"]) > 1]
    assert hedged and len(provider.calls) == 30 + len(hedged) and not proxy.services.pool.state.in_flight
    for loser, winner in (one["attempts"] for one in hedged):
        assert (loser["outcome"], winner["outcome"], winner["purpose"]) == ("cancelled", "ok", "hedge")
        assert loser["input_tokens"] > 0


@pytest.mark.parametrize("share", [0.03, 0.1])
@virtual
async def test_on_a_day_of_stalls_hardly_anyone_waits(share):
    world, chance = Stalls(), random.Random(1)
    world.seconds = lambda key: 30 if chance.random() < share else 0.4 * chance.lognormvariate(0, 0.4)
    waits = sorted(record.first_output for record in await world.traffic(1000))
    assert waits[990] < 5 and len(world.calls) < 1000 * (1 + 1.5 * share)


@pytest.mark.parametrize(
    "draw",
    [
        pytest.param(lambda chance: 0.4 * chance.lognormvariate(0, 0.5), id="steady"),
        pytest.param(lambda chance: 2 * chance.lognormvariate(0, 1), id="widely spread"),
        pytest.param(lambda chance: 40 + 20 * chance.random(), id="slow"),
    ],
)
@pytest.mark.slow
@virtual
async def test_with_no_faults_at_most_one_call_in_fifty_is_doubled(draw):
    world, chance = Stalls(), random.Random(2)
    world.seconds = lambda key: draw(chance)
    await world.traffic(1000, gap=1)
    assert len(world.calls) <= 1020


@virtual
async def test_hedges_that_do_not_help_use_up_the_budget():
    world = await Stalls().warm(stream=True)
    world.seconds = lambda key: 20
    await world.traffic(100, gap=0.01)
    assert len(world.calls) == 110


@pytest.mark.parametrize("unlike", [{"size": 400_000}, {"reasoning_effort": "high"}, {"stream": False}])
@virtual
async def test_a_kind_of_call_that_has_not_been_timed_is_given_long(unlike):
    world = await Stalls().warm(stream=True)
    world.stall_next(seconds=25)
    assert (await world.ask(**{"stream": True} | unlike)).first_output == pytest.approx(25) and len(world.calls) == 1


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({"hedge": False}, {}),
        ({}, {"tools": [{"type": "web_search"}]}),
        ({}, {"background": True}),
        ({}, {"modalities": ["image", "text"]}),
        ({"providers": {"p": section("ab", keys={"b": {"priority": 1}})}}, {}),
        ({"providers": {"p": section("a"), "q": section("b", price={"input": 1, "output": 1})}}, {}),
        ({"providers": {"p": section("a"), "groq": section("b", price={"input": 1, "output": 1})}}, {}),
    ],
)
@virtual
async def test_no_hedge_is_made_where_it_could_act_twice_or_spend_a_paid_key(settings, fields):
    world = await Stalls(**settings).warm(**fields)
    world.stall_next()
    assert (await world.ask(**fields)).first_output == pytest.approx(30) and len(world.calls) == 1


@virtual
async def test_a_hedge_goes_to_the_next_target_if_there_is_no_other_key():
    world = await Stalls({"p": section("a"), "q": section("b")}).warm()
    world.stall_next()
    record = await world.ask()
    assert record.target == "q/m" and record.first_output < 3


@virtual
async def test_a_hedge_takes_no_key_that_a_request_waits_for():
    world = await Stalls({"p": section("ab", concurrency=1)}).warm()
    world.stall_next(seconds=10)
    records = await asyncio.gather(*(world.ask() for _ in range(40)))
    assert len(world.calls) == 40 and records[0].first_output == pytest.approx(10)


@virtual
async def test_a_hedge_that_fails_or_stalls_is_followed_by_another():
    def fails_second(key):
        if len(world.calls) == 2:
            raise refusal(500)
        return 30 if len(world.calls) == 1 else 0.4

    world = await Stalls().warm()
    world.seconds = fails_second
    assert (await world.ask()).first_output < 3 and len(set(world.calls)) == 3
    await world.warm()
    world.stall_next(2)
    assert (await world.ask()).first_output < 5 and len(set(world.calls)) == 3


@virtual
async def test_a_caller_who_leaves_at_any_moment_of_a_race_leaves_nothing_running():
    world = await Stalls().warm(stream=True)
    for step in range(60):
        world.services.pool.upstreams["p", "m"].on_hedge_won("default", clock.now())
        world.stall_next()
        asked = asyncio.create_task(world.ask(stream=True))
        await asyncio.sleep(1 + step * 0.025)
        asked.cancel()
        await asyncio.wait([asked])
        await asyncio.sleep(0.1)
        assert not world.services.pool.state.in_flight
        await world.warm(stream=True) if step % 2 else await asyncio.sleep(400)


@virtual
async def test_an_embedding_call_is_hedged_and_its_vectors_are_right_even_if_the_first_call_fails_meanwhile():
    async def stalls(call):
        if call.inputs[0] == "stall" and sum(one.inputs[0] == "stall" for one in world.calls) == 1:
            await asyncio.sleep(1.5)
            raise refusal(429, 60)
        await asyncio.sleep(0.2 if call.inputs[0] != "stall" else 2)

    world = Simulated(stalls)
    for number in range(30):
        assert await world.right([f"text {number}"])
    assert await world.right(["stall", "two", "three"])
    assert Counter(call.key for call in world.calls[30:]) == {"a": 1, "b": 1}
    assert not world.services.pool.state.in_flight
