"""Connections to providers."""

import asyncio
import contextlib
import gzip

import pytest
from yarl import URL

from rotator import Settings
from rotator.failures.classify import Failure
from rotator.failures.rules import Kind
from rotator.transports import kept_sockets
from rotator.transports.connections import Connections
from rotator.transports.http1 import PIECE
from rotator.transports.unzip import Unzipper
from tests.provider import after

OK = b"HTTP/1.1 200 OK\r\n"
HELLO = OK + b"Content-Length: 5\r\n\r\nhello"
ZIPPED = gzip.compress(b"hello")


def zipped(content):
    return OK + b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%b" % (len(content), content)


REPLIES = {
    "after early hints": b"HTTP/1.1 103 Early Hints\r\n\r\n" + HELLO,
    "chunked": OK + b"Transfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n0\r\n\r\n",
    "zipped": zipped(ZIPPED),
    "zipped in two members": zipped(gzip.compress(b"hel") + gzip.compress(b"lo")),
    "ended by closing": b"HTTP/1.0 200 OK\r\n\r\nhello",
}


@pytest.fixture
def server(stack):
    """Starts a server that gives each request's head to `answer`. Returns a function that calls it."""

    async def start(answer, login=""):
        async def serve(reader, writer):
            with contextlib.suppress(OSError, asyncio.IncompleteReadError), contextlib.closing(writer):
                while await answer(await reader.readuntil(b"\r\n\r\n"), writer):
                    pass

        listening, connections = await asyncio.start_server(serve, "127.0.0.1", 0), Connections(Settings())
        stack.callback(listening.close)
        stack.push_async_callback(connections.aclose)
        url = URL(f"http://{login}127.0.0.1:{listening.sockets[0].getsockname()[1]}/")
        return lambda content=None: connections.open("POST", url, {"authorization": "Bearer a"}, content)

    return start


def saying(reply, *, keep=False):
    async def answer(head, writer):
        writer.write(reply)
        await writer.drain()
        return keep

    return answer


@pytest.mark.parametrize("kind", REPLIES)
async def test_a_reply_that_comes_a_byte_at_a_time_is_the_same(server, kind):
    async def answer(head, writer):
        for byte in REPLIES[kind]:
            writer.write(bytes([byte]))
            await asyncio.sleep(0.001)

    assert await (await (await server(answer))()).read_all(100) == b"hello"


@pytest.mark.parametrize(
    "reply",
    [
        b"",
        b"SSH-2.0-OpenSSH\r\n",
        HELLO[:20],
        HELLO[:-1],
        REPLIES["chunked"][:-5],
        zipped(ZIPPED[:-4]),
        zipped(b"hello"),
        OK + b"X-Filler: a\r\n" * 200_000 + b"\r\nhello",
    ],
    ids=["nothing", "no HTTP", "headers", "length", "chunks", "cut zip", "no zip", "endless headers"],
)
async def test_a_reply_that_is_cut_or_malformed_is_never_taken_for_whole(server, reply):
    with pytest.raises(Failure) as raised:
        await (await (await server(saying(reply)))()).read_all(100)
    assert raised.value.kind is Kind.DOWN


async def test_a_reply_that_nobody_asked_for_reaches_no_caller(server):
    call = await server(saying(HELLO + HELLO.replace(b"hello", b"stray"), keep=True))
    assert [await (await call()).read_all(100) for _ in range(3)] == [b"hello"] * 3


async def test_a_small_reply_that_unzips_to_a_huge_one_is_read_in_pieces(server):
    body = await (await server(saying(zipped(gzip.compress(bytes(20 * PIECE))))))()
    sizes = []
    while piece := await body.read():
        sizes.append(len(piece))
    assert (max(sizes), sum(sizes)) == (PIECE, 20 * PIECE)


async def test_a_reader_that_falls_behind_holds_the_provider_back(server):
    body = await (await server(saying(OK + b"\r\n" + bytes(100 * PIECE))))()
    await asyncio.sleep(0.2)
    first = await body.read()
    assert len(first) <= 3 * PIECE
    assert len(first) + len(await body.read_all(100 * PIECE)) == 100 * PIECE


async def test_a_refusal_that_comes_before_a_large_request_has_gone_is_heard(server):
    async def answer(head, writer):
        writer.write(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")
        await asyncio.sleep(0.5)

    call = await server(answer)
    for _ in range(2):  # the second must not follow half a request
        with pytest.raises(Failure) as raised:
            await call(bytes(100 * PIECE))
        assert raised.value.status == 413


async def test_a_login_in_the_url_takes_the_place_of_the_key(server):
    heads = []

    async def answer(head, writer):
        heads.append(head.lower())
        writer.write(HELLO)

    await (await server(answer, login="me:p%40ss@"))()
    assert heads[0].count(b"authorization") == 1 and b"basic bwu6cebzcw==" in heads[0]


async def test_a_connection_that_stays_idle_is_closed(server, monkeypatch):
    monkeypatch.setattr(kept_sockets, "SWEEP_SECONDS", 0.02)
    writers = []

    async def answer(head, writer):
        writers.append(writer)
        return await saying(HELLO, keep=True)(head, writer)

    await (await (await server(answer))()).read_all(100)
    await asyncio.wait_for(writers[0].wait_closed(), 5)
    assert writers[0].is_closing()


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


@pytest.mark.parametrize("size", [1, 7, PIECE])
def test_every_member_of_a_zipped_reply_is_read_however_it_arrives(size):
    parts = [b"first", b"", bytes(300), b"last"]
    content, unzipper, read = b"".join(map(gzip.compress, parts)) + b"junk" + ZIPPED, Unzipper(), b""
    for start in range(0, len(content), size):
        unzipper.feed(content[start : start + size])
        read += b"".join(iter(lambda: unzipper.read(100), b""))
    assert (read, unzipper.is_whole) == (b"".join(parts), True)


async def test_bytes_after_the_end_of_a_zipped_reply_are_dropped_and_hang_nothing(server):
    async def answer(head, writer):
        writer.write(OK + b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(bytes(2 * PIECE + 1)) + b"junk")
        await asyncio.sleep(0.1)
        writer.write(b"more junk")
        writer.close()

    body = await (await server(answer))()
    assert await body.read_all(100 * PIECE) == bytes(2 * PIECE + 1)
