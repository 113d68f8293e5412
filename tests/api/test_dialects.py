"""Anthropic's and the Responses dialect through the official SDKs: passed through, and translated."""

import json

import anthropic
import openai
import pytest

from tests.harness import HI, TEXT, events_of
from tests.provider import (
    DONE,
    OPENING,
    REVOKED,
    anthropic_events,
    chunk,
    completion,
    error,
    limited,
    reply,
    response_events,
    stream,
)

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
IMAGE = "data:image/png;base64,iVBORw0KGgo="


def calling(index, **function):
    head = {"id": f"call_{index}", "type": "function"} if "name" in function else {}
    return chunk({"tool_calls": [{"index": index, **head, "function": function}]})


TWO_CALLS = stream(
    *(OPENING, chunk("Looking.")),
    *(calling(0, name="weather", arguments=""), calling(0, arguments='{"city":'), calling(0, arguments='"Oslo"}')),
    *(calling(1, name="weather", arguments='{"city":"Rome"}'), chunk(finish="tool_calls"), DONE),
)


@pytest.fixture
async def proxy(serve, provider):
    """`anthropic` and `openai` speak their own dialects, and `mock` only chat. Each has the keys a and b."""
    bases = {"ANTHROPIC_API_BASE": provider.root, "OPENAI_API_BASE": provider.url}
    return await serve(**bases, ANTHROPIC_API_KEYS="a,b", OPENAI_API_KEYS="a,b", PROXY_API_KEY="ours")


@pytest.mark.parametrize(("name", "path"), [("anthropic", "/v1/messages"), ("mock", "/v1/chat/completions")])
async def test_messages_rotate(proxy, provider, name, path):
    provider.script, request = {"a": REVOKED}, {"model": f"{name}/m", "messages": HI, "max_tokens": 9}
    async with proxy.anthropic.messages.stream(**request) as streaming:
        streamed = await streaming.get_final_message()
    for message in (streamed, await proxy.anthropic.messages.create(**request)):
        assert (message.content[0].text, message.stop_reason) == (TEXT, "end_turn")
        assert (message.usage.input_tokens, message.usage.output_tokens) == (7, 3)
    assert (provider.keys(), {call.path for call in provider.calls}) == (["a", "b", "b"], {path})


@pytest.mark.parametrize(
    ("name", "path"), [("openai", "/v1/responses"), ("mock", "/v1/chat/completions"), ("anthropic", "/v1/messages")]
)
async def test_responses_rotate(proxy, provider, name, path):
    provider.script, request = {"a": limited(60)}, {"model": f"{name}/m", "input": "hi"}
    async with proxy.openai.responses.stream(**request) as streaming:
        streamed = await streaming.get_final_response()
    for response in (streamed, await proxy.openai.responses.create(**request)):
        assert (response.output_text, response.status, response.usage.total_tokens) == (TEXT, "completed", 10)
    assert (provider.keys(), {call.path for call in provider.calls}) == (["a", "b", "b"], {path})


async def test_a_spoken_dialect_passes_through_with_unknown_fields_and_beta_headers(proxy, provider):
    body = {"model": "anthropic/m", "messages": HI, "novel": 1, "stream": True}
    answer = await proxy.post("/v1/messages?beta=true", body, headers={"anthropic-beta": "x-1", "cookie": "c"})
    assert events_of(answer.text) == anthropic_events() and "DONE" not in answer.text
    [call] = provider.calls
    assert (call.body["novel"], call.headers["anthropic-beta"], "cookie" in call.headers) == (1, "x-1", False)


async def test_text_then_two_tool_calls_as_messages(proxy, provider):
    provider.script, tools = {"*": TWO_CALLS}, [{"name": "weather", "input_schema": SCHEMA}]
    async with proxy.anthropic.messages.stream(model="mock/m", messages=HI, max_tokens=9, tools=tools) as streaming:
        steps = [(event.index, event.type[14:]) async for event in streaming if event.type.startswith("content_block")]
        message = await streaming.get_final_message()
    assert list(dict.fromkeys(steps)) == [(index, step) for index in range(3) for step in ("start", "delta", "stop")]
    assert [block.input for block in message.content[1:]] == [{"city": "Oslo"}, {"city": "Rome"}]
    assert (message.content[0].text, message.stop_reason) == ("Looking.", "tool_use")
    assert provider.calls[0].body["tools"][0]["function"]["parameters"] == SCHEMA


async def test_text_then_two_tool_calls_as_responses(proxy, provider):
    provider.script, tools = {"a": TWO_CALLS}, [{"type": "function", "name": "weather", "parameters": SCHEMA}]
    async with proxy.openai.responses.stream(model="mock/m", input="hi", tools=tools) as streaming:
        response = await streaming.get_final_response()
    calls = [item for item in response.output if item.type == "function_call"]
    assert [json.loads(call.arguments)["city"] for call in calls] == ["Oslo", "Rome"]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "mild"} for call in calls]
    await proxy.openai.responses.create(model="mock/m", input=[*HI, *calls, *results], tools=tools)
    assert [turn.get("tool_call_id") for turn in provider.calls[1].body["messages"][-2:]] == ["call_0", "call_1"]


