"""Providers' oddities, through the official SDKs' stream helpers."""

import base64
import json

import pytest

from tests.harness import HI
from tests.provider import DONE, chunk, completion, gemini, reply, stream

SIGNATURE = base64.b64encode(bytes(range(200, 250))).decode()
SIGNED = {"extra_content": {"google": {"thought_signature": SIGNATURE}}}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
CITIES = [{"city": "Oslo"}, {"city": "Rome"}]

OSLO, ROME = ({"id": "", "function": {"name": "weather", "arguments": json.dumps(city)}} for city in CITIES)
COMPATIBLE = stream(*(chunk({"tool_calls": [piece]}) for piece in (OSLO, SIGNED, ROME)), chunk(finish="stop"), DONE)
NATIVE = stream(
    gemini({"functionCall": {"name": "weather", "args": CITIES[0]}, "thoughtSignature": SIGNATURE}),
    gemini({"functionCall": {"name": "weather", "args": CITIES[1]}}),
    gemini({"text": ""}, finishReason="STOP"),
)
MODEL = "gemini/gemini-3-flash-preview"


@pytest.fixture
def serve_gemini(serve, provider):
    return lambda **more: serve(GEMINI_API_BASE=f"{provider.root}/v1beta/openai", GEMINI_API_KEY="g", **more)


def echo(message):
    """The next turn, from a client that keeps only the standard fields."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": "weather", "arguments": call.function.arguments}}
        for call in message.tool_calls
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "mild"} for call in calls]
    return [*HI, {"role": "assistant", "tool_calls": calls}, *results]


@pytest.mark.parametrize(("wire", "step"), [("", COMPATIBLE), ("litellm", NATIVE)], ids=["default", "litellm"])
async def test_geminis_parallel_calls_and_signatures_last_for_two_turns(serve_gemini, provider, wire, step):
    provider.script, proxy = {"*": [step]}, await serve_gemini(GEMINI_WIRE=wire)
    async with proxy.openai.chat.completions.stream(model=MODEL, messages=HI, tools=TOOLS) as streaming:
        [choice] = (await streaming.get_final_completion()).choices
    calls = choice.message.tool_calls
    assert [(call.index, json.loads(call.function.arguments)) for call in calls] == list(enumerate(CITIES))
    assert (choice.finish_reason, len({call.id for call in calls})) == ("tool_calls", 2)
    other_replica = await serve_gemini(GEMINI_WIRE=wire)
    await other_replica.openai.chat.completions.create(model=MODEL, messages=echo(choice.message), tools=TOOLS)
    assert f'ignature": "{SIGNATURE}"' in json.dumps(provider.calls[-1].body)


async def test_a_whole_reply_is_mended_too_and_another_provider_gets_plain_ids(serve_gemini, provider):
    provider.script = {"g": [reply(completion({"tool_calls": [OSLO | SIGNED | {"id": "c1"}]}))]}
    proxy = await serve_gemini()
    [choice] = (await proxy.openai.chat.completions.create(model=MODEL, messages=HI)).choices
    assert choice.finish_reason == "tool_calls"
    await proxy.chat(messages=echo(choice.message))
    _, asked, answered = provider.calls[-1].body["messages"]
    assert (asked["tool_calls"][0]["id"], answered["tool_call_id"]) == ("c1", "c1")


async def test_signatures_also_last_through_anthropics_dialect_on_the_chat_route(serve_gemini, provider):
    provider.script, sdk = {"*": [COMPATIBLE]}, (await serve_gemini(GEMINI_DIALECTS="[]")).anthropic
    request = {"model": MODEL, "max_tokens": 9, "tools": [{"name": "weather", "input_schema": SCHEMA}]}
    async with sdk.messages.stream(messages=HI, **request) as streaming:
        message = await streaming.get_final_message()
    uses = [
        {"type": "tool_use", "id": block.id, "name": block.name, "input": block.input}
        for block in message.content
        if block.type == "tool_use"
    ]
    assert ([use["input"] for use in uses], message.stop_reason) == (CITIES, "tool_use")
    results = [{"type": "tool_result", "tool_use_id": use["id"], "content": "mild"} for use in uses]
    turns = [*HI, {"role": "assistant", "content": uses}, {"role": "user", "content": results}]
    await sdk.messages.create(messages=turns, **request)
    assert SIGNED.items() <= provider.calls[-1].body["messages"][1]["tool_calls"][0].items()


async def test_a_history_from_elsewhere_is_made_acceptable_to_each_provider(serve_gemini, provider):
    proxy = await serve_gemini(MISTRAL_API_BASE=provider.url, DEEPSEEK_API_BASE=provider.url)
    history = [*HI, {"role": "assistant", "tool_calls": [OSLO]}, {"role": "assistant", "reasoning_content": "Hmm."}]
    for name in ("gemini", "mistral", "deepseek"):
        await proxy.chat(f"{name}/m", messages=history, user="ann", max_completion_tokens=5)
    to_gemini, to_mistral, to_deepseek = (call.body for call in provider.calls)
    assert "skip_thought_signature_validator" in json.dumps(to_gemini)
    assert set(to_mistral) == {"model", "messages", "max_tokens"} and to_mistral["messages"][2] == {"role": "assistant"}
    assert [turn["reasoning_content"] for turn in to_deepseek["messages"][1:]] == ["", "Hmm."]


async def test_bedrock_rotates(serve, provider):
    answer = {"output": {"message": {"role": "assistant", "content": [{"text": "Hi"}]}}, "stopReason": "end_turn"}
    usage = {"inputTokens": 1, "outputTokens": 1, "totalTokens": 2}
    provider.script = {"a": reply({"message": "Too many requests"}, 429), "b": reply(answer | {"usage": usage})}
    proxy = await serve("", BEDROCK_API_BASE=provider.root, BEDROCK_API_KEYS="a,b")
    assert (await proxy.chat("bedrock/amazon.nova-lite-v1:0")).json["choices"][0]["message"]["content"] == "Hi"
    assert provider.keys() == ["a", "b"] and provider.calls[1].path.endswith("/converse")


async def test_azure_gets_its_own_path_and_header(serve, provider):
    await (await serve(AZURE_OPENAI_ENDPOINT=provider.root, AZURE_OPENAI_API_KEY="z")).chat("azure/deployment")
    [call] = provider.calls
    assert (call.path, call.headers["api-key"]) == ("/openai/v1/chat/completions", "z")
