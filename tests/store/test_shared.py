"""Replicas that share a real Redis."""

import asyncio
import json
import random
import signal
import time
from collections import Counter

import fakeredis
import pytest
from redis.asyncio import Redis

from rotator.clock import Clock
from rotator.limits.windows import Windows, limits_of
from rotator.pool.state import State
from rotator.store.shared import RedisStore
from tests.harness import until
from tests.provider import REVOKED, limited


@pytest.fixture
async def raw(redis, stack):
    return await stack.enter_async_context(Redis.from_url(redis.url))


def is_(proxy, status):
    async def check():
        return (await proxy.get("/health")).json == {"status": status}

    return until(check)


def sees(proxy, **states):
    async def check():
        return states.items() <= (await proxy.states()).items()

    return until(check)


async def test_two_processes_share_a_cooldown_and_it_outlives_them(spawn, provider, redis):
    provider.script = {"a": limited(600), "b": REVOKED}
    one, two = await asyncio.gather(*(spawn("a b c", REDIS_URL=redis.url) for _ in range(2)))
    assert f"State      Redis at 127.0.0.1:{redis.port}" in one.command.output
    await one.chat()
    await sees(two, a="cooling", b="set_aside")
    await two.chat()
    await asyncio.gather(one.command.kill(), two.command.kill())
    await (await spawn("a b c", REDIS_URL=redis.url)).chat()
    assert provider.keys() == ["a", "b", "c", "c", "c"]


async def test_replicas_racing_at_a_daily_quota_make_exactly_that_many_calls(spawn, provider, redis):
    replicas = await asyncio.gather(*(spawn("a", REDIS_URL=redis.url, MOCK_RPD=20) for _ in range(2)))
    answers = await asyncio.gather(*(replica.chat() for replica in replicas * 30))
    assert (Counter(answer.status for answer in answers), len(provider.calls)) == ({200: 20, 429: 40}, 20)


@pytest.mark.parametrize("limit", ["MOCK_RPD", "MOCK_RPM"])
async def test_a_declared_limit_holds_across_replicas_and_a_restart(serve, provider, redis, limit):
    """Case 7."""
    settings = {"REDIS_URL": redis.url, limit: 3}
    replicas = [await serve(**settings), await serve(**settings)]
    assert [(await replicas[turn % 2].chat()).status for turn in range(7)] == [200] * 6 + [429]
    assert (await (await serve(**settings)).chat()).status == 429
    assert Counter(provider.keys()) == {"a": 3, "b": 3}


@pytest.mark.parametrize("real", [False, True], ids=["fakeredis", "redis-server"])
async def test_the_script_and_the_local_windows_agree(request, stack, monkeypatch, real):
    """Each call comes from a replica that knows nothing, and has a bucket that expires in the past or future."""
    if real:
        url = request.getfixturevalue("redis").url
    else:
        url, server = "redis://127.0.0.1:1", fakeredis.FakeServer()
        monkeypatch.setattr(Redis, "from_url", lambda *_, **__: fakeredis.FakeAsyncRedis(server=server))
    state, model, chance, outcomes = State(Clock()), Windows(), random.Random(3), Counter()
    store = RedisStore(state, lambda: None, url, 5)
    await store.start()
    stack.push_async_callback(store.aclose)
    for _ in range(400):
        limits = limits_of(f"k{chance.randrange(12)}", "m", {"rpm": 12, "tpm": 900, "rpd": 30}, "UTC")
        requests, tokens, now = chance.choice([1, 1, 4]), chance.choice([1, 40, 300]), time.time()
        spent_at = now - chance.choice([0, 20, 100])
        fits = model.free_at(limits, requests, tokens, now)[1] is None
        state.windows = Windows()
        assert await store.confirm(state.windows.debit(limits, requests, tokens, spent_at)) == fits
        if fits:
            model.debit(limits[2:] if now - spent_at > 61 else limits, requests, tokens, spent_at)
        outcomes[fits] += 1
    assert min(outcomes[True], outcomes[False]) > 50 and not store.degraded


async def test_an_ordinary_success_makes_no_redis_call(serve, redis, raw):
    proxy = await serve(REDIS_URL=redis.url)
    await raw.config_resetstat()
    await asyncio.gather(*(proxy.chat() for _ in range(200)))
    assert (await raw.info("commandstats")).get("cmdstat_evalsha", {"calls": 0})["calls"] < 40  # the background's


