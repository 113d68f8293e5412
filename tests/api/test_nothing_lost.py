"""Only tuning is dropped from a request, and only a finished answer is given as one."""

import json

import pytest

from tests.harness import HI, events_of
from tests.provider import DONE, anthropic_events, chunk, completion, error, gemini, reply, stream

DENY = {"data_collection": "deny"}
CALL = {"index": 0, "id": "c1", "type": "function", "function": {"name": "delete_all", "arguments": "{}"}}
USE = {"type": "tool_use", "id": "c1", "name": "delete_all", "input": {}}
ITEM = {"type": "function_call", "call_id": "c1", "name": "delete_all", "arguments": "{}"}
ASKS = {
    "chat": ("/v1/chat/completions", {"messages": HI}),
    "responses": ("/v1/responses", {"input": "hi"}),
    "messages": ("/v1/messages", {"messages": HI}),
    "gemini": ("/v1beta/models/{model}:{action}", {"contents": [{"parts": [{"text": "hi"}]}]}),
}
WIRES = {"chat": "openai", "responses": "responses", "messages": "anthropic", "gemini": "gemini"}


async def ask(proxy, dialect, model="mock/m", streamed=False, **fields):
    path, body = ASKS[dialect]
    path = path.format(model=model, action="streamGenerateContent?alt=sse" if streamed else "generateContent")
    return await proxy.post(path, body | fields | ({} if dialect == "gemini" else {"model": model, "stream": streamed}))


@pytest.fixture
def serve_as(serve, provider):
    return lambda name, **more: serve(**{f"{name}_API_BASE": provider.url, f"{name}_API_KEY": "k"}, **more)


@pytest.mark.parametrize(
    ("dialect", "name", "value"),
    [
        ("chat", "provider", DENY),
        ("chat", "zdr", True),
        ("chat", "safe_prompt", True),
        ("chat", "prompt_cache_retention", "in_memory"),
        ("responses", "store", False),
        ("messages", "inference_geo", "us"),
        ("gemini", "safetySettings", [{"category": "HARM_CATEGORY_HARASSMENT", "threshold": "BLOCK_LOW_AND_ABOVE"}]),
    ],
)
async def test_a_refusal_never_gets_a_routing_privacy_or_safety_field_dropped(serve, provider, dialect, name, value):
    proxy = await serve(MOCK_WIRE=WIRES[dialect])
    provider.script = {"*": [error(400, f"Unrecognized key in parameter '{name}'", param=name)]}
    assert [(await ask(proxy, dialect, **{name: value})).status for _ in range(2)] == [400, 200]
    assert [call.body[name] for call in provider.calls] == [value, value]


async def test_what_was_learned_for_a_harmless_value_does_not_drop_another(serve, provider):
    proxy, provider.script = await serve(MOCK_WIRE="responses"), {"*": [error(400, "Unknown parameter: 'store'.")]}
    for store in (True, False):
        await ask(proxy, "responses", store=store)
    assert [call.body.get("store") for call in provider.calls] == [True, None, False]


