"""Cached and reasoning tokens reach each client from each wire, in that client's own terms."""

import pytest

from tests.api.agents import ASKED, WIRES
from tests.harness import events_of
from tests.provider import DONE, anthropic_events, chunk, gemini, stream

# 100 tokens of input, 60 of them cached, and 30 of output, 10 of them reasoning.
USAGES = {
    "chat": {
        "prompt_tokens": 100,
        "completion_tokens": 30,
        "prompt_tokens_details": {"cached_tokens": 60},
        "completion_tokens_details": {"reasoning_tokens": 10},
    },
    "responses": {
        "input_tokens": 100,
        "output_tokens": 30,
        "input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 10},
    },
    "messages": {
        "input_tokens": 40,
        "output_tokens": 30,
        "cache_read_input_tokens": 60,
        "output_tokens_details": {"thinking_tokens": 10},
    },
    "gemini": {
        "promptTokenCount": 100,
        "candidatesTokenCount": 20,
        "cachedContentTokenCount": 60,
        "thoughtsTokenCount": 10,
    },
}
STREAMS = {
    "chat": [chunk("x"), chunk(finish="stop"), 0.01, chunk(choices=[], usage=USAGES["chat"]), DONE],
    "responses": [
        {"type": "response.output_text.delta", "delta": "x"},
        {"type": "response.completed", "response": {"status": "completed", "usage": USAGES["responses"]}},
    ],
    "messages": anthropic_events(usage=USAGES["messages"]),
    "gemini": [gemini({"text": "x"}), gemini(finishReason="STOP") | {"usageMetadata": USAGES["gemini"]}],
}


@pytest.mark.parametrize("wire", WIRES)
async def test_a_streams_usage_is_translated_and_counted(serve, provider, wire):
    proxy, provider.script = await serve(MOCK_WIRE=WIRES[wire]), {"*": stream(*STREAMS[wire])}
    for client in WIRES.keys() - {wire}:
        path, body = ASKED[client]
        events = events_of((await proxy.post(path, body | {"stream_options": {"include_usage": True}})).text)
        holders = [event.get("response") or event for event in events]
        *_, usage = filter(None, (holder.get("usage") or holder.get("usageMetadata") for holder in holders))
        assert {name: usage[name] for name in USAGES[client]} == USAGES[client]
    [row] = (await proxy.get("/admin/usage")).json["usage"]
    assert (row["input_tokens"], row["output_tokens"]) == (300, 90)
