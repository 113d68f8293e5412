"""What each kind of failure does to a request and to the keys, seen from outside."""

import asyncio
import json
from collections import Counter

import pytest

from tests.failures.refusals import quota
from tests.harness import HI, TEXT, free_port, until
from tests.provider import DONE, OPENING, REVOKED, after, chunk, completion, error, limited, reply, stream

LONG = [{"role": "system", "content": "A long opening. " * 400}]


async def served_by(proxy, times=1, **fields):
    return [(await proxy.chat(**fields)).headers["x-rotator-key"].partition("-")[2] for _ in range(times)]


async def test_a_wait_stated_in_the_body_is_kept_for_that_key_and_model(serve, provider):
    provider.script = {"a": [reply(quota("Minute", delay="52s"), 429)]}
    proxy = await serve(ROTATOR_MAX_WAIT=0)
    assert await served_by(proxy, 20) == ["b"] * 20
    assert set(await served_by(proxy, 2, model="mock/other")) == {"a", "b"}
    proxy.skip(45)
    assert await served_by(proxy, 2) == ["b", "b"]
    proxy.skip(7)
    assert set(await served_by(proxy, 2)) == {"a", "b"}


async def test_a_daily_quota_rests_until_the_reset(serve, provider):
    provider.script = {"a": [reply(quota("Day", delay="0s"), 429)]}
    proxy = await serve()
    proxy.skip(12 * 3600 - proxy.client.operations.now() % 86400 + 86400)  # noon UTC
    assert await served_by(proxy) == ["b"]
    proxy.skip(18 * 3600)
    assert await served_by(proxy, 2) == ["b", "b"]
    assert set(await served_by(proxy, 2, model="mock/other")) == {"a", "b"}
    proxy.skip(2 * 3600 + 1)
    assert set(await served_by(proxy, 2)) == {"a", "b"}


async def test_bad_requests_cost_one_call_each_and_no_key(serve, provider):
    provider.script = {"*": error(400, "Invalid value: 'robot'.", param="messages[0].role")}
    proxy = await serve()
    assert {(await proxy.chat()).status for _ in range(10)} == {400}
    assert (len(provider.calls), await proxy.states()) == (10, {"a": "ready", "b": "ready"})


async def test_a_key_out_of_credit_is_probed_and_rejoins(serve, provider):
    provider.script = {"a": [error(402)]}
    proxy = await serve()
    assert await served_by(proxy, 3) == ["b"] * 3
    assert (await proxy.keys())["mock-a"]["reason"] == "no_credit"
    proxy.skip(300)
    assert Counter(await served_by(proxy, 4)) == {"a": 2, "b": 2}


async def test_a_short_wait_is_waited_out_and_a_long_one_refused(serve, provider):
    provider.script = {"a": [limited(0.3), reply(completion({"content": "late"})), limited(600)]}
    proxy = await serve("a", ROTATOR_MAX_WAIT=10)
    answer = await proxy.chat()
    assert (answer.status, answer.headers["x-rotator-attempts"]) == (200, "2")
    for attempts in ("1", "0"):
        answer = await proxy.chat()
        assert (answer.status, answer.headers["x-rotator-attempts"]) == (429, attempts)
        assert 590 < int(answer.headers["retry-after"]) <= 600 and answer.headers["x-should-retry"] == "false"


async def test_no_key_carries_more_than_its_slots(serve, provider):
    provider.script = {"*": stream(OPENING, chunk("x"), 0.1, chunk(finish="stop"), DONE)}
    proxy = await serve(MAX_CONCURRENT_REQUESTS_PER_KEY_MOCK=2)
    answers = await asyncio.gather(*(proxy.chat(f"mock/m{n % 2}", stream=True) for n in range(10)))
    assert all(answer.text.endswith(DONE) for answer in answers)
    assert provider.most_open == {"a": 2, "b": 2}


@pytest.mark.parametrize("fields", [{"messages": LONG + HI}, {"messages": HI, "prompt_cache_key": "chat-1"}])
async def test_a_conversation_stays_on_its_key_until_that_cools(serve, provider, fields):
    proxy, other = await serve("a b c d"), await serve("d c b a")

    async def turns(endpoint):
        history = [fields | {"messages": fields["messages"] + HI * turn} for turn in range(5)]
        return {key for turn in history for key in await served_by(endpoint, **turn)}

    [home] = await turns(proxy) | await turns(other)
    provider.script = {home: [limited(5)]}
    [second] = await turns(proxy)
    proxy.skip(6)
    assert await turns(proxy) == {second} != {home}


async def test_a_conversation_does_not_stay_on_a_paid_key(serve, provider):
    provider.script = {"free": [limited(5)]}
    proxy = await serve("free paid", ROTATOR_PROVIDERS__MOCK__KEYS__PAID__PRIORITY=1)
    assert await served_by(proxy, 2, user="ann") == ["paid", "paid"]
    proxy.skip(6)
    assert await served_by(proxy, user="ann") == ["free"]


async def test_different_conversations_spread(serve):
    proxy = await serve("a b c")
    asked = [[*LONG, {"role": "user", "content": str(number)}] for number in range(30)]
    assert {key for messages in asked for key in await served_by(proxy, messages=messages)} == {"a", "b", "c"}


