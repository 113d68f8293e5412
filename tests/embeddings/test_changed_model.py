"""No vector of an earlier model is served, and finding that out costs a few texts."""

import asyncio

import pytest

from tests.embeddings.checks import SPOT, as_model, numbered, right
from tests.embeddings.simulated import Simulated, refusal, virtual
from tests.formats.record_vectors import shouting
from tests.provider import vector

OLD, NEW = numbered(20, "old"), numbered(5, "new")


def embed(client, texts):
    return client.aembedding(model="mock/e", input=texts)


@pytest.mark.parametrize("each", [1, 5, 25])
@pytest.mark.parametrize("settings", [{}, {"cache_mb": 0, "disk_cache_mb": 5}])
async def test_what_a_run_cached_after_the_change_does_not_vouch_for_the_rest(start, run, provider, each, settings):
    async with start(**settings) as client:
        await embed(client, OLD)
        provider.script = {"*": as_model("new")}
        await embed(client, NEW)
    assert set(OLD) <= set(await run(NEW + OLD, each=each, model="new", **settings))
    assert len(await run(OLD, model="new", **settings)) <= SPOT


async def test_a_model_that_was_tried_for_one_run_is_not_served_after_the_old_one_is_back(run, provider):
    await run(OLD)
    provider.script = {"*": as_model("new")}
    await run(NEW, model="new")
    provider.script = {}
    assert set(NEW) <= set(await run(OLD + NEW, each=20))


async def test_a_reply_that_names_another_model_has_the_cache_checked_at_once(serve, provider):
    proxy = await serve()
    await proxy.embed(OLD)
    provider.script = {"*": as_model("new", says_so=True)}
    assert right(await proxy.embed(OLD + NEW), OLD + NEW, model="new")


async def test_a_named_model_that_came_and_went_within_a_run_is_not_served(start, run, provider):
    async with start() as client:
        for texts, name in ((OLD, "e"), (NEW, "new"), (["last"], "e")):
            provider.script = {"*": as_model(name, says_so=True)}
            await embed(client, texts)
    assert set(NEW) <= set(await run(OLD + NEW, each=20))


async def test_a_request_that_passes_the_cache_by_can_show_the_change(serve, provider):
    proxy = await serve()
    await proxy.embed(OLD)
    provider.script = {"*": as_model("new")}
    await proxy.embed(OLD[0], headers={"Cache-Control": "no-cache"})
    assert right(await proxy.embed(OLD[1:]), OLD[1:], model="new")


async def test_a_change_that_one_process_finds_reaches_anothers_memory(start, provider):
    async with start() as first:
        await embed(first, NEW)
        async with start() as writer:
            await embed(writer, OLD)
        await embed(first, OLD)
        provider.script = {"*": as_model("new")}
        async with start() as second:
            await embed(second, OLD[:1])
            assert right(await embed(first, NEW + OLD), NEW + OLD, model="new")


async def test_clearing_the_cache_reaches_a_running_proxy(serve, provider, command, file):
    proxy = await serve(ROTATOR_STATE_DIR=file.parent)
    await proxy.embed(OLD)
    provider.script = {"*": as_model("new")}
    assert await (await command("cache", "clear", ROTATOR_STATE_DIR=file.parent)).wait() == 0
    assert right(await proxy.embed(OLD), OLD, model="new")


def shouted(texts):
    return [vector(text.upper()).tobytes() for text in texts]


@virtual
async def test_the_hourly_check_of_a_newer_vector_does_not_vouch_for_older_ones():
    world = Simulated()
    await world.embed(OLD)
    world.upstream = shouting
    await world.embed(NEW)
    await asyncio.sleep(3601)
    assert (await world.embed(NEW), await world.embed(OLD)) == (shouted(NEW), shouted(OLD))


@virtual
async def test_a_model_that_changed_during_an_outage_is_found_when_it_ends():
    async def down(call):
        raise refusal(503)

    world = Simulated()
    await world.embed(OLD)
    await asyncio.sleep(3601)
    world.upstream = down
    assert await world.right(OLD)
    world.upstream = shouting
    await asyncio.sleep(60)
    assert await world.embed(OLD) == shouted(OLD)


@virtual
async def test_an_old_models_answer_that_lands_after_the_change_is_not_cached():
    async def late(call):
        return await asyncio.sleep(5) if call.inputs == ["slow"] else await shouting(call)

    world = Simulated()
    await world.embed(OLD)
    await asyncio.sleep(3601)
    world.upstream = late
    await asyncio.gather(world.embed(["slow"]), after_a_second(world.embed(OLD)))
    world.upstream = shouting
    assert await world.embed(["slow"]) == shouted(["slow"])


async def after_a_second(work):
    await asyncio.sleep(1)
    return await work


@pytest.mark.parametrize("each", [10, 100])
async def test_checks_do_not_grow_dearer_with_each_restart(run, each):
    await run(numbered(30), each=each)
    assert [len(await run(numbered(30), each=each)) for _ in range(6)] == [SPOT] * 6


async def test_nor_do_they_when_each_run_adds_texts(run):
    await run(numbered(10))
    assert [len(await run(numbered(10 + added))) for added in range(1, 9)] == [1 + SPOT] * 8
