"""Connections to providers."""

import asyncio
import gzip

import pytest
from yarl import URL

from rotator import Settings
from rotator.transports.connections import Connections
from tests.provider import after

ZIPPED = gzip.compress(b"hello")
REPLIES = {
    "after early hints": b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello",
    "chunked": b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n0\r\n\r\n",
    "zipped": b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%b" % (len(ZIPPED), ZIPPED),
    "ended by closing": b"HTTP/1.0 200 OK\r\n\r\nhello",
}


@pytest.mark.parametrize("kind", REPLIES)
async def test_a_small_and_a_large_request_are_sent_and_read_alike(stack, kind):
    sizes, heads, sockets = [10, 2**20], [], set()

    async def answer(reader, writer):
        while len(heads) < len(sizes):
            head, size = await reader.readuntil(b"\r\n\r\n"), sizes[len(heads)]
            await reader.readexactly(size)
            heads.append(sorted(head.replace(b"Length: %d" % size, b"size").split(b"\r\n")))
            sockets.add(writer)
            writer.write(REPLIES[kind])
            if kind == "ended by closing":
                break
        writer.close()

    server, connections = await asyncio.start_server(answer, "127.0.0.1", 0), Connections(Settings())
    stack.callback(server.close)
    stack.push_async_callback(connections.aclose)
    url = URL(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1/a b?alt=sse")
    for size in sizes:
        body = await connections.open("POST", url, {"Authorization": "Bearer a", "User-Agent": "me"}, b"x" * size)
        assert await body.read_all(100) == b"hello"
    assert heads[0] == heads[1] and len(sockets) == 1 + (kind == "ended by closing")


async def test_a_header_cannot_begin_another(stack, provider):
    connections = Connections(Settings())
    stack.push_async_callback(connections.aclose)
    with pytest.raises(ValueError, match="injection"):
        await connections.open("POST", URL(provider.url), {"x-title": "a\r\nx-forged: b"}, b"{}")
    assert provider.calls == []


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
