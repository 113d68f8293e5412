import asyncio

import openai
import pytest
from aiohttp import web

from rotator.dialects.bills import bill_in
from rotator.model.usage import Usage
from tests.harness import HI, TEXT, events_of, until
from tests.provider import DONE, OPENING, after, anthropic_events, chunk, completion, error, reply, stream

NEVER = 600


def text_in(answer):
    choices = [choice for event in events_of(answer.text) for choice in event.get("choices", [])]
    return "".join(choice["delta"].get("content") or "" for choice in choices)


@pytest.fixture
def serve_both(serve, provider):
    """The keys a and b behind `mock`, which is relayed, and behind `anthropic`, which is translated."""
    return lambda **variables: serve(ANTHROPIC_API_BASE=provider.root, ANTHROPIC_API_KEYS="a,b", **variables)


@pytest.mark.parametrize("cut", [False, True], ids=["closed", "reset"])
@pytest.mark.parametrize(
    ("model", "events"),
    [("mock/m", [OPENING, chunk("one "), chunk("two")]), ("anthropic/m", anthropic_events(["one ", "two"])[:4])],
)
async def test_a_stream_that_always_stops_short_ends_in_an_error(serve_both, provider, model, events, cut):
    provider.script, chunks = {"*": stream(*events, cut=cut)}, []
    proxy = await serve_both()
    with pytest.raises(openai.APIError, match="broke off"):
        async for piece in await proxy.openai.chat.completions.create(model=model, messages=HI, stream=True):
            chunks.append(piece.choices[0])
    assert "".join(choice.delta.content or "" for choice in chunks) == "one two"
    assert not any(choice.finish_reason for choice in chunks) and len(provider.calls) == 4


@pytest.mark.parametrize("ending", [[chunk(finish="stop")], [DONE], [chunk(finish="stop"), "data: [DONE]"]])
async def test_a_finish_reason_or_done_is_a_proper_end(serve, provider, ending):
    provider.script = {"*": stream(chunk("x"), *ending)}
    answer = await (await serve()).chat(stream=True)
    assert answer.text.endswith(DONE) and answer.text.count("[DONE]") == 1 and "error" not in answer.text


@pytest.mark.parametrize("model", ["mock/m", "anthropic/m"])
async def test_a_refused_stream_has_its_true_status(serve_both, provider, model):
    provider.script = {"*": error(400, "No such field")}
    answer = await (await serve_both()).chat(model, stream=True)
    assert (answer.status, answer.json["error"]["message"]) == (400, "No such field")


@pytest.mark.parametrize("model", ["mock/m", "anthropic/m"])
async def test_usage_reaches_the_caller_unchanged(serve_both, provider, model):
    usage = {"prompt_tokens": 2612, "completion_tokens": 8, "prompt_tokens_details": {"cached_tokens": 2560}}
    theirs = {"input_tokens": 52, "cache_read_input_tokens": 2560, "output_tokens": 8}
    events = [chunk("x"), chunk(finish="stop", usage=usage), DONE]
    provider.script = {"*": stream(*(events if model == "mock/m" else anthropic_events(usage=theirs)))}
    proxy = await serve_both()
    answer = await proxy.chat(model, stream=True, stream_options={"include_usage": True})
    got = events_of(answer.text)[-1]["usage"]
    assert (got["prompt_tokens"], got["completion_tokens"]) == (2612, 8)
    assert got["prompt_tokens_details"]["cached_tokens"] == 2560
    [row] = (await proxy.get("/admin/usage")).json["usage"]
    assert (row["input_tokens"], row["output_tokens"], row["cached_tokens"]) == (2612, 8, 2560)


@pytest.mark.parametrize("name", ["openai", "anthropic"])
async def test_usage_is_counted_but_not_shown_to_a_caller_who_did_not_ask(serve_both, provider, name):
    proxy = await serve_both(OPENAI_API_BASE=provider.url)
    events = events_of((await proxy.chat(f"{name}/m", stream=True)).text)
    assert all(event["choices"] and not event.get("usage") for event in events)
    [row] = (await proxy.get("/admin/usage")).json["usage"]
    assert (row["input_tokens"], row["output_tokens"]) == (7, 3)


@pytest.mark.parametrize(
    ("model", "events"),
    [
        ("mock/m", [OPENING, {"error": {"message": "No", "code": "insufficient_quota"}}]),
        ("mock/m", [": working\n\n", chunk(choices=[]), OPENING]),
        ("mock/m", [OPENING, chunk(finish="error", error={"code": 429, "message": "Limited"})]),
        ("mock/m", [OPENING, chunk(x_groq={"error": "over_capacity"})]),
        ("mock/m", [{"error": {"message": "Slow down"}, "status_code": 429}]),
        ("anthropic/m", [*anthropic_events()[:2], {"type": "error", "error": {"type": "overloaded_error"}}]),
    ],
)
async def test_failover_before_the_first_output_is_unseen(serve_both, provider, model, events):
    provider.script = {"a": stream(*events)}
    answer = await (await serve_both()).chat(model, stream=True)
    assert (text_in(answer), provider.keys()) == (TEXT, ["a", "b"])
    assert answer.text.count('"role"') == 1 and "error" not in answer.text


