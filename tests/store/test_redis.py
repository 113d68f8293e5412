"""A real Redis: far away, rented, frozen or emptied."""

import asyncio
import json
import signal
import time
from collections import Counter

import pytest
from redis.asyncio import Redis

from rotator.alerts.watch import COUNT_OLDER_EVERY
from rotator.replication import link, members
from rotator.store.redis import RedisStore
from rotator.usage.totals import Totals, UsageRow
from tests.harness import FROZEN_REDIS_TIMEOUT, until
from tests.provider import REVOKED, limited
from tests.store.support import Process, Wire, health_becomes, requests_counted, sees, warnings


@pytest.fixture
async def raw(redis, stack):
    return await stack.enter_async_context(Redis.from_url(redis.url))


async def commands(raw):
    """By name, those inside scripts included."""
    stats = await raw.info("commandstats")
    return Counter({name[8:]: stat["calls"] for name, stat in stats.items() if name != "cmdstat_info"})


async def requests_stored(raw):
    days = [await raw.hvals(key) for key in await raw.keys("rotator:v1:totals:v2:*")]
    return sum(json.loads(totals)[0] for rows in days for totals in rows)


async def test_an_ordinary_success_makes_no_redis_call(serve, redis, raw):
    proxy = await serve(REDIS_URL=redis.url)
    assert proxy.client.operations.store.place == f"Redis at 127.0.0.1:{redis.port}"
    await asyncio.gather(*(proxy.chat() for _ in range(100)))
    assert (await commands(raw))["evalsha"] < 20  # the background's


async def test_limits_hold_with_redis_further_away_than_the_timeout(serve, provider, redis, stack, caplog):
    wire = await Wire(redis.port, delay=0.2).start(stack)
    variables = {"REDIS_URL": wire.url, "ROTATOR_REDIS_TIMEOUT": 0.2, "MOCK_RPD": 40}
    proxies = await asyncio.gather(*(serve("a", **variables) for _ in range(2)))
    await asyncio.gather(*(proxy.chat() for proxy in proxies * 40))
    assert (len(provider.calls), warnings(caplog)) == (40, [])
    wire.delay = 0


async def test_a_user_with_no_channel_rights_keeps_limits_and_cooldowns(serve, provider, redis, raw, caplog):
    await raw.execute_command("ACL", "SETUSER", "tenant", "on", ">pass", "~*", "+@all", "resetchannels")
    url = redis.url.replace("//", "//tenant:pass@")
    one, two = [await serve(REDIS_URL=url, MOCK_RPD=40) for _ in range(2)]
    provider.script = {"a": limited(600)}
    await one.chat()
    await two.chat("mock/another")  # any commit brings the news
    await sees(two, a="cooling")
    provider.calls.clear()
    await asyncio.gather(*(proxy.chat() for proxy in [one, two] * 40))
    assert provider.keys() == ["b"] * 39
    said = warnings(caplog)
    assert len(said) == 2 and all("&rotator:v1:*" in warning for warning in said)  # one from each


async def test_an_idle_process_sends_under_one_command_in_ten_seconds(stack, redis, raw, monkeypatch):
    """Four minutes, on a loop and a clock that are put forward a second at a time."""
    loop, skipped = asyncio.get_running_loop(), 0
    for module in (link, members):
        monkeypatch.setattr(module, "loop_time", lambda: loop.time() + skipped)
    monkeypatch.setattr(link, "TICK", 0.001)
    process, report = await Process(redis_url=redis.url).start(stack), {"name": "idle"}

    async def has_settled():
        return (await commands(raw))["hscan"] == 2  # on opening, and on subscribing

    await until(has_settled)
    await process.sync.members.publish(report)
    before = await commands(raw)
    while skipped < 240:
        skipped += 1
        await process.sync.members.publish(report)  # as the proxy does
        if skipped % COUNT_OLDER_EVERY == 0:
            await process.sync.members.count_older()  # and with a webhook
        await asyncio.sleep(0.002)
    sent = await commands(raw) - before
    assert sent.total() < 24 and set(sent) == {"mget", "hset", "hscan", "hgetall"}
    assert sent["hset"] >= 240 // RedisStore.report_life + 1  # so the report never lapsed


async def test_a_cooling_keys_countdown_does_not_make_an_idle_report_new(serve, provider, redis, raw):
    provider.script = {"a": limited(600)}
    proxy = await serve(REDIS_URL=redis.url)
    await proxy.chat()
    await proxy.get("/admin/overview")
    posted = await raw.hgetall("rotator:v1:reports")
    await proxy.keys()
    assert await raw.hgetall("rotator:v1:reports") == posted != {}


async def test_a_fact_whose_message_was_lost_arrives_with_the_next_snapshot(stack, redis, raw, monkeypatch):
    monkeypatch.setattr(link, "SNAPSHOT_EVERY", 0.3)
    monkeypatch.setattr(RedisStore, "poll_every", 0.1)
    process = await Process(redis_url=redis.url).start(stack)
    for conversation in ("first", "second"):  # the first may come with the snapshot that follows subscribing
        fact = {"name": f"move|key|{conversation}", "rank": 1, "expires": time.time() + 60}
        await raw.hset("rotator:v1:facts", fact["name"], json.dumps(fact))
        await until(lambda name=conversation: name in process.state.pins, 3)