async def test_sequential_mode_drains_one_key_before_the_next(serve):
    assert await served_by(await serve("a b c", ROTATION_MODE_MOCK="Sequential", MOCK_RPD=2), 5) == list("aabbc")


async def test_ten_dead_keys_do_not_fail_a_request_and_with_none_left_it_says_why(serve, provider):
    provider.script = {"*": REVOKED, "works": [reply(completion({"content": TEXT})), error(402, "Top up")]}
    proxy = await serve(" ".join(f"d{n}" for n in range(10)) + " works")
    assert (await proxy.chat()).headers["x-rotator-attempts"] == "11"
    answer = await proxy.chat()
    assert (answer.status, answer.headers["x-should-retry"]) == (503, "false")
    assert "10 rejected" in answer.text and "1 out of credit" in answer.text


async def test_a_mistyped_model_does_not_walk_the_pool(serve, provider):
    provider.script = {"*": error(404, "No such model", code="model_not_found")}
    proxy = await serve("a b c d e f g h")
    assert ((await proxy.chat()).json["error"]["code"], len(provider.calls)) == ("model_not_found", 3)
    assert set((await proxy.states()).values()) == {"ready"}


async def test_a_request_above_a_declared_limit_is_refused_without_a_call(serve, provider):
    answer = await (await serve(MOCK_TPM=100)).chat(messages=LONG)
    assert (answer.status, provider.calls) == (413, [])


async def test_tokens_are_debited_by_estimate_and_settled_by_usage(serve):
    proxy = await serve("a", MOCK_TPM=5000)
    assert {(await proxy.chat(messages=LONG)).status for _ in range(5)} == {200}
    [model] = (await proxy.keys())["mock-a"]["models"]
    assert model["quota"] == [{"name": "tpm", "limit": 5000, "left": 4950, "learned": False}]


async def test_a_quota_group_cools_together(serve, provider, tmp_path):
    (tmp_path / "rotator.toml").write_text('[providers.mock.keys]\na.group = "team"\nb.group = "team"')
    provider.script = {"a": limited(60)}
    assert await served_by(await serve("a b c"), 3) == ["c"] * 3
    assert provider.keys() == list("accc")


async def test_in_an_outage_requests_go_straight_to_the_next_provider_until_a_probe_succeeds(
    serve, provider, new_provider
):
    provider.script, second = {"*": error(503)}, await new_provider()
    proxy = await serve(OTHER_API_BASE=second.url, ROTATOR_ALIASES=json.dumps({"x": ["mock/m", "other/m"]}))
    assert await served_by(proxy, 8, model="x") == ["keyless"] * 8
    assert len(provider.calls) == 3 * 2  # three requests, each on both keys
    provider.script = {}
    proxy.skip(3)
    assert set(await served_by(proxy, 4, model="x")) == {"a", "b"}


async def test_a_fallbacks_refusal_of_the_history_moves_on(serve, provider, new_provider):
    picky, last = await new_provider(), await new_provider()
    provider.script, picky.script = {"*": limited(60)}, {"*": error(422)}
    aliases = json.dumps({"x": ["mock/m", "picky/m", "last/m"]})
    proxy = await serve(PICKY_API_BASE=picky.url, LAST_API_BASE=last.url, ROTATOR_ALIASES=aliases)
    assert (await proxy.chat("x")).headers["x-rotator-provider"] == "last"


async def test_a_provider_that_cannot_be_reached_is_named(serve):
    port = free_port()
    answer = await (await serve(MOCK_API_BASE=f"http://127.0.0.1:{port}", ROTATOR_MAX_WAIT=0.3)).chat()
    assert answer.status == 502 and f"Cannot connect to 127.0.0.1:{port}" in answer.text


async def test_a_request_that_times_out_on_two_sound_keys_is_not_paid_for_again(serve, provider):
    proxy = await serve("a b c", ROTATOR_FIRST_OUTPUT_TIMEOUT=0.3)
    await served_by(proxy, 3)
    provider.script, provider.calls = {"*": after(60)}, []
    answer = await proxy.chat()
    assert (answer.status, len(provider.calls), answer.headers["x-should-retry"]) == (504, 2, "false")
    await until(lambda: all(call.dropped for call in provider.calls))


@pytest.mark.parametrize("empty", [{"choices": []}, completion({"content": ""}, None), "", "<html>"])
async def test_an_empty_200_is_retried_within_bounds(serve, provider, empty):
    provider.script = {"a": reply(empty)}
    assert await served_by(await serve()) == ["b"]
    answer = await (await serve("a")).chat()
    assert (answer.status, answer.headers["x-rotator-attempts"]) == (502, "3")


@pytest.mark.parametrize("finish", ["content_filter", "length"])
async def test_a_stated_stop_is_an_answer_however_empty(serve, provider, finish):
    provider.script = {"*": reply(completion({"content": None}, finish))}
    assert ((await (await serve()).chat()).json["choices"][0]["finish_reason"], len(provider.calls)) == (finish, 1)


async def test_a_redirect_is_not_followed(serve, provider, new_provider):
    elsewhere = await new_provider()
    provider.script = {"*": reply("", 307, {"location": elsewhere.url + "/chat/completions"})}
    assert ((await (await serve()).chat()).status, elsewhere.calls) == (502, [])
