"""A client that floods, stalls or sends a monster hurts only itself."""

import asyncio
import gzip
import json
import random

import pytest

from proxy import listener
from proxy.api.json_size import JsonSize
from tests.harness import HI, until
from tests.provider import after

GZIP = {"Content-Encoding": "gzip"}
TWO = {"ROTATOR_CLIENTS__HOG__KEY": "hog", "ROTATOR_CLIENTS__ANN__KEY": "ann"}


def body(content):
    return json.dumps({"model": "mock/m", "messages": [{"role": "user", "content": content}]}).encode()


@pytest.mark.parametrize(("value", "times"), [(b"{},", 10**7), (b"[],", 300_000), (b'"",', 2 * 10**6), (b"1,", 10**7)])
async def test_a_body_of_millions_of_values_is_refused_before_it_is_parsed(serve, provider, value, times):
    data = gzip.compress(b'{"model": "m", "messages": [%b1]}' % (value * times), 1)
    answer = await (await serve()).request("POST", "/chat/completions", GZIP, data=data)
    assert (answer.status, provider.calls) == (413, []) and "The body has more than" in answer.text


async def test_punctuation_inside_a_prompt_is_not_taken_for_structure(serve):
    assert (
        await (await serve()).request("POST", "/chat/completions", data=body('{"a":[]},\\' * 300_000))
    ).status == 200


def test_any_split_of_a_body_gives_the_same_census():
    chance = random.Random(0)
    texts = ["".join(chance.choices('\\"{[,a', k=chance.randrange(6))) for _ in range(300)]
    content = json.dumps([{"k": text} for text in texts]).encode()
    for size in (1, 2, 3, 7, len(content)):
        json_size = JsonSize()
        for start in range(0, len(content), size):
            json_size.add(content[start : start + size])
        assert (json_size.containers, json_size.strings, json_size.values) == (301, 600, 299)


@pytest.mark.parametrize(
    ("content", "fit"),
    [("x" * 200_000, 83), ("x" * 200_000 + "😀", 20), ([{}] * 20_000, 4)],
    ids=["ascii", "wide", "objects"],
)
async def test_bodies_of_any_size_count_by_what_they_hold_when_parsed(serve, provider, content, fit):
    provider.script, proxy = {"*": after(release := asyncio.Event())}, await serve(ROTATOR_MAX_BODY_MB=1, **TWO)
    asked = []
    while len(asked) == len(provider.calls) < 100:
        asked.append(asyncio.create_task(proxy.request("POST", "/chat/completions", key="hog", data=body(content))))
        while not (asked[-1].done() or len(asked) == len(provider.calls)):
            await asyncio.sleep(0.001)
    assert ((await asked[-1]).status, len(provider.calls)) == (429, fit)
    other = asyncio.create_task(proxy.request("POST", "/chat/completions", key="ann", data=body(content)))
    await until(lambda: other.done() or len(provider.calls) > fit)
    release.set()
    assert {answer.status for answer in await asyncio.gather(other, *asked[:-1])} == {200}


async def test_stalled_uploads_take_only_their_own_clients_room(serve, stack):
    proxy, start = await serve(ROTATOR_MAX_BODY_MB=1, **TWO), gzip.compress(body("x" * 10**6))[:-20]
    for _ in range(21):
        _, writer = await asyncio.open_connection("127.0.0.1", int(proxy.root.rpartition(":")[2]))
        stack.callback(writer.close)
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nx-api-key: hog\r\nContent-Encoding: gzip"
        writer.write(f"{head}\r\nContent-Length: 9999\r\n\r\n".encode() + start)

    async def status(key):
        return (await proxy.request("POST", "/chat/completions", key=key, data=body("x" * 10**6))).status

    async def refused():
        return await status("hog") == 429

    await until(refused)
    assert await status("ann") == 200


async def connections(proxy, stack, count):
    opened = [await asyncio.open_connection("127.0.0.1", int(proxy.root.rpartition(":")[2])) for _ in range(count)]
    for _, writer in opened:
        stack.callback(writer.close)
    return [asyncio.ensure_future(reader.read()) for reader, _ in opened]


async def test_a_connection_that_never_asks_is_closed_and_one_that_waits_for_its_answer_is_not(
    serve, provider, stack, monkeypatch
):
    monkeypatch.setattr(listener, "FIRST_REQUEST_TIMEOUT", 0.1)
    provider.script, proxy = {"*": after(release := asyncio.Event())}, await serve()
    waiting = asyncio.create_task(proxy.chat())
    [closed] = await connections(proxy, stack, 1)
    await until(closed.done)
    release.set()
    assert (await waiting).status == 200


async def test_when_descriptors_run_short_idle_connections_make_room(serve, provider, stack, monkeypatch, caplog):
    monkeypatch.setattr(listener, "_descriptor_limit", lambda: 50)
    provider.script, proxy = {"a": [after(release := asyncio.Event())]}, await serve()
    waiting = asyncio.create_task(proxy.chat())
    await until(lambda: provider.calls)
    closed = await connections(proxy, stack, 100)
    await until(lambda: sum(one.done() for one in closed) >= 60)
    release.set()
    assert ((await waiting).status, (await proxy.chat()).status) == (200, 200)
    assert caplog.text.count("near the limit on open files") == 1


async def test_a_long_text_with_no_spaces_is_not_estimated_as_an_image(serve, provider):
    proxy = await serve(MOCK_TPM=50_000)
    assert (await proxy.chat(messages=[*HI, {"role": "user", "content": "x" * 449_000}])).status == 413
    assert not provider.calls
