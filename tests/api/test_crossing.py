"""Each dialect's own SDK on each wire."""

import json
import struct
import zlib

import pytest
from aiohttp import web

from tests.api.agents import AGENTS, ASKED, CITY, PATHS, STATE, WIRES, calling
from tests.harness import HI, TEXT, events_of
from tests.provider import chunk, error, stream


@pytest.fixture
def serve_wire(serve, provider):
    """`mock` and `other` are two providers that speak only one dialect."""

    def start(wire, **more):
        other = {"OTHER_API_BASE": provider.url, "OTHER_API_KEY": "o", "OTHER_WIRE": WIRES[wire]}
        return serve("a", MOCK_WIRE=WIRES[wire], **other, **more)

    return start


def has_state(call):
    return STATE in json.dumps(call.body).replace("-_", "+/")  # Google's SDK changes the alphabet


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize("client", AGENTS)
async def test_a_tool_call_goes_round_and_its_state_returns_only_to_its_issuer(
    serve_wire, provider, stack, client, wire
):
    first, second = await serve_wire(wire), await serve_wire(wire)
    for streamed in (False, True):
        agent, provider.script = AGENTS[client](), {"a": [calling(wire)]}
        assert await agent.turn(first, stack, "mock/m", streamed) == ("", [CITY])
        assert await agent.turn(second, stack, "mock/m", streamed) == (TEXT, [])
        assert await agent.turn(first, stack, "other/m", streamed) == (TEXT, [])
        to_issuer, to_other = provider.calls[-2:]
        # Chat has no standard field for the state of a relayed chat reply.
        assert (has_state(to_issuer), has_state(to_other)) == ((client, wire) != ("chat", "chat"), False)
        assert all("mild" in str(call.body) and "rotator" not in str(call.body) for call in (to_issuer, to_other))
    assert all(call.path.endswith(PATHS[wire]) for call in provider.calls) and len(provider.calls) == 6


@pytest.mark.parametrize("client", AGENTS)
async def test_a_conversation_goes_on_through_every_wire_in_turn(serve, provider, stack, client):
    variables = {"API_BASE": provider.url, "API_KEY": "k"}
    settings = {
        f"TO{d}_{name}".upper(): value for d in WIRES for name, value in (variables | {"WIRE": WIRES[d]}).items()
    }
    proxy, agent = await serve(**settings), AGENTS[client]()
    for number, wire in enumerate(WIRES):
        provider.script = {"k": calling(wire)}
        assert await agent.turn(proxy, stack, f"to{wire}/m", streamed=True) == ("", [CITY])
        sent = json.dumps(provider.calls[-1].body)
        assert sent.count("mild") == number and "rotator" not in sent and not has_state(provider.calls[-1])


async def test_relayed_state_is_kept_from_another_provider_by_any_replica(serve_wire, provider, stack, redis):
    first, second = [await serve_wire("messages", REDIS_URL=redis.url) for _ in range(2)]
    agent, provider.script = AGENTS["messages"](), {"a": [calling("messages")]}
    await agent.turn(first, stack, "mock/m", streamed=True)
    for model in ("other/m", "mock/m"):
        await agent.turn(second, stack, model, streamed=False)
    assert [has_state(call) for call in provider.calls[1:]] == [False, True]


@pytest.mark.parametrize(
    ("client", "wire", "refusal"),
    [
        ("messages", "messages", error(400, "messages.1.content.0: Invalid `signature` in `thinking` block")),
        ("chat", "gemini", error(400, "Corrupted thought signature.")),
        ("chat", "responses", error(400, "It could not be verified.", code="invalid_encrypted_content")),
        ("responses", "responses", error(400, "It could not be verified.", code="invalid_encrypted_content")),
    ],
)
async def test_a_conversation_goes_on_without_state_that_is_refused(serve_wire, provider, stack, client, wire, refusal):
    proxy, agent, provider.script = await serve_wire(wire), AGENTS[client](), {"a": [calling(wire), refusal]}
    await agent.turn(proxy, stack, "mock/m", streamed=False)
    for _ in range(2):
        assert await agent.turn(proxy, stack, "mock/m", streamed=False) == (TEXT, [])
    assert [has_state(call) for call in provider.calls[1:]] == [True, False, True]


