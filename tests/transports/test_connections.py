"""The connections to providers: kept ones that have died, and forward proxies."""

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


async def test_https_goes_through_the_forward_proxy_unless_its_host_is_excepted(serve, stack, monkeypatch):
    asked = []

    async def refuse(reader, writer):
        asked.append(await reader.readline())
        writer.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    forward = await stack.enter_async_context(await asyncio.start_server(refuse, "127.0.0.1", 0))
    address = f"127.0.0.2:{forward.sockets[0].getsockname()[1]}"  # loopback, but not a name that is never proxied
    monkeypatch.setenv("HTTPS_PROXY", f"http://{address.replace('.2:', '.1:')}")
    await (await serve(MOCK_API_BASE=f"https://{address}/v1", ROTATOR_MAX_WAIT=0)).chat()
    assert set(asked) == {f"CONNECT {address} HTTP/1.1\r\n".encode()}
    asked.clear()
    monkeypatch.setenv("NO_PROXY", "127.0.0.2")
    assert (await (await serve(MOCK_API_BASE=f"https://{address}/v1", ROTATOR_MAX_WAIT=0)).chat()).status == 502
    assert not asked
