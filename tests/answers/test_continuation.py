"""A cut or silent stream goes on, on another key, and only where its seam is proved."""

import asyncio
import json

import openai
import pytest

from rotator import RotatingClient
from rotator.pipeline import answer_stream
from tests.answers import callers
from tests.answers.scripted import Model, Said, events_on, obeys, turns_of
from tests.harness import HI, events_of, until
from tests.provider import DONE, OPENING, chunk, error, stream

TEXT = "The lighthouse keeper climbed the stairs every evening, lit the lamp and watched the ships go by until dawn."
SAID, HALF = Said(text=TEXT), TEXT[:66]


def saying(text):
    return stream(*events_on("chat", Said(text=text)))


async def last_request(proxy):
    return (await proxy.get("/admin/requests")).json["requests"][0]


async def test_the_history_and_metrics_tell_of_it_and_usage_is_summed(serve, provider):
    proxy, provider.script = await serve(), {"*": Model("chat", SAID)}
    heard, request = await callers.chat(proxy, "mock/cut-7"), await last_request(proxy)
    attempts = [(one["key"], one["outcome"], one["purpose"]) for one in request["attempts"]]
    assert attempts == [("mock-a", "provider_down", None), ("mock-b", "ok", "continuation")]
    assert (heard.said, request["error"]) == (SAID, None) and heard.input_tokens == request["input_tokens"] > 100
    assert 'rotator_extra_calls_total{outcome="ok",purpose="continuation"} 1' in (await proxy.get("/metrics")).text


async def test_with_no_other_key_it_goes_on_at_the_next_target_in_that_ones_dialect(serve, provider, new_provider):
    other = await new_provider()
    provider.script, other.script = {"*": Model("chat", SAID)}, {"*": stream(*events_on("messages", SAID))}
    variables = {"OTHER_API_BASE": other.url, "OTHER_API_KEY": "o", "OTHER_WIRE": "anthropic"}
    proxy = await serve("a", ROTATOR_ALIASES=json.dumps({"both": ["mock/cut-7", "other/m"]}), **variables)
    assert (await callers.chat(proxy, "both")).said == SAID
    assert len(provider.calls) == 1 and turns_of(other.calls[0])[:2] == ["hi", HALF]


async def test_an_answer_may_be_cut_again_and_again_up_to_a_limit(serve, provider):
    async def three_words(call):
        turns = turns_of(call)
        rest = obeys(Said(text=text), turns).text
        known = len(rest) - len(text) + len(turns[1]) if turns[1:] else 0
        return await (stream(OPENING, chunk(rest[: known + 20])) if len(rest) > known + 20 else saying(rest))(call)

    proxy, provider.script, text = await serve(), {"*": three_words}, TEXT
    assert (await callers.chat(proxy, "mock/m")).said == SAID and len(provider.calls) == 6
    text = " ".join(map(str, range(1000, 1100)))
    with pytest.raises(openai.APIError, match="broke off"):
        await callers.chat(proxy, "mock/long")
    assert len(provider.calls) == 6 + 1 + answer_stream.MAX_FURTHER_CALLS


@pytest.mark.parametrize(
    "reply",
    [
        pytest.param(lambda quote: TEXT[66:], id="no repeat"),
        pytest.param(lambda quote: TEXT[60:], id="too short a repeat"),
        pytest.param(lambda quote: f"Sure: {quote}{TEXT[66:]}", id="a comment first"),
        pytest.param(lambda quote: quote, id="only the repeat"),
        pytest.param(lambda quote: f"{quote} {TEXT}", id="the repeat and then a new start"),
    ],
)
async def test_nothing_of_an_unproved_sequel_is_sent(serve, provider, reply):
    async def sequel(call):
        turns = turns_of(call)
        return await saying(reply(turns[2].rpartition("\n\n")[2]) if len(turns) == 3 else "Hello!")(call)

    proxy, provider.script = await serve(), {"*": [stream(chunk(HALF)), sequel, sequel]}
    *chunks, last = events_of((await proxy.chat(stream=True)).text)
    assert chunks == [chunk(HALF)] and last["error"]["code"] == "stream_interrupted"
    assert [one["outcome"] for one in (await last_request(proxy))["attempts"][1:]] == ["bad_reply"] * 2
    assert set((await proxy.states()).values()) == {"ready"}


async def test_a_model_that_will_not_repeat_is_given_a_prefill_and_one_that_refuses_that_a_restart(serve, provider):
    async def model(call):
        turns = turns_of(call)
        if len(turns) == 2 and not takes_prefill:
            return await error(400, "The conversation must end with a user message.")(call)
        return await saying("What?" if len(turns) == 3 else obeys(SAID, turns).text)(call)

    proxy = await serve()
    for takes_prefill in (True, False):
        provider.calls, provider.script = [], {"*": [stream(OPENING, chunk(HALF)), *[model] * 4]}
        assert (await callers.chat(proxy, f"mock/{takes_prefill}")).said == SAID
        turns = [len(turns_of(call)) for call in provider.calls]
        assert turns[:3] == [1, 3, 2] and turns[-1] == (2 if takes_prefill else 1)