async def test_a_context_overflow_comes_as_each_agent_knows_it(serve, provider):
    provider.script = {"*": error(400, "The input token count (9) exceeds the maximum number of tokens allowed (8).")}
    proxy, request = await serve(), {"model": "mock/m", "messages": HI, "stream": True}
    assert (await proxy.post("/v1/messages", request)).json["error"]["message"].startswith("prompt is too long")
    request = {"model": "mock/m", "input": "hi", "stream": True}
    assert (await proxy.post("/v1/responses", request)).json["error"]["code"] == "context_length_exceeded"
    failed = events_of((await proxy.post("/v1/responses", request, headers={"originator": "codex_exec"})).text)[-1]
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


async def test_an_error_in_mid_stream_keeps_its_code(serve, provider):
    failed = {"message": "Failed to call a function.", "type": "invalid_request_error", "code": "tool_use_failed"}
    provider.script = {"*": stream(chunk("x"), 0.02, {"error": failed | {"failed_generation": "<oops>"}})}
    proxy = await serve()
    last = events_of((await proxy.chat(stream=True)).text)[-1]["error"]
    assert (last["code"], last["failed_generation"]) == ("tool_use_failed", "<oops>")
    for path, body in ASKED.values():
        last = json.dumps(events_of((await proxy.post(path, body)).text)[-1])
        assert '"tool_use_failed"' in last.lower() and '"failed_generation": "<oops>"' in last


async def test_translation_does_not_import_litellm(spawn, provider):
    models = ["anthropic/claude-sonnet-4-5", "openai/gpt-5", "gemini/gemini-flash-latest", "groq/openai/gpt-oss-120b"]
    known = {"API_BASE": provider.url, "API_KEY": "k"}
    variables = {f"{model.split('/')[0]}_{name}".upper(): value for model in models for name, value in known.items()}
    proxy = await spawn(**variables, PYTHONPROFILEIMPORTTIME=1)
    for model in models:
        for path, body in ASKED.values():
            assert "upstream" in (await proxy.post(path.replace("mock/m", model), body | {"model": model})).text
    assert "rotator.dialects" in proxy.command.output and "litellm" not in proxy.command.output


async def test_other_dialects_reach_litellms_wires_through_chat(serve, provider, stack):
    proxy = await serve(GEMINI_API_BASE=f"{provider.root}/v1beta/openai", GEMINI_API_KEY="g", GEMINI_WIRE="litellm")
    agent, provider.script = AGENTS["messages"](), {"g": [calling("gemini")]}
    assert await agent.turn(proxy, stack, "gemini/gemini-3-flash-preview", streamed=True) == ("", [CITY])
    assert await agent.turn(proxy, stack, "gemini/gemini-3-flash-preview", streamed=False) == (TEXT, [])
    assert has_state(provider.calls[-1])


async def test_messages_stream_from_bedrock_and_what_litellm_is_not_given_is_named(serve, provider):
    def frame(kind, event):
        """One message of AWS's event stream."""
        fields = {b":message-type": b"event", b":event-type": kind, b":content-type": b"application/json"}
        headers = b"".join(bytes([len(name), *name, 7, 0, len(value), *value]) for name, value in fields.items())
        payload = json.dumps(event).encode()
        message = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
        for more in (b"", headers + payload):
            message += more + struct.pack(">I", zlib.crc32(message + more))
        return message

    async def converse(call):
        frames = [
            frame(b"contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": TEXT}}),
            frame(b"messageStop", {"stopReason": "end_turn"}),
            frame(b"metadata", {"usage": {"inputTokens": 7, "outputTokens": 3, "totalTokens": 10}}),
        ]
        return web.Response(body=b"".join(frames), content_type="application/vnd.amazon.eventstream")

    proxy, provider.script = await serve("", BEDROCK_API_BASE=provider.root, BEDROCK_API_KEY="b"), {"b": converse}
    model = "bedrock/amazon.nova-lite-v1:0"
    async with proxy.anthropic.messages.stream(model=model, messages=HI, max_tokens=9) as streaming:
        message = await streaming.get_final_message()
    assert (message.content[0].text, message.usage.output_tokens) == (TEXT, 3)
    assert (await proxy.chat(model, stream=True, min_p=1)).headers["x-rotator-dropped"] == "min_p"
