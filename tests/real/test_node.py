"""The openai Node SDK, with its own retries off, through a pool with a revoked key."""

import json
import shutil
from pathlib import Path

import pytest

from tests.harness import TEXT
from tests.provider import DONE, OPENING, chunk, embedded, reply, stream, vector
from tests.real.programs import REAL, output_of

SCRIPT = Path(__file__).with_name("node_client.cjs")


@pytest.fixture
def node(pool):
    async def call(name, model="mock/m"):
        variables = {"NODE_PATH": str(REAL / "node_modules"), "OPENAI_BASE_URL": pool.url, "OPENAI_API_KEY": pool.key}
        return json.loads(await output_of(shutil.which("node"), SCRIPT, name, model, **variables))

    return call


def weather(arguments, **fields):
    return {"type": "function", "function": {"name": "weather", "arguments": arguments}, **fields}


async def test_chat(node):
    answer = await node("chat")
    assert (answer["choices"][0]["message"]["content"], answer["usage"]["total_tokens"]) == (TEXT, 10)


async def test_stream(node):
    assert await node("stream") == {"text": TEXT}


@pytest.mark.parametrize(
    "ending",
    [
        stream(OPENING, chunk("Hello"), 0.05, {"error": {"message": "Overloaded"}}),
        stream(OPENING, chunk("Hello"), cut=True),
    ],
    ids=["error event", "cut connection"],
)
async def test_a_stream_that_breaks_raises(node, provider, ending):
    provider.script["works"] = ending
    result = await node("stream")
    assert result["text"] == "Hello" and result["error"]


SIGNED = {"google": {"thought_signature": "c2lnbmVk+/=="}}
OPENAI_CALLS = [
    OPENING,
    chunk({"tool_calls": [weather('{"city":', index=0, id="a")]}),
    chunk({"tool_calls": [{"index": 0, "function": {"arguments": '"Oslo"}'}}]}),
    chunk({"tool_calls": [weather('{"city":"Lima"}', index=1, id="b")]}),
    chunk(finish="tool_calls"),
]
# No index, no id, the wrong finish reason, and a signature that has to come back.
GEMINI_CALLS = [
    chunk({"role": "assistant", "tool_calls": [weather('{"city":"Oslo"}', id="", extra_content=SIGNED)]}),
    chunk({"tool_calls": [weather('{"city":"Lima"}', id="")]}, finish="stop"),
]


@pytest.mark.parametrize(
    ("model", "events", "signature"), [("mock/m", OPENAI_CALLS, None), ("gemini/m", GEMINI_CALLS, SIGNED)]
)
async def test_the_stream_helper_with_parallel_tool_calls(node, provider, model, events, signature):
    provider.script["works"] = [stream(*events, DONE)]
    first, second = await node("tools", model)
    assert (first["finish_reason"], second["finish_reason"]) == ("tool_calls", "stop")
    assert second["message"]["content"] == TEXT

    _, asked, *results = provider.calls[-1].body["messages"]
    oslo, lima = asked["tool_calls"]
    assert [call["function"]["arguments"] for call in (oslo, lima)] == ['{"city":"Oslo"}', '{"city":"Lima"}']
    assert {r["tool_call_id"]: r["content"] for r in results} == {oslo["id"]: "Sun in Oslo", lima["id"]: "Sun in Lima"}
    assert oslo["id"] != lima["id"] and oslo.get("extra_content") == signature


async def test_embeddings_from_a_provider_that_only_gives_floats(node, provider):
    """The SDK asks for base64 and decodes whatever comes: a list would become a wrong vector."""
    provider.script["works"] = lambda call: reply(embedded(call.body, floats=True))(call)
    assert await node("embed", "mock/e") == [vector("one").tolist(), vector("two").tolist()]