async def test_with_redis_frozen_requests_go_on_and_are_counted_later(serve, provider, redis):
    """Case 32."""
    one, two = [await serve("a b", REDIS_URL=redis.url, MOCK_RPD=6) for _ in range(2)]
    provider.script = {"a": limited(600)}
    redis.process.send_signal(signal.SIGSTOP)
    await is_(one, "degraded")
    assert [(await one.chat()).status for _ in range(4)] == [200] * 4
    redis.process.send_signal(signal.SIGCONT)
    await is_(one, "ok")
    await is_(two, "ok")
    await sees(two, a="cooling")
    assert [(await two.chat()).status for _ in range(3)] == [200, 200, 429]


async def test_a_freeze_in_the_middle_of_a_request_does_not_fail_it(serve, redis):
    proxy = await serve(REDIS_URL=redis.url, MOCK_RPM=100)
    redis.process.send_signal(signal.SIGSTOP)
    assert {answer.status for answer in await asyncio.gather(*(proxy.chat() for _ in range(10)))} == {200}
    assert (await proxy.get("/health")).json == {"status": "degraded"}


async def test_without_redis_at_start_it_serves_and_recovers_unaided(serve, provider, redis):
    """Case 32."""
    redis.stop()
    provider.script = {"a": limited(600)}
    proxy = await serve(REDIS_URL=redis.url)
    assert ((await proxy.chat()).status, (await proxy.get("/health")).json) == (200, {"status": "degraded"})
    redis.start()
    await is_(proxy, "ok")
    assert (await (await serve(REDIS_URL=redis.url)).states())["a"] == "cooling"


@pytest.mark.parametrize("loss", ["flushed", "restarted"])
async def test_what_redis_loses_is_put_back(serve, provider, redis, raw, loss):
    provider.script = {"a": REVOKED}
    proxy = await serve(REDIS_URL=redis.url, MOCK_RPD=3)
    await proxy.chat()
    await proxy.chat()
    await until(lambda: raw.exists("rotator:v1:facts"))
    if loss == "flushed":
        await raw.flushall()
    else:
        redis.stop()
        redis.start()
        await raw.connection_pool.disconnect()
    await until(lambda: raw.exists("rotator:v1:facts"))
    await is_(proxy, "ok")
    newcomer = await serve(REDIS_URL=redis.url, MOCK_RPD=3)
    assert (await newcomer.states())["a"] == "set_aside"
    assert [(await newcomer.chat()).status for _ in range(2)] == [200, 429]


async def test_an_operators_actions_reach_every_replica(serve, provider, redis):
    provider.script = {"b": [REVOKED]}
    one, two = [await serve("a b c", REDIS_URL=redis.url) for _ in range(2)]
    await one.post("/admin/keys/mock-a/pause")
    await sees(two, a="paused")
    assert (await two.chat()).headers["x-rotator-key"] == "mock-c"
    await sees(one, b="set_aside")
    await one.post("/admin/keys/mock-b/reset")
    await two.post("/admin/keys/mock-a/resume")
    for replica in (one, two, await serve("a b c", REDIS_URL=redis.url)):
        await sees(replica, a="ready", b="ready")


async def test_a_moved_conversation_moves_on_every_replica(serve, provider, redis):
    one, two = [await serve("a b c d e f", REDIS_URL=redis.url) for _ in range(2)]
    home = (await one.chat(user="ann")).headers["x-rotator-key"][5:]
    provider.script = {home: [limited(600)]}
    for _ in range(3):
        await two.chat()
    provider.script = {home: [limited(600)]}
    moved = (await one.chat(user="ann")).headers["x-rotator-key"]
    await until(lambda: two.services.pool.state.pins)
    assert (await two.chat(user="ann")).headers["x-rotator-key"] == moved


async def test_format_1_opens(serve, redis, raw):
    """Later releases must go on reading exactly this."""
    owner, now = "4364c2e5f6eda613", int(time.time())
    day, midnight = now // 86400, (now // 86400 + 1) * 86400
    cooldown = {"kind": "daily_quota", "since": now, "detail": "Used up", "strikes": 1}
    cooldown |= {"name": f"cooldown|{owner}|other", "rank": now + 900, "expires": now + 900}
    await raw.hset("rotator:v1:facts", cooldown["name"], json.dumps(cooldown))
    await raw.hset(f"rotator:v1:window:rpd|{owner}|m", mapping={"total": 2, "next": midnight, midnight: 2})
    await raw.hset(f"rotator:v1:usage:{day}", mapping={"1|app|mock/m": 2, "2|app|mock/m": 14})
    proxy = await serve("a", REDIS_URL=redis.url, MOCK_RPD=3)
    [row] = (await proxy.get("/admin/usage")).json["usage"]
    assert (row["client"], row["requests"], row["input_tokens"]) == ("app", 2, 14)
    assert [(await proxy.chat(model)).status for model in ("other", "m", "m")] == [429, 200, 429]
