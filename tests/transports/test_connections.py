"""Kept connections to providers that have died."""

import asyncio

from tests.provider import after


async def test_kept_connections_that_were_reset_cost_no_request_no_budget_and_no_key(serve, provider):
    provider.script, proxy = {"*": after(release := asyncio.Event())}, await serve("a", MOCK_RPD=200)
    opening = asyncio.gather(*(proxy.chat() for _ in range(100)))
    while len(provider.calls) < 100:
        await asyncio.sleep(0.01)
    release.set()
    await opening
    kept = {call.request.transport for call in provider.calls}

    async def reset_if_kept(call):
        if call.request.transport in kept:
            call.request.transport.abort()

    provider.script = {"*": reset_if_kept}
    assert {(await proxy.chat()).status for _ in range(30)} == {200}
    assert len(provider.calls) == 131
    assert (await proxy.keys())["mock-a"]["models"][0]["quota"][0]["left"] == 70