@pytest.mark.parametrize(
    ("dialect", "fields", "named"),
    [
        ("chat", {"provider": DENY}, "provider"),
        ("chat", {"moderation": {"model": "m"}}, "moderation"),
        ("responses", {"novel": 1}, "novel"),
        ("responses", {"input": [{"id": "msg_1"}]}, "item_reference"),
        ("messages", {"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
        ("messages", {"resumption": {"type": "enabled", "token": "t"}}, "resumption"),
        ("messages", {"inference_geo": "us"}, "inference_geo"),
        ("gemini", {"continuationToken": "t"}, "continuationToken"),
        ("gemini", {"safetySettings": [{"threshold": "BLOCK_LOW_AND_ABOVE"}]}, "safetySettings"),
        ("gemini", {"contents": [{"parts": [{"text": "hi", "hologram": {"x": 1}}]}]}, "hologram"),
    ],
)
async def test_a_field_that_cannot_be_translated_is_refused_by_name(serve, provider, dialect, fields, named):
    answer = await ask(await serve(MOCK_WIRE="anthropic" if dialect == "chat" else ""), dialect, **fields)
    assert (answer.status, provider.calls) == (400, []) and named in answer.text


async def test_stored_state_is_not_relayed_to_a_provider_that_only_imitates_the_api(serve_as, provider):
    proxy = await serve_as("DEEPSEEK")
    thread = await ask(proxy, "messages", "deepseek/m", thread={"type": "continue", "previous_message_id": "msg_1"})
    item = await ask(proxy, "responses", "deepseek/m", input=[{"type": "item_reference", "id": "msg_1"}])
    assert (thread.status, item.status, provider.calls) == (400, 400, [])


async def test_a_providers_own_field_arrives_from_another_dialect(serve_as, provider):
    await ask(await serve_as("OPENROUTER"), "messages", "openrouter/m", provider=DENY)
    assert provider.calls[0].body["provider"] == DENY


async def test_a_field_that_only_permits_or_that_the_user_gave_up_is_dropped(serve):
    proxy = await serve(MOCK_DROP_FIELDS="novel")
    answer = await ask(proxy, "gemini", safetySettings=[{"threshold": "OFF"}], novel=1)
    assert (answer.status, answer.headers["x-rotator-dropped"]) == (200, "safetySettings, novel")


async def test_a_tool_that_is_defined_in_mid_conversation_is_offered(serve, provider):
    tool = {"type": "tool_definition", "definition": {"name": "weather", "input_schema": {"type": "object"}}}
    added = {"role": "system", "content": [{"type": "tool_addition", "tool": tool}]}
    await ask(await serve(), "messages", messages=[*HI, added])
    assert provider.calls[0].body["tools"][0]["function"]["name"] == "weather"


@pytest.mark.parametrize("fields", [{"provider": DENY}, {"n": 2}])
async def test_litellm_is_not_left_to_drop_what_shapes_an_answer(serve_as, provider, fields):
    answer = await (await serve_as("BEDROCK")).chat("bedrock/amazon.nova-lite-v1:0", **fields)
    assert (answer.status, provider.calls) == (400, []) and f"'{next(iter(fields))}'" in answer.text


def ending(wire, reason, streamed):
    """Text and a tool call, and then the stop reason."""
    if wire == "chat":
        whole = completion({"content": "Well", "tool_calls": [CALL]}, reason)
        events = [chunk("Well"), chunk({"tool_calls": [CALL]}), chunk(finish=reason), DONE]
    elif wire == "gemini":
        parts = {"text": "Well"}, {"functionCall": {"name": "delete_all", "args": {}}}
        whole, events = gemini(*parts, finishReason=reason), [*map(gemini, parts), gemini(finishReason=reason)]
    elif wire == "messages":
        *events, stopped, last = anthropic_events(["Well"])
        whole = events[0]["message"] | {"content": [{"type": "text", "text": "Well"}, USE], "stop_reason": reason}
        events += [{"type": "content_block_start", "index": 1, "content_block": USE}]
        events += [{"type": "content_block_stop", "index": 1}, stopped | {"delta": {"stop_reason": reason}}, last]
    else:
        whole = {"status": "incomplete", "incomplete_details": {"reason": reason}, "output": [ITEM]}
        events = [
            {"type": "response.output_item.done", "item": ITEM},
            {"type": "response.incomplete", "response": whole},
        ]
    return stream(*events) if streamed else reply(whole)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("wire", "failures", "others"),
    [
        ("chat", ["insufficient_system_resource", "novel"], ["length", "content_filter: OTHER"]),
        ("messages", ["schema_enforcement_failed", "novel"], ["server_timeout", "refusal"]),
        ("gemini", ["OTHER", "MALFORMED_FUNCTION_CALL"], ["CONTINUATION", "SAFETY"]),
        ("responses", ["novel"], ["max_output_tokens", "content_filter"]),
    ],
)
async def test_an_unclean_stop_is_never_clean_and_offers_no_call(serve, provider, wire, failures, others, streamed):
    proxy = await serve("a", MOCK_WIRE=WIRES[wire], ROTATOR_MAX_WAIT=0)
    for dialect in ASKS.keys() - {wire}:
        for reason in failures + others:
            provider.script = {"*": ending(wire, reason, streamed)}
            answer = await ask(proxy, dialect, f"mock/{dialect}{len(reason)}", streamed)
            assert answer.status == (502 if reason in failures and not streamed else 200)
            assert ("is unfinished" in answer.text) == (reason in failures) and "delete_all" not in answer.text
            clean = ('"stop"', '"end_turn"', '"STOP"', '"tool_calls"', '"tool_use"', "response.completed")
            assert not any(word in answer.text for word in clean)


async def test_a_whole_reply_that_failed_is_asked_for_again(serve, provider):
    proxy, provider.script = await serve(), {"*": [ending("chat", "insufficient_system_resource", False)]}
    assert (await ask(proxy, "messages")).json["content"][0]["text"] == "Hello from upstream"


@pytest.mark.parametrize("streamed", [False, True])
async def test_litellm_does_not_make_a_clean_stop_of_an_unknown_one(serve_as, provider, streamed):
    proxy = await serve_as("ANTHROPIC", ANTHROPIC_WIRE="litellm", ROTATOR_MAX_WAIT=0)
    provider.script = {"*": ending("messages", "schema_enforcement_failed", streamed)}
    assert "is unfinished" in (await proxy.chat("anthropic/claude-sonnet-4-5", stream=streamed)).text


@pytest.mark.parametrize(
    ("wire", "answer"),
    [
        ("chat", completion({"content": [{"type": "hologram"}]})),
        ("messages", {"content": [{"type": "hologram"}], "stop_reason": "end_turn"}),
        ("responses", {"output": [{"type": "hologram"}], "status": "completed"}),
        ("gemini", gemini({"hologram": {"x": 1}}, finishReason="STOP")),
    ],
)
async def test_an_unknown_block_in_a_reply_is_refused_by_name_after_one_call(serve, provider, wire, answer):
    proxy, provider.script = await serve(MOCK_WIRE=WIRES[wire]), {"*": reply(answer)}
    refused = await ask(proxy, "messages" if wire == "chat" else "chat")
    assert (refused.status, len(provider.calls)) == (400, 1) and "hologram" in refused.text


async def test_the_caller_is_kept_alive_while_a_call_is_held(serve, provider):
    pieces = [chunk({"tool_calls": [{"index": 0, "function": {"arguments": piece}}]}) for piece in ("{", "}")]
    opening = chunk({"tool_calls": [CALL | {"function": {"name": "weather"}}]})
    provider.script = {"*": stream(opening, 0.05, pieces[0], 0.05, pieces[1], 0.05, chunk(finish="stop"), DONE)}
    text = (await ask(await serve(ROTATOR_KEEPALIVE=0.02), "messages", streamed=True)).text
    assert ": keep-alive" in text.partition("message_start")[2] and "weather" in json.dumps(events_of(text))