async def test_a_coding_agents_request_becomes_a_plain_chat_call(proxy, provider):
    rules = {"role": "developer", "content": [{"type": "input_text", "text": "Two."}]}
    call = {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"}
    turns = [rules, *HI, call, {"type": "function_call_output", "call_id": "c", "output": "mild"}]
    await proxy.openai.responses.create(
        model="mock/m", instructions="One.", input=turns, tools=[{"type": "web_search"}]
    )
    body = provider.calls[0].body
    assert body["messages"][:2] == [{"role": "system", "content": "One.\n\nTwo."}, *HI]
    assert set(body["messages"][2]["tool_calls"][0]) == {"id", "type", "function"} and "web_search" not in str(body)


async def test_images_and_reasoning_are_translated(proxy, provider):
    provider.script = {"*": reply(completion({"content": "A dot.", "reasoning_content": "Hmm."}))}
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": IMAGE[22:]}}
    message = await proxy.anthropic.messages.create(
        model="mock/m",
        messages=[{"role": "user", "content": [picture]}],
        max_tokens=9000,
        thinking={"type": "enabled", "budget_tokens": 5000},
    )
    response = await proxy.openai.responses.create(
        model="mock/m",
        input=[{"role": "user", "content": [{"type": "input_image", "image_url": IMAGE}]}],
        reasoning={"effort": "high"},
    )
    assert (message.content[0].thinking, message.content[1].text) == ("Hmm.", "A dot.")
    assert response.output[0].type == "reasoning" and "Hmm." in response.output[0].model_dump_json()
    assert [call.body["messages"][0]["content"][0]["image_url"]["url"] for call in provider.calls] == [IMAGE] * 2
    assert [call.body.get("reasoning_effort") for call in provider.calls] == ["high", "high"]


async def test_a_model_that_cannot_reason_is_asked_to_only_once(proxy, provider):
    async def plain(call):
        return await error(400, '"m" does not support thinking')(call) if "reasoning_effort" in call.body else None

    provider.script = {"*": plain}
    for _ in range(2):
        response = await proxy.openai.responses.create(model="mock/m", input="hi", reasoning={"effort": "low"})
        assert response.output_text == TEXT
    assert len(provider.calls) == 3


async def test_count_tokens_is_asked_where_it_can_be_and_estimated_elsewhere(proxy, provider):
    asked = await proxy.anthropic.beta.messages.count_tokens(model="anthropic/m", messages=HI)
    long = [{"role": "user", "content": "word " * 800}]
    estimated = await proxy.anthropic.messages.count_tokens(model="mock/m", messages=long)
    assert (asked.input_tokens, len(provider.calls)) == (4242, 1) and 800 <= estimated.input_tokens < 1100


@pytest.mark.parametrize("name", ["anthropic", "mock"])
async def test_errors_come_in_anthropics_dialect(proxy, provider, name):
    request = {"model": f"{name}/m", "messages": HI, "max_tokens": 9}
    provider.script = {"*": stream(*(anthropic_events()[:3] if name == "anthropic" else [OPENING, chunk("x")]))}
    with pytest.raises(anthropic.APIStatusError, match="broke off"):
        async with proxy.anthropic.messages.stream(**request) as streaming:
            await streaming.until_done()
    provider.script = {"*": limited(600)}
    with pytest.raises(anthropic.RateLimitError) as raised:
        await proxy.anthropic.messages.create(**request)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "rate_limit_error")
    assert (await proxy.post("/v1/messages", request, key="wrong")).json["error"]["type"] == "authentication_error"


@pytest.mark.parametrize("name", ["openai", "mock"])
async def test_a_response_that_dies_ends_with_response_failed(proxy, provider, name):
    async def dying(call):
        return await stream(*(response_events(call)[:5] if name == "openai" else [OPENING, chunk("x")]), cut=True)(call)

    provider.script = {"*": dying}
    events = [event async for event in await proxy.openai.responses.create(model=f"{name}/m", input="x", stream=True)]
    assert (events[-1].type, events[-1].response.error.code) == ("response.failed", "server_error")
    assert events[-1].response.id == events[0].response.id
    assert "response.completed" not in [event.type for event in events]


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_follow_up_goes_to_the_issuing_key_from_any_replica(serve, provider, redis, streamed):
    one, two = [await serve("a b c", MOCK_DIALECTS="responses", REDIS_URL=redis.url) for _ in range(2)]
    await one.chat()
    answer = await one.post("/v1/responses", {"model": "m", "input": "hi", "stream": streamed})
    first = events_of(answer.text)[-1]["response"] if streamed else answer.json
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": first["output"][0]["encrypted_content"]}
    for replica in (two, one):
        await replica.openai.responses.create(model="m", input=[sealed, *HI])
        await replica.openai.responses.create(model="m", input="more", previous_response_id=first["id"])
    assert provider.keys()[1:] == ["b"] * 5
    provider.script = {"b": limited(600)}
    with pytest.raises(openai.RateLimitError):
        await two.openai.responses.create(model="m", input="more", previous_response_id=first["id"])


async def test_a_follow_up_of_unknown_issuer_asks_each_key_and_one_that_cannot_work_says_so(proxy, provider):
    provider.script = {"a": error(400, "Not found", code="previous_response_not_found")}
    follow_up = {"input": "more", "previous_response_id": "resp_old"}
    assert (await proxy.openai.responses.create(model="openai/m", **follow_up)).output_text == TEXT
    with pytest.raises(openai.BadRequestError, match="Send the whole history"):
        await proxy.openai.responses.create(model="mock/m", **follow_up)
    assert provider.keys() == ["a", "b"]
