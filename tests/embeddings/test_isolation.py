"""Whose fault a refused batch is: one text's, its size's, a key's or the provider's."""

import asyncio

import pytest

from rotator import BadRequestError, ProviderError
from rotator.failures.classify import Failure
from tests import clock
from tests.embeddings.checks import numbered
from tests.embeddings.simulated import Simulated, refusal, virtual


def poisoned(status, *bad):
    async def upstream(call):
        if set(bad) & set(call.inputs):
            raise refusal(status)

    return upstream


@pytest.mark.parametrize("keys", ["a", "abc"])
@pytest.mark.parametrize("place", [0, 16, 49])
@pytest.mark.parametrize("status", [400, 422, 500, 502, 503, 504, 529])
@virtual
async def test_a_text_that_is_always_refused_fails_only_its_caller(status, place, keys):
    texts = numbered(50)
    world = Simulated(poisoned(status, texts[place]), keys)
    outcomes = await world.each(texts)
    failure = outcomes.pop(place)
    assert outcomes == [True] * 49
    assert isinstance(failure, ProviderError if status >= 500 else BadRequestError) and failure.param == "input[0]"
    assert len(world.calls) <= 32


@virtual
async def test_a_text_that_draws_a_5xx_is_named_by_its_first_place_in_the_request():
    texts = numbered(50)
    world = Simulated(poisoned(503, "bad"))
    with pytest.raises(ProviderError, match=r"input\[31\] was refused"):
        await world.embed([*texts[:30], texts[0], "bad", *texts[30:], "bad"])
    assert await world.sizes(texts[:30]) == []


@virtual
async def test_several_such_texts_fail_only_their_callers():
    texts = numbered(60)
    outcomes = await Simulated(poisoned(500, *texts[::7])).each(texts)
    assert [outcome is not True for outcome in outcomes] == [number % 7 == 0 for number in range(60)]


@pytest.mark.parametrize("status", [500, 503])
@virtual
async def test_an_outage_is_not_halved_and_blames_no_text(status):
    texts = numbered(200)
    world = Simulated(poisoned(status, *texts))
    outcomes = await world.each(texts)
    assert {(type(outcome), outcome.param) for outcome in outcomes} == {(ProviderError, None)}
    assert len(world.calls) <= 16


@virtual
async def test_an_outage_that_begins_while_a_batch_is_halved_ends_the_halving():
    async def upstream(call):
        if "text 3" in call.inputs or len(world.calls) > 5:
            raise refusal(500)

    world = Simulated(upstream)
    await world.each(numbered(512))
    assert len(world.calls) <= 80


@virtual
async def test_a_short_outage_fails_nobody():
    async def upstream(call):
        if clock.now() < over:
            raise refusal(503)

    over = clock.now() + 1.5
    assert await Simulated(upstream).each(numbered(50)) == [True] * 50


@pytest.mark.parametrize("status", [400, 500])
@virtual
async def test_a_broken_key_fails_nobody(status):
    async def upstream(call):
        if call.key == "a":
            raise refusal(status)

    world = Simulated(upstream)
    for word in "vwxyz":
        assert await world.each(numbered(20, word)) == [True] * 20
    assert len(world.calls) <= 10


@pytest.mark.parametrize("spent", "ab")
@pytest.mark.parametrize("status", [400, 500])
@virtual
async def test_a_spent_key_among_those_asked_does_not_spread_the_blame(status, spent):
    async def upstream(call):
        if call.key == spent:
            raise refusal(429, "Rate limit reached", {"Retry-After": "3600"})
        await poisoned(status, "text 7")(call)

    outcomes = await Simulated(upstream).each(numbered(20))
    assert [outcome is not True for outcome in outcomes] == [number == 7 for number in range(20)]


@virtual
async def test_a_refused_parameter_is_not_looked_for_among_the_texts():
    async def upstream(call):
        raise Failure(400, b'{"error": {"message": "Invalid value", "param": "truncate"}}')

    world = Simulated(upstream)
    outcomes = await world.each(numbered(50), truncate="SIDEWAYS")
    assert {(outcome.status, outcome.param) for outcome in outcomes} == {(400, "truncate")} and len(world.calls) <= 2


@virtual
async def test_calls_under_way_land_in_the_cache_before_a_request_fails():
    async def upstream(call):
        if "text 0" in call.inputs:
            raise refusal(400)
        await asyncio.sleep(2 if len(call.inputs) == 10 else 0)

    world, texts = Simulated(upstream, batch=10), numbered(50)
    with pytest.raises(BadRequestError):
        await world.embed(texts)
    assert await world.sizes(texts[10:]) == []


@virtual
async def test_calls_that_hang_on_one_key_leave_room_for_others():
    async def upstream(call):
        await asyncio.sleep(10**5 if call.inputs[0].startswith("hung") else 0)

    world = Simulated(upstream, batch=1)
    await world.embed(["usual"])
    hung = asyncio.ensure_future(world.each(numbered(16, "hung")))
    await asyncio.sleep(0.1)
    async with asyncio.timeout(3):
        assert await world.each(numbered(20)) == [True] * 20
    hung.cancel()
    await world.batcher.aclose()
