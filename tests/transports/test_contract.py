"""What every transport does, whether its upstream is a server, litellm or this process."""

import asyncio
import copy
import json
from types import SimpleNamespace

import pytest

from rotator import RotatorError, Settings
from rotator.dialects import sse
from rotator.failures.classify import Failure
from rotator.model.request import CHAT, EMBEDDINGS, Request
from rotator.routing.snapshot import Snapshot
from rotator.transports.registry import Transports
from tests import tiny_model
from tests.embeddings.checks import vectors_in as decoded
from tests.harness import HI, TEXT, free_port, until
from tests.provider import after, chunk, limited, stream, vector

ALL = ["http", "litellm", "local"]
REMOTE = ["http", "litellm"]
TEXTS = ["red cat", "dog"]


@pytest.fixture
def connect(stack, provider, tmp_path):
    async def start(kind, route=EMBEDDINGS, base=None):
        folder = str(tiny_model.build(tmp_path)) if kind == "local" else "unused"
        section = {
            "api_base": base or provider.url,
            "api_keys": ["k"],
            "wire": "litellm" if kind == "litellm" else None,
        }
        settings = Settings(providers={"mock": section}, local_models=[folder])
        target = Snapshot(settings).named(f"local/{folder}" if kind == "local" else "mock/e")
        transports = Transports(settings, "instance")
        stack.push_async_callback(transports.aclose)
        transport = await transports.choose(target.provider, route)
        return SimpleNamespace(
            send=lambda body: transport.send(Request(route, body), target, target.provider.keys[0]),
            expected=tiny_model.expected if kind == "local" else vector,
            aclose=transports.aclose,
        )

    return start


def vectors_in(reply):
    rows = sorted(json.loads(reply.body)["data"], key=lambda row: row["index"])
    return decoded({"data": rows})


@pytest.mark.parametrize("kind", ALL)
async def test_it_answers_in_the_routes_shape_and_leaves_the_request_as_it_was(connect, kind):
    transport, body = await connect(kind), {"input": list(TEXTS)}
    before = copy.deepcopy(body)
    got = vectors_in(await transport.send(body))
    assert got == [pytest.approx(transport.expected(text).tolist(), abs=1e-5) for text in TEXTS] and body == before


@pytest.mark.parametrize("kind", ALL)
async def test_a_refusal_is_a_typed_error_after_at_most_one_request(connect, provider, kind):
    provider.script, transport = {"*": limited(7)}, await connect(kind)
    with pytest.raises((Failure, RotatorError)) as raised:
        await transport.send({"input": TEXTS, "dimensions": 10**6})
    assert (raised.value.status, len(provider.calls)) == ((400, 0) if kind == "local" else (429, 1))
    if kind != "local":
        assert raised.value.headers["retry-after"] == "7" and b"Rate limit reached" in raised.value.body


@pytest.mark.parametrize("kind", ALL)
async def test_it_can_be_cancelled_at_any_point_and_used_again(connect, kind):
    transport, cancelled = await connect(kind), 0
    for turns in range(12):
        sending = asyncio.create_task(transport.send({"input": TEXTS}))
        for _ in range(turns):
            await asyncio.sleep(0)
        cancelled += sending.cancel()
        await asyncio.wait([sending])
    assert cancelled and len(vectors_in(await transport.send({"input": TEXTS}))) == 2


@pytest.mark.parametrize("kind", ALL)
async def test_closing_ends_a_request_that_is_under_way(connect, provider, kind):
    provider.script, transport = {"*": after(600)}, await connect(kind)
    sending = asyncio.create_task(transport.send({"input": TEXTS}))
    await (asyncio.sleep(0) if kind == "local" else until(lambda: provider.calls))
    await transport.aclose()
    with pytest.raises((Failure, RotatorError)):
        await asyncio.wait_for(sending, 5)


@pytest.mark.parametrize("kind", REMOTE)
async def test_an_address_that_cannot_be_reached_is_a_failure_that_says_so(connect, kind):
    transport = await connect(kind, base=f"http://127.0.0.1:{free_port()}/v1")
    with pytest.raises(Failure) as raised:
        await transport.send({"input": TEXTS})
    assert raised.value.kind == "unreachable"


@pytest.mark.parametrize("kind", REMOTE)
async def test_a_stream_is_read_to_its_end(connect, kind):
    reply, content = await (await connect(kind, CHAT)).send({"messages": HI, "stream": True}), b""
    while piece := await reply.source.read():
        content += piece
    chunks = [json.loads(data) for data in sse.payloads(content) if data != b"[DONE]"]
    assert "".join(choice["delta"].get("content") or "" for one in chunks for choice in one["choices"]) == TEXT


@pytest.mark.parametrize("kind", REMOTE)
async def test_closing_a_stream_drops_the_upstream_request(connect, provider, kind):
    provider.script = {"*": stream(chunk("x"), chunk("y"), 600)}
    reply = await (await connect(kind, CHAT)).send({"messages": HI, "stream": True})
    assert await reply.source.read()
    reply.source.close()
    await until(lambda: provider.calls[0].dropped)
