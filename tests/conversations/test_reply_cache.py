"""The reply cache."""

import asyncio
import json
import threading

import pytest

from rotator import RotatingClient
from rotator.encryption import Cipher
from tests.harness import HI, TEXT, events_of, until
from tests.provider import OPENING, after, chunk, completion, error, reply, stream

REQUESTS = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/responses": {"input": "hi", "store": False},
    "/v1/messages": {"messages": HI, "max_tokens": 9},
}


def mark(answer):
    return answer.headers.get("x-rotator-cache")


def control(directives):
    return {"Cache-Control": directives}


async def test_it_is_off_unless_the_setting_or_the_request_asks(serve, provider):
    proxy = await serve()
    answers = [
        await proxy.chat(headers=headers) for headers in (None, None, control("max-age=0"), *[control("Max-Age=9")] * 2)
    ]
    assert [*map(mark, answers)] == [None, None, None, "miss", "hit"] and len(provider.calls) == 4


@pytest.mark.parametrize("path", REQUESTS)
@pytest.mark.parametrize("streamed", [False, True])
async def test_an_identical_request_is_answered_from_it_whole_or_streamed(serve, provider, path, streamed):
    proxy, body = await serve(ROTATOR_REPLY_CACHE=60), {"model": "mock/m", **REQUESTS[path]}
    first, again = [await proxy.post(path, body | {"stream": streamed}) for _ in range(2)]
    other_form = await proxy.post(path, dict(reversed(body.items())) | {"stream": not streamed})
    assert [*map(mark, (first, again, other_form))] == ["miss", "hit", "hit"] and len(provider.calls) == 1
    assert again.text == first.text and again.headers["x-rotator-model"] == "mock/m"
    assert "upstream" in other_form.text and bool(events_of(other_form.text)) != streamed
    usage = (await proxy.get("/admin/usage")).json["total"]
    assert (usage["requests"], usage["input_tokens"], usage["output_tokens"]) == (3, 7, 3)


async def test_it_obeys_the_lifetime_no_cache_and_no_store(serve, provider):
    proxy = await serve(ROTATOR_REPLY_CACHE=60)
    provider.script["*"] = [reply(completion({"content": str(number)})) for number in range(9)]

    async def text(directives=""):
        return (await proxy.chat(headers=control(directives))).json["choices"][0]["message"]["content"]

    assert [await text(one) for one in ("", "no-store", "", "no-cache", "")] == ["0", "1", "0", "2", "2"]
    proxy.skip(61)
    assert [await text(one) for one in ("max-age=100", "", "")] == ["2", "3", "3"]


async def test_a_reply_that_is_slow_to_save_is_not_served_too_old_and_replaces_no_newer_one(
    serve, provider, monkeypatch
):
    proxy, encrypt, goes_on = await serve(ROTATOR_REPLY_CACHE=60), Cipher.encrypt, threading.Event()
    provider.script["*"] = [reply(completion({"content": word})) for word in ("older", "newer")]

    def slow_for_the_older(cipher, content):
        if b"older" in content:
            goes_on.wait(10)
        return encrypt(cipher, content)

    monkeypatch.setattr(Cipher, "encrypt", slow_for_the_older)
    await proxy.chat()
    proxy.skip(30)
    assert "newer" in (await proxy.chat(headers=control("max-age=10"))).text
    await until(lambda: not proxy.services.replies.flights)
    goes_on.set()
    await proxy.services.replies.flush()
    assert "newer" in (await proxy.chat()).text


async def test_any_difference_is_a_miss_and_so_is_another_cache_group(serve, provider):
    clients = {name: {"key": name, "cache_group": group} for name, group in [("a", "x"), ("b", "x"), ("c", "y")]}
    clients["d"] = {"key": "d", "cache_group": "x", "models": ["other"]}
    proxy = await serve(ROTATOR_REPLY_CACHE=60, ROTATOR_CLIENTS=json.dumps(clients))
    assert [mark(await proxy.chat(key=key)) for key in "abc"] == ["miss", "hit", "miss"]
    assert (await proxy.chat(key="d")).status == 403
    changes = [{"temperature": 1}, {"model": "mock/n"}, {"headers": {"anthropic-beta": "x"}}, {"n": 2, "stream": True}]
    assert {mark(await proxy.chat(key="a", **change)) for change in changes} == {"miss"}


@pytest.mark.parametrize("streamed", [False, True])
async def test_identical_requests_at_once_share_one_call_and_its_error(serve, provider, streamed):
    proxy = await serve(ROTATOR_REPLY_CACHE=60)
    for step, status in (error(400, "Invalid value for 'messages'"), 400), (None, 200):
        provider.calls.clear()
        provider.script["*"] = after(0.2, step)
        answers = await asyncio.gather(*(proxy.chat(stream=streamed) for _ in range(8)))
        assert {(answer.status, answer.text) for answer in answers} == {(status, answers[0].text)}
        assert len(provider.calls) <= (2 if step else 1)  # a refusal may get a second opinion


async def test_a_caller_who_leaves_does_not_fail_those_who_wait(serve, provider):
    proxy, provider.script["*"] = await serve(ROTATOR_REPLY_CACHE=60), [after(asyncio.Event())]
    leaving = asyncio.create_task(proxy.chat())
    await until(lambda: provider.calls)
    waiting = asyncio.gather(proxy.chat(), proxy.chat())
    await asyncio.sleep(0.1)
    leaving.cancel()
    assert [answer.status for answer in await waiting] == [200, 200] and len(provider.calls) == 2


BROKEN = completion({"tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{"}}]}, "tool_calls")


@pytest.mark.parametrize(
    ("step", "fields"),
    [
        (stream(OPENING, chunk("Half"), cut=True), {"stream": True}),
        (reply(BROKEN), {"tools": [{"type": "function", "function": {"name": "f"}}]}),
        (None, {"web_search_options": {}}),
    ],
)
async def test_it_holds_only_whole_answers_to_requests_that_do_nothing_else(serve, provider, step, fields):
    proxy, provider.script["*"] = await serve(ROTATOR_REPLY_CACHE=60, ROTATOR_CONTINUE="false"), step
    assert "hit" not in [mark(await proxy.chat(**fields)) for _ in range(2)]


async def test_a_cached_response_gets_an_id_of_its_own_and_can_be_continued(serve, provider):
    responses = (await serve(ROTATOR_REPLY_CACHE=60)).openai.responses
    first, second = [await responses.create(model="mock/m", input="hi") for _ in range(2)]
    await responses.delete(first.id)
    await responses.create(model="mock/m", input="more", previous_response_id=second.id)
    assert [len(call.body["messages"]) for call in provider.calls] == [1, 3]


async def test_it_outlives_a_restart_and_serves_the_library_and_batches(provider, command, tmp_path):
    settings = {"api_bases": {"mock": provider.url}, "reply_cache": 60, "state_dir": tmp_path / "state"}
    for _ in range(2):
        async with RotatingClient(**settings) as client:
            chunks = await client.acompletion(model="mock/m", messages=HI, stream=True)
            assert "".join([piece.choices[0].delta.get("content") or "" async for piece in chunks]) == TEXT
    line = {"custom_id": "1", "url": "/v1/chat/completions", "body": {"model": "mock/m", "messages": HI}}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    batch = await command("batch", "in.jsonl", "--out", "out.jsonl", MOCK_API_BASE=provider.url, ROTATOR_REPLY_CACHE=60)
    assert await batch.wait() == 0 and TEXT in (tmp_path / "out.jsonl").read_text(), batch.output
    assert len(provider.calls) == 1
