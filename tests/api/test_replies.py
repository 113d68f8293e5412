"""Replies that look like answers and are not, and the other way round."""

import json

import pytest

from tests.harness import HI, TEXT, events_of
from tests.provider import DONE, OPENING, anthropic_events, chunk, completion, reply, stream


@pytest.mark.parametrize(
    ("text", "logprob", "read"),
    [("cut \ud83d", -1.0, ("cut \ufffd", -1.0)), ("sure", float("-inf"), ("sure", -9999.0))],
)
async def test_an_answer_in_json_that_is_not_quite_valid_is_paid_for_once(serve, provider, text, logprob, read):
    answer = completion({"content": text})
    answer["choices"][0]["logprobs"] = {"content": [{"token": "x", "logprob": logprob}]}
    provider.script, proxy = {"*": reply(answer)}, await serve()
    for got in ((await proxy.chat()).json, await proxy.client.acompletion(model="mock/m", messages=HI)):
        [choice] = got["choices"]
        assert (choice["message"]["content"], choice["logprobs"]["content"][0]["logprob"]) == read
    provider.script = {"*": stream(chunk(text, "stop", logprobs=logprob))}
    assert (await proxy.chat(stream=True)).text.endswith(DONE) and len(provider.calls) == 3


async def test_a_byte_order_mark_before_a_stream_is_passed_over(serve, provider):
    provider.script = {"*": stream(f"\ufeffdata: {json.dumps(chunk('x', 'stop'))}\n\n")}
    answer = await (await serve()).chat(stream=True)
    assert (events_of(answer.text), len(provider.calls)) == ([chunk("x", "stop")], 1)


def empty(route, reason, streamed):
    """A reply that ends for some reason, having said nothing."""
    if route == "chat/completions":
        return stream(OPENING, chunk(finish=reason), DONE) if streamed else reply(completion({"content": ""}, reason))
    if route == "messages":
        start, *_, ending, stop = anthropic_events()
        events = start, ending | {"delta": {"stop_reason": reason}}, stop
        return stream(*events) if streamed else reply(start["message"] | {"stop_reason": reason})
    response = {"id": "resp_1", "status": "incomplete", "incomplete_details": {"reason": reason}, "output": []}
    return stream({"type": "response.incomplete", "response": response}) if streamed else reply(response)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("route", "failed", "explained"),
    [
        ("chat/completions", "function_call_filter: MALFORMED_FUNCTION_CALL", "content_filter: OTHER"),
        ("chat/completions", "tool_calls", "length"),
        ("chat/completions", "insufficient_system_resource", "stop"),
        ("messages", "tool_use", "refusal"),
        ("responses", "server_fault", "max_output_tokens"),
    ],
)
async def test_only_a_finish_reason_that_explains_an_empty_answer_makes_it_one(
    serve, provider, route, failed, explained, streamed
):
    proxy, body = await serve(MOCK_DIALECTS="messages,responses"), {"model": "m", "messages": HI, "stream": streamed}
    provider.script = {"*": [empty(route, failed, streamed), None, *[empty(route, explained, streamed)] * 2]}
    assert "upstream" in (await proxy.post(f"/v1/{route}", body)).text and len(provider.calls) == 2
    assert explained in (await proxy.post(f"/v1/{route}", body)).text
    assert len(provider.calls) == 3 + (streamed and explained == "stop")  # that stream reports no output tokens
    provider.script = {"*": empty(route, failed, streamed)}
    answer = await proxy.post(f"/v1/{route}", body)
    assert answer.status == 502 and failed in answer.json["error"]["message"]


async def test_thoughts_alone_are_no_answer(serve, provider):
    thoughts, failed = {"reasoning_content": "Hmm."}, "MALFORMED_FUNCTION_CALL"
    provider.script = {"*": [reply(completion(thoughts, failed)), None, stream(chunk(thoughts), chunk(finish=failed))]}
    proxy = await serve(ROTATOR_CONTINUE="false")
    assert (await proxy.chat()).json["choices"][0]["message"]["content"] == TEXT
    first, last = events_of((await proxy.chat(stream=True)).text)
    assert first == chunk(thoughts) and failed in last["error"]["message"]


async def test_a_stream_of_several_choices_is_whole_only_when_each_has_finished(serve, provider):
    def of(index, *said):
        return chunk(choices=[chunk(*said)["choices"][0] | {"index": index}])

    cut = [of(0, "a"), of(1, "b"), of(0, None, "stop")]
    provider.script, proxy = {"*": [stream(*cut), stream(*cut, *[of(1, "b")] * 9, of(1, None, "stop"))]}, await serve()
    broken, whole = [(await proxy.chat(stream=True, n=2)).text for _ in range(2)]
    assert "broke off" in events_of(broken)[-1]["error"]["message"] and DONE not in broken
    assert whole.endswith(DONE) and "error" not in whole
