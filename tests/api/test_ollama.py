"""Ollama is asked on its own routes, where it refuses a prompt that it would otherwise cut."""

import json

import pytest

from tests.harness import HI, events_of
from tests.provider import reply, stream

LONG = "word " * 3000
END = {"done": True, "done_reason": "stop", "prompt_eval_count": 7, "eval_count": 3}
CALL = {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}


@pytest.fixture
async def proxy(serve, provider):
    return await serve("", MOCK_API_BASE="", OLLAMA_API_BASE=provider.root)


async def short_context(call):
    """As Ollama 0.24 does: only its own routes read `truncate`."""
    if not call.path.startswith("/api/"):
        return None
    if call.body.get("truncate") is False and LONG in json.dumps(call.body):
        return await reply({"error": "the input length exceeds the context length"}, 400)(call)
    return await reply({"message": {"content": "Hi"}, "response": "Hi", **END})(call)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("route", ["chat/completions", "completions", "responses", "messages"])
async def test_a_prompt_that_does_not_fit_is_a_context_overflow(proxy, provider, route, streamed):
    async def ask(text):
        field = {"completions": "prompt", "responses": "input"}.get(route)
        asked = {field: text} if field else {"messages": [{"role": "user", "content": text}]}
        return await proxy.post(f"/v1/{route}", {"model": "ollama/m", "stream": streamed, **asked})

    provider.script = {"*": short_context}
    short, long = await ask("hi"), await ask(LONG)
    assert (short.status, long.status, len(provider.calls)) == (200, 400, 2) and '"Hi"' in short.text
    assert ("prompt is too long" if route == "messages" else "context_length_exceeded") in long.text


async def test_a_request_arrives_whole(proxy, provider):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    history = [
        {"role": "user", "content": [{"type": "text", "text": "Where?"}, image]},
        {"role": "assistant", "reasoning_content": "Hmm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "mild"},
    ]
    tools, schema = [{"type": "function", "function": {"name": "weather"}}], {"type": "object"}
    output = {"type": "json_schema", "json_schema": {"schema": schema}}
    provider.script = {"*": short_context}
    tuning = {"max_completion_tokens": 9, "temperature": 0, "stop": "END", "reasoning_effort": "none"}
    await proxy.chat("ollama/m", messages=history, tools=tools, response_format=output, **tuning)
    assert provider.calls[-1].body == {
        **{"model": "m", "stream": False, "truncate": False, "shift": False, "think": False},
        **{"tools": tools, "format": schema},
        "options": {"num_predict": 9, "temperature": 0, "top_p": 1, "stop": ["END"]},
        "messages": [
            {"role": "user", "content": "Where?", "images": ["AA=="]},
            {"role": "assistant", "content": "", "thinking": "Hmm.", "tool_calls": [{"id": "c1", **CALL}]},
            {"role": "tool", "content": "mild", "tool_call_id": "c1", "tool_name": "weather"},
        ],
    }


async def test_a_stream_gives_thoughts_text_calls_and_usage_however_it_is_split(proxy, provider):
    said = [{"thinking": "Hmm."}, {"content": "Well"}, {"tool_calls": [CALL]}, {"tool_calls": [CALL]}]
    text = "".join(json.dumps(line) + "\n" for line in [*({"message": message} for message in said), END])
    provider.script = {"*": stream(*(step for at in range(0, len(text), 37) for step in (text[at : at + 37], 0.001)))}
    asked = {"model": "ollama/m", "messages": HI, "stream_options": {"include_usage": True}}
    async with proxy.openai.chat.completions.stream(**asked) as streaming:
        final = await streaming.get_final_completion()
    [choice] = final.choices
    assert (choice.message.reasoning, choice.message.content, choice.finish_reason) == ("Hmm.", "Well", "tool_calls")
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [{"city": "Oslo"}] * 2
    assert final.usage.total_tokens == 10


@pytest.mark.parametrize("end", ['{"error": "The runner crashed."}\n', '{"message": {"cont'])
async def test_a_stream_that_breaks_ends_in_an_error(proxy, provider, end):
    provider.script = {"*": stream('{"message": {"content": "Well"}}\n', end)}
    assert "error" in events_of((await proxy.chat("ollama/m", stream=True)).text)[-1]


async def test_an_address_that_serves_only_v1_is_asked_there_but_not_for_a_missing_model(proxy, provider):
    assert (await proxy.chat("ollama/m")).status == 200
    provider.script = {"*": reply({"error": "model 'x' not found"}, 404)}
    assert (await proxy.chat("ollama/x")).status == 404
    assert [call.path for call in provider.calls] == ["/api/chat", "/v1/chat/completions", "/api/chat"]


@pytest.mark.parametrize(("capabilities", "status"), [(["completion"], 400), (["completion", "vision"], 200)])
async def test_an_image_goes_only_to_a_model_that_sees_it(proxy, provider, capabilities, status):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    provider.script = {"*": [reply({"capabilities": capabilities}), short_context]}
    answer = await proxy.chat("ollama/m", messages=[{"role": "user", "content": [image]}])
    assert answer.status == status and ("/api/chat" in [call.path for call in provider.calls]) == (status == 200)
