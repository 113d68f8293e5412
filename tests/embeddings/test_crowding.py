"""What one client can fill, and what a finished request leaves behind."""

import asyncio
import gc
import tracemalloc

from rotator.embeddings import lanes
from tests.embeddings.simulated import Simulated, virtual


@virtual
async def test_a_client_that_floods_the_queue_is_refused_alone(monkeypatch):
    async def slow(call):
        await asyncio.sleep(1)

    monkeypatch.setattr(lanes, "MAX_HELD_INPUTS", 16 * 1000)
    world = Simulated(slow)
    flood = asyncio.gather(*(world.embed(["x"] * 1000, client="one") for _ in range(20)), return_exceptions=True)
    await asyncio.sleep(0.5)
    assert await world.right(["y"] * 1000, client="two")
    assert [outcome.code for outcome in await flood if isinstance(outcome, Exception)] == ["queue_full"] * 12
    assert [call.inputs for call in world.calls] == [["x"], ["y"]]
    assert await world.right(["z"] * 1000, client="one")


@virtual
async def test_finished_requests_leave_none_of_their_fields_or_texts_held():
    world = Simulated()
    await world.embed(["warm up"])
    tracemalloc.start()
    try:
        for number in range(40):
            await world.embed([f"{number:60000}"], note=f"{number:60000}")
        world.calls.clear()
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 40 * 10_000


async def test_parameters_are_bounded(serve, provider):
    answer = await (await serve()).embed("x", note="x" * 4_000_000)
    assert (answer.status, provider.calls) == (413, []) and "65536 bytes" in answer.text