async def test_structured_output_keeps_its_format_and_must_come_out_as_json(serve, provider):
    whole, wanted = json.dumps({"story": TEXT, "words": 19}), {"response_format": {"type": "json_object"}}
    proxy, provider.script = await serve(), {"*": [stream(OPENING, chunk(whole[:70])), saying(whole)]}
    assert (await callers.chat(proxy, "mock/m", **wanted)).said.text == whole
    assert provider.calls[1].body["response_format"] == wanted["response_format"]
    provider.script = {"*": [stream(OPENING, chunk(whole[:70])), *[saying(whole[:-1])] * 3]}
    with pytest.raises(openai.APIError, match="broke off"):
        await callers.chat(proxy, "mock/other", **wanted)


async def test_the_sequel_has_what_is_left_of_the_cap(serve, provider):
    proxy, provider.script = await serve(), {"*": Model("chat", SAID)}
    await callers.chat(proxy, "mock/cut-9", max_tokens=100)
    assert 85 < provider.calls[1].body["max_tokens"] < 100


async def test_reasoning_that_comes_out_differently_is_left_out_and_the_answer_follows(serve_wire, provider):
    model = Model("messages", Said("Let me see what I know.", TEXT), lambda said, turns: said._replace(thoughts="Hmm."))
    proxy, provider.script = await serve_wire("messages"), {"*": model}
    assert (await callers.messages(proxy, "mock/cut-3")).said == Said("Let me see ", TEXT)


@pytest.mark.parametrize(
    ("variables", "fields"),
    [
        ({"ROTATOR_CONTINUE": "false"}, {}),
        ({}, {"n": 2}),
        ({}, {"logprobs": True}),
        ({}, {"web_search_options": {}}),
        ({}, {"modalities": ["text", "audio"]}),
    ],
)
async def test_what_may_not_be_continued_gets_the_error(serve, provider, variables, fields):
    proxy, provider.script = await serve(**variables), {"*": Model("chat", SAID)}
    assert "broke off" in (await proxy.chat("mock/cut-7", stream=True, **fields)).text and len(provider.calls) == 1


async def test_a_refusal_in_mid_stream_is_not_sent_to_another_key(serve, provider):
    provider.script = {"*": stream(chunk(HALF), 0.02, {"error": {"message": "No.", "code": "content_filter"}})}
    assert "content_filter" in (await (await serve()).chat(stream=True)).text and len(provider.calls) == 1


async def test_a_continued_response_cannot_be_referred_to_since_no_provider_has_all_of_it(serve_wire, provider):
    proxy, provider.script = await serve_wire("responses"), {"*": Model("responses", SAID)}
    (continued,) = (await callers.responses(proxy, "mock/cut-7")).ids
    answer = await proxy.post("/v1/responses", {"model": "mock/m", "input": "And?", "previous_response_id": continued})
    assert answer.json["error"]["code"] == "previous_response_not_found" and len(provider.calls) == 2


async def test_a_long_stream_is_continued_from_its_compressed_transcript(serve, provider):
    said = Said(text=" ".join(map(str, range(3000))))
    proxy, provider.script = await serve(), {"*": Model("chat", said)}
    chunks = events_of((await proxy.chat("mock/cut-1100", stream=True)).text)
    assert "".join(one["choices"][0]["delta"].get("content", "") for one in chunks) == said.text


async def test_a_stream_that_is_silent_until_the_idle_timeout_goes_on_with_keep_alives_meanwhile(serve, provider):
    proxy = await serve("a", ROTATOR_IDLE_TIMEOUT=0.3, ROTATOR_KEEPALIVE=0.1)
    provider.script = {"*": [stream(chunk(HALF), 9), saying(TEXT)]}
    answer = await proxy.chat(stream=True)
    assert ": keep-alive" in answer.text and "dawn" in answer.text and answer.text.endswith(DONE)


@pytest.mark.parametrize("winner", ["sequel", "first"])
async def test_a_silent_stream_is_raced_and_is_dropped_only_for_a_proved_sequel(serve, provider, monkeypatch, winner):
    monkeypatch.setattr(answer_stream, "STALL_SECONDS", 0.1)
    proxy, wakes = await serve(), asyncio.Event()
    first = stream(OPENING, chunk(HALF), wakes, chunk(TEXT[66:]), chunk(finish="stop"), DONE)
    provider.script = {"a": first, "b": saying(TEXT) if winner == "sequel" else stream(chunk(TEXT[:30]), 9)}
    asked = asyncio.create_task(callers.chat(proxy, "mock/m", tools=openai.omit))
    await until(lambda: len(provider.calls) == 2)
    if winner == "first":
        wakes.set()
    assert (await asked).said == SAID
    await until(lambda: [call.dropped for call in provider.calls] == [winner == "sequel", winner == "first"])
    assert not proxy.services.pool.state.in_flight


async def test_a_caller_who_leaves_while_the_sequel_is_awaited_frees_every_key(serve, provider):
    proxy, provider.script = await serve(), {"a": stream(chunk(HALF)), "b": stream(9)}
    asked = asyncio.create_task(proxy.chat(stream=True))
    await until(lambda: len(provider.calls) == 2)
    asked.cancel()
    await until(lambda: provider.calls[1].dropped and not proxy.services.pool.state.in_flight)


async def test_the_library_continues_too(provider):
    provider.script = {"*": Model("chat", SAID)}
    async with RotatingClient({"mock": ["a", "b"]}, api_bases={"mock": provider.url}) as client:
        chunks = await client.acompletion(model="mock/cut-7", messages=HI, stream=True)
        assert "".join([one["choices"][0]["delta"].get("content", "") async for one in chunks]) == TEXT