async def test_other_peoples_messages_are_passed_over(stack, redis, raw, caplog):
    process = await Process(redis_url=redis.url).start(stack)
    await until(lambda: raw.publish("rotator:v1:facts:0", "not JSON"))
    for message in (
        "[]",
        "5",
        '{"name": 5}',
        '{"name": "health|a", "rank": 1, "expires": 9}',
        '{"name": "move|key|last", "rank": 0, "expires": 0}',
    ):
        await raw.publish("rotator:v1:facts:0", message)
    await until(lambda: "last" in process.state.pins)
    assert warnings(caplog) == []


async def test_a_batch_whose_receipt_was_lost_counts_once(stack, redis, raw):
    wire = await Wire(redis.port).start(stack)
    process = await Process(redis_url=wire.url, redis_timeout=FROZEN_REDIS_TIMEOUT).start(stack)

    async def has_subscribed():
        return (await commands(raw))["hscan"] == 2

    await until(has_subscribed)
    await process.spend(rpd=9)
    wire.loses_replies = True
    process.state.journal.count({UsageRow(int(time.time() // 86400), "app", "p/m", "k"): Totals(1, 7, 3)})
    assert await process.spend(rpd=9) and process.sync.degraded
    assert await raw.hget("rotator:v1:window:rpd|key|m", "total") == b"2"  # it did arrive
    wire.loses_replies = False
    await until(lambda: not process.sync.degraded)
    await process.sync.aclose()
    assert [await raw.hget("rotator:v1:window:rpd|key|m", "total"), await requests_stored(raw)] == [b"2", 1]


async def test_with_redis_frozen_requests_go_on_and_are_counted_later(serve, provider, redis):
    one = await serve("a b", REDIS_URL=redis.url, MOCK_RPD=6, ROTATOR_REDIS_TIMEOUT=FROZEN_REDIS_TIMEOUT)
    two = await serve("a b", REDIS_URL=redis.url, MOCK_RPD=6)
    provider.script = {"a": limited(600)}
    redis.process.send_signal(signal.SIGSTOP)
    assert {answer.status for answer in await asyncio.gather(*(one.chat() for _ in range(4)))} == {200}
    await health_becomes(one, "degraded")
    redis.process.send_signal(signal.SIGCONT)
    await health_becomes(one, "ok")
    await health_becomes(two, "ok")
    await sees(two, a="cooling")
    assert [(await two.chat()).status for _ in range(3)] == [200, 200, 429]


async def test_without_redis_at_start_it_serves_and_recovers_unaided(serve, provider, redis):
    redis.stop()
    provider.script = {"a": limited(600)}
    proxy = await serve(REDIS_URL=redis.url)
    assert ((await proxy.chat()).status, (await proxy.get("/health")).json) == (200, {"status": "degraded"})
    redis.start()
    await health_becomes(proxy, "ok")
    assert (await (await serve(REDIS_URL=redis.url)).states())["a"] == "cooling"


@pytest.mark.parametrize("loss", ["flushed", "restarted"])
async def test_what_redis_loses_is_put_back_by_an_idle_process(serve, provider, redis, raw, monkeypatch, loss):
    if loss == "flushed":  # a restart is noticed at once
        monkeypatch.setattr(RedisStore, "poll_every", 0.1)
    provider.script = {"a": REVOKED}
    proxy = await serve(REDIS_URL=redis.url, MOCK_RPD=3)
    await proxy.chat()
    await proxy.chat()

    async def has_saved_both():
        return await requests_stored(raw) == 2

    await until(has_saved_both)
    if loss == "flushed":
        await raw.flushall()
    else:
        redis.stop()
        redis.start()
        await raw.connection_pool.disconnect()
    await until(lambda: raw.exists("rotator:v1:facts"))
    await health_becomes(proxy, "ok")
    newcomer = await serve(REDIS_URL=redis.url, MOCK_RPD=3)
    assert (await newcomer.states())["a"] == "set_aside"
    assert [(await newcomer.chat()).status for _ in range(2)] == [200, 429]


async def test_sigterm_while_redis_is_away_logs_the_loss(spawn, redis):
    proxy = await spawn(REDIS_URL=redis.url)
    redis.stop()
    for _ in range(3):
        await proxy.chat()
    proxy.command.process.terminate()
    assert await proxy.command.wait() == 0
    assert "The usage of 3 requests is lost" in proxy.command.output


async def test_closing_saves_usage_if_redis_has_only_just_come_back(serve, redis, monkeypatch):
    monkeypatch.setattr(link, "INITIAL_RETRY", 60)
    redis.stop()
    proxy = await serve(REDIS_URL=redis.url)
    await proxy.chat()
    redis.start()
    await proxy.client.aclose()
    assert await requests_counted(await serve(REDIS_URL=redis.url)) == 1


async def test_a_late_bucket_with_an_earlier_expiry_does_not_shorten_its_windows_life(redis, raw, stack):
    process = await Process(redis_url=redis.url).start(stack)
    now = int(process.state.now())
    for expiry in (now + 3600, now + 600):
        process.state.count("recent", expiry, 1)
        await process.sync.flush()
    assert await raw.zscore("rotator:v1:kept", "rotator:v1:window:recent") > now + 3600
