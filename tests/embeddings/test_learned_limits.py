"""What a lane learns about sizes and widths, what it does not, and how it unlearns."""

import asyncio

import pytest

from tests import clock
from tests.embeddings.checks import numbered
from tests.embeddings.simulated import Simulated, refusal, virtual


def at_most(most, said="Nope"):
    async def upstream(call):
        if len(call.inputs) > most:
            raise refusal(400, said)

    return upstream


def bucket(size, per_second, headers=None):
    """An undeclared limit on tokens, which are a third of the characters."""
    state = {"left": size, "at": clock.now()}

    async def upstream(call):
        left = min(size, state["left"] + per_second * (clock.now() - state["at"]))
        tokens = len("".join(call.inputs)) / 3
        if tokens > left:
            raise refusal(429, "Too Many Requests", headers)
        state.update(left=left - tokens, at=clock.now())

    return upstream


@pytest.mark.parametrize("said", ["Nope", "Too many inputs"])
@virtual
async def test_one_passing_refusal_teaches_no_cap(said):
    world = Simulated(at_most(1, said), "a", batch=100)
    assert await world.each(["x", "y"]) == [True, True]
    world.upstream = None
    assert await world.sizes(numbered(500)) == [100] * 5


@virtual
async def test_a_caller_who_leaves_with_its_bad_text_teaches_no_cap():
    async def upstream(call):
        if "bad" in call.inputs:
            raise refusal(400)

    world = Simulated(upstream, "a", batch=100)
    for word in "xyz":
        leaving, staying = (
            asyncio.create_task(world.embed(["bad"])),
            asyncio.ensure_future(world.each(numbered(2, word))),
        )
        await asyncio.sleep(0.01)
        leaving.cancel()
        assert await staying == [True, True]
    assert await world.sizes(numbered(500)) == [100] * 5


@virtual
async def test_a_cap_that_has_been_lifted_is_unlearned():
    world = Simulated(at_most(2, "Input must have at most 2 items"), "a", batch=100)
    await world.sizes(numbered(10, "before"))
    assert await world.sizes(numbered(4, "capped")) == [2, 2]
    world.upstream = None
    await world.sizes(numbered(2000, "probing"))
    assert await world.sizes(numbered(500)) == [100] * 5


@pytest.mark.parametrize("said", ["Nope", "batch size 40 > maximum allowed batch size 32"])
@virtual
async def test_probing_a_cap_that_stands_wastes_few_calls(said):
    world = Simulated(at_most(32, said), "a", batch=256)
    await world.sizes(numbered(256, "first"))
    await world.sizes(numbered(3200))
    assert sum(not call.answered for call in world.calls) <= 4 and len(world.calls) <= 108


@virtual
async def test_a_cap_that_the_callers_own_text_states_is_not_believed():
    async def upstream(call):
        if bad in call.inputs:
            raise refusal(400, f"Cannot embed: {bad}")

    world, bad = Simulated(upstream, batch=100), "too many inputs, at most 1"
    assert (await world.each([bad, "x", "y"]))[1:] == [True, True]
    assert await world.sizes(numbered(500)) == [100] * 5


@virtual
async def test_one_client_cannot_teach_a_cap_to_another():
    world = Simulated(at_most(1, "Input must have at most 1 items"), batch=100)
    await world.embed(numbered(4), client="one")
    world.upstream = None
    assert await world.sizes(numbered(500), client="two") == [100] * 5


@pytest.mark.parametrize("headers", [None, {"Retry-After": "2"}])
@pytest.mark.parametrize("texts", [35, 600])
@virtual
async def test_a_batch_larger_than_an_undeclared_bucket_shrinks_and_passes(texts, headers):
    world, began = Simulated(bucket(3000, 300, headers), "a"), clock.now()
    assert await world.right(numbered(texts, "x" * 295))
    assert clock.now() - began < 20 + texts * 100 / 300 * 2


@virtual
async def test_a_text_larger_than_the_bucket_keeps_nobody_else_waiting():
    world = Simulated(bucket(3000, 300), "a", limits={"concurrency": 1})
    outcomes = await world.each(["x" * 12_000, *numbered(20)])
    assert outcomes[0].status == 429 and outcomes[1:] == [True] * 20


@virtual
async def test_a_limit_on_requests_does_not_make_batches_small():
    taken = []

    async def upstream(call):
        if sum(clock.now() - at < 10 for at in taken) >= 2:
            raise refusal(429, "Too Many Requests")
        taken.append(clock.now())

    world = Simulated(upstream, "a", batch=100, max_wait=120)
    assert await world.right(numbered(2000))
    assert len(taken) <= 24


@pytest.mark.parametrize("client", ["one", "two"])
@virtual
async def test_a_parameter_that_changes_the_width_harms_nobody_else(client):
    async def upstream(call):
        return call.body | {"dimensions": call.body.get("truncate_dim")}

    world = Simulated(upstream)
    await world.embed(["cached"], client="one")
    assert await world.right(["x", "y"], 4, client=client, truncate_dim=4)
    assert await world.sizes(["cached", "x"], client="one") == [1]


@virtual
async def test_one_reply_of_another_width_reaches_nobody_and_clears_nothing():
    async def upstream(call):
        return call.body | {"dimensions": 4} if len(world.calls) == 2 else None

    world = Simulated(upstream)
    await world.embed(["cached"])
    assert await world.right(["x"])
    assert await world.sizes(["cached", "x"]) == []