async def test_an_error_after_output_is_relayed_once_and_still_cools_the_key(serve, provider):
    provider.script = {"a": stream(chunk("x"), 0.05, {"error": {"message": "Broke", "code": "insufficient_quota"}})}
    proxy = await serve()
    events = events_of((await proxy.chat(stream=True)).text)
    assert len(events) == 2 and "Broke" in events[1]["error"]["message"]
    assert await proxy.states() == {"a": "set_aside", "b": "ready"}


@pytest.mark.parametrize("model", ["mock/m", "anthropic/m"])
@pytest.mark.parametrize("moment", ["whole", "before output", "in the middle"])
async def test_a_caller_who_leaves_closes_the_upstream_request_and_frees_the_key(serve_both, provider, model, moment):
    events = [OPENING, chunk("x")] if model == "mock/m" else anthropic_events()[1:3]
    opening = anthropic_events()[:1] * (model != "mock/m") + events[: 1 + (moment == "in the middle")]
    provider.script = {"*": after(NEVER) if moment == "whole" else stream(*opening, NEVER)}
    proxy = await serve_both()
    asking = asyncio.create_task(proxy.chat(model, stream=moment != "whole"))
    await until(lambda: provider.calls, 30)
    await asyncio.sleep(0.1)
    asking.cancel()
    await until(lambda: provider.calls[0].dropped and not proxy.client.operations.in_flight)
    assert len(provider.calls) == 1 and set((await proxy.states()).values()) == {"ready"}


async def test_a_caller_who_leaves_the_queue_costs_no_call(serve, provider):
    provider.script = {"a": [after(release := asyncio.Event())]}
    proxy = await serve("a", MOCK_CONCURRENCY=1)
    first = asyncio.create_task(proxy.chat())
    await until(lambda: provider.calls)
    second = asyncio.create_task(proxy.chat())
    await until(lambda: proxy.client.operations.waiting)
    second.cancel()
    await until(lambda: not proxy.client.operations.waiting)
    release.set()
    assert ((await first).status, (await proxy.chat()).status, len(provider.calls)) == (200, 200, 2)


async def test_a_silent_stream_times_out(serve, provider):
    provider.script = {"*": stream(chunk("x"), NEVER)}
    answer = await (await serve(ROTATOR_IDLE_TIMEOUT=0.2)).chat(stream=True)
    assert "ROTATOR_IDLE_TIMEOUT" in events_of(answer.text)[-1]["error"]["message"]


async def test_a_long_think_gets_keep_alives_and_can_still_fail_over(serve, provider):
    provider.script = {"a": after(0.3, error(500)), "b": [None, after(0.3, error(400, "Late", code="invalid_type"))]}
    proxy = await serve(ROTATOR_KEEPALIVE=0.05)
    answer = await proxy.chat(stream=True)
    assert answer.text.startswith(": keep-alive") and text_in(answer) == TEXT
    answer = await proxy.chat(stream=True)
    assert (answer.status, events_of(answer.text)[0]["error"]["message"]) == (200, "Late")


async def test_a_slow_reader_slows_the_provider_and_one_that_never_reads_is_dropped(serve, provider):
    written = []

    async def flood(call):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(call.request)
        for _ in range(2000):
            await response.write(b'data: {"choices":[{"delta":{"content":"%b"}}]}\n\n' % (b"x" * 100_000))
            written.append(100_000)
        return response

    provider.script = {"*": flood}
    proxy = await serve(ROTATOR_IDLE_TIMEOUT=0.5)
    async with proxy.session.post(proxy.url + "/chat/completions", json={"model": "m", "messages": HI, "stream": True}):
        await until(lambda: provider.calls[0].dropped and not proxy.client.operations.in_flight)
    assert 0 < sum(written) < 50_000_000


async def test_a_server_that_ignores_stream_is_still_streamed(serve, provider):
    provider.script = {"*": reply(completion({"content": "whole"}))}
    answer = await (await serve()).chat(stream=True)
    assert text_in(answer) == "whole" and answer.text.endswith(DONE)


async def test_usage_is_asked_of_an_unknown_server_and_estimated_from_the_text_if_it_refuses(serve, provider):
    proxy = await serve()
    await proxy.chat("mock/asked", stream=True)
    provider.script = {"*": [error(422, "stream_options: bad field"), stream(chunk("word " * 800), DONE)]}
    assert "x-rotator-dropped" not in (await proxy.chat("mock/refuses", stream=True)).headers
    rows = (await proxy.get("/admin/usage")).json["usage"]
    assert {row["model"]: row["output_tokens"] for row in rows} == {"mock/asked": 3, "mock/refuses": 1000}


async def test_tokens_written_to_a_cache_are_told_apart(serve_both, provider):
    usage = {"input_tokens": 5, "cache_creation_input_tokens": 2000, "output_tokens": 8}
    provider.script, proxy = {"*": stream(*anthropic_events(usage=usage))}, await serve_both()
    answer = await proxy.chat("anthropic/m", stream=True, stream_options={"include_usage": True})
    assert bill_in(events_of(answer.text)[-1]).usage == Usage(2005, 8, cached=0, cache_written=2000)
