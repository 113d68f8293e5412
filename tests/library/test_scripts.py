"""One client serves scripts, notebooks, threads and loops that come and go."""

import asyncio
import gc
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rotator import EmbeddingBatcher, RotatingClient, RotatorError, StreamError, assemble_stream
from tests.harness import HI, ROOT, TEXT, until
from tests.provider import after, chunk, stream, vector


def use_blocking_calls(client):
    assert client.completion(model="mock/m", messages=HI).choices[0].message.content == TEXT
    chunks = list(client.completion(model="mock/m", messages=HI, stream=True))
    assert assemble_stream(chunks)["choices"][0]["message"]["content"] == TEXT
    assert client.embedding(model="mock/e", input=["x", "y"]).data[1].embedding == vector("y").tolist()
    client.close()
    client.close()
    with pytest.raises(RotatorError, match="closed"):
        client.completion(model="mock/m", messages=HI)


def test_blocking_calls_in_a_script(client):
    use_blocking_calls(client)


async def test_blocking_calls_inside_a_running_loop_beside_awaited_ones(client):
    await client.__aenter__()
    await client.acompletion(model="mock/m", messages=HI)
    use_blocking_calls(client)


def test_one_client_across_several_event_loops(client, upstream):
    async def read(chunks):
        return "".join([piece.choices[0].delta.content or "" async for piece in chunks if piece.choices])

    batcher = EmbeddingBatcher(client, batch_size=2)
    for text in "abc":
        assert asyncio.run(client.acompletion(model="mock/m", messages=HI)).choices[0].message.content == TEXT
        for embedder in (client, batcher):
            assert asyncio.run(embedder.aembedding(model="mock/e", input=text)).data[0].embedding == list(vector(text))
        assert asyncio.run(read(asyncio.run(client.acompletion(model="mock/m", messages=HI, stream=True)))) == TEXT
    assert {"mock/m", "mock/e"} <= {model.id for model in asyncio.run(client.models())}
    asyncio.run(batcher.aclose())
    asyncio.run(client.aclose())


def test_threads_share_a_keys_limit(upstream):
    upstream.script["*"] = after(0.01)
    section = {"api_keys": ["a"], "api_base": upstream.url, "concurrency": 2}
    with RotatingClient(providers={"mock": section}) as client, ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda _: client.completion(model="mock/m", messages=HI), range(24)))
    assert {answer.choices[0].message.content for answer in answers} == {TEXT} and upstream.most_open["a"] <= 2


async def test_leaving_a_blocking_stream_frees_its_key(client, upstream):
    upstream.script["*"] = stream(chunk("x"), 600)
    for _ in client.completion(model="mock/m", messages=HI, stream=True):
        break
    with client.completion(model="mock/m", messages=HI, stream=True) as held:
        next(held)
    await until(lambda: all(call.dropped for call in upstream.calls))
    assert list(held) == []


def test_a_stream_that_breaks_is_an_error_and_not_an_end(client, upstream):
    upstream.script["*"] = stream(chunk("x"), cut=True)
    with pytest.raises(StreamError):
        list(client.completion(model="mock/m", messages=HI, stream=True))


async def test_closing_gives_an_error_to_calls_and_streams_under_way(client, upstream):
    upstream.script["*"] = [stream(chunk("x"), 600), after(600)]
    chunks = await client.acompletion(model="mock/m", messages=HI, stream=True)
    await anext(chunks)
    waiting = [asyncio.create_task(anext(chunks)), asyncio.create_task(client.acompletion(model="mock/m", messages=HI))]
    await until(lambda: len(upstream.calls) == 2)
    await client.aclose()
    for outcome in await asyncio.gather(*waiting, return_exceptions=True):
        assert isinstance(outcome, RotatorError)


def test_a_client_that_is_dropped_leaves_no_thread(upstream):
    before = set(threading.enumerate())
    RotatingClient(api_keys={"mock": "a"}, api_bases={"mock": upstream.url}).completion(model="mock/m", messages=HI)
    gc.collect()
    deadline = time.monotonic() + 10
    while left := set(threading.enumerate()) - before:
        assert time.monotonic() < deadline, left
        time.sleep(0.01)


def test_a_script_that_never_closes_ends_quietly_and_keeps_its_vectors(upstream, tmp_path):
    options = {"api_keys": {"mock": "a"}, "api_bases": {"mock": upstream.url}, "state_dir": str(tmp_path)}
    texts = [f"text {number}" for number in range(20)]
    script = f"import rotator; c = rotator.RotatingClient(**{options}); c.embedding(model='mock/e', input={texts})"
    command, variables = [sys.executable, "-W", "error", "-c", script], {"PYTHONPATH": str(ROOT), "HOME": str(tmp_path)}
    ended = subprocess.run(command, env=variables, capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, b"")
    upstream.calls.clear()
    with RotatingClient(**options) as client:
        client.embedding(model="mock/e", input=texts)
    assert sum(len(call.inputs) for call in upstream.calls) <= 3  # the spot check
