"""A store that is full, damaged, evicting, rolled back or unreachable is never taken for an empty one."""

import asyncio
import re
import shutil
import signal
import sqlite3

import pytest
from redis.asyncio import Redis

from rotator.pipeline import budget_watch
from rotator.store import sqlite, tables
from rotator.store.redis import RedisStore
from tests.harness import FROZEN_REDIS_TIMEOUT, ROOT, until
from tests.limits.support import billing, spent, statuses
from tests.store.support import health_becomes, warnings

on_sqlite = pytest.mark.parametrize("shared", ["sqlite"], indirect=True)
on_redis = pytest.mark.parametrize("shared", ["redis"], indirect=True)
IMPATIENT = {"ROTATOR_REDIS_TIMEOUT": FROZEN_REDIS_TIMEOUT}
PROXY_KEY = {"PROXY_API_KEY": "proxy"}


@pytest.fixture(autouse=True)
def a_cent_a_call(provider):
    provider.script = {"*": billing(1000)}


@pytest.fixture
async def raw(redis, stack):
    return await stack.enter_async_context(Redis.from_url(redis.url))


async def issue(proxy, name, **policy):
    return (await proxy.post("/admin/clients", {"name": name, **policy})).json["key"]


async def revoke(proxy, name):
    return await proxy.request("DELETE", f"/admin/clients/{name}")


async def with_a_past(proxy):
    """Spends the budget of `app`. Returns the keys of that client, a valid one, a revoked one, and the proxy's."""
    keys = ["app", await issue(proxy, "valid"), await issue(proxy, "gone"), "proxy"]
    await revoke(proxy, "gone")
    await proxy.chat()
    await proxy.services.store.flush()
    return keys


async def each(proxy, keys):
    return [(await proxy.chat(key=key)).status for key in keys]


@on_sqlite
@pytest.mark.parametrize("ending", ["stopped", "killed"])
async def test_a_restart_on_a_full_disk_reads_what_is_there(metered, shared, monkeypatch, tmp_path, ending):
    def full(*arguments, **options):
        raise sqlite3.OperationalError("disk I/O error")

    keys = await with_a_past(first := await metered(variables=PROXY_KEY, usd_per_day=0.01))
    if ending == "stopped":
        await first.client.aclose()
    shutil.copytree(shared["ROTATOR_STATE_DIR"], tmp_path / "full", ignore=shutil.ignore_patterns("*-shm"))
    before = {path.name: path.read_bytes() for path in (tmp_path / "full").iterdir()}
    with monkeypatch.context() as patch:
        patch.setattr(sqlite, "open_sqlite", full)
        proxy = await metered(variables=PROXY_KEY | {"ROTATOR_STATE_DIR": tmp_path / "full"}, usd_per_day=0.01)
        assert await each(proxy, keys) == [429, 200, 401, 200]
        await health_becomes(proxy, "degraded")
        assert {path.name: path.read_bytes() for path in (tmp_path / "full").iterdir()} == before
    await health_becomes(proxy, "ok")


@on_sqlite
async def test_a_restart_on_a_damaged_file_serves_only_what_needs_no_state(metered, shared):
    keys = await with_a_past(first := await metered(variables=PROXY_KEY, usd_per_day=0.01))
    await first.client.aclose()
    (shared["ROTATOR_STATE_DIR"] / "state.db").write_text("not a database, " * 100)
    proxy = await metered(variables=PROXY_KEY, usd_per_day=0.01)
    assert await each(proxy, keys) == [503, 503, 503, 200]
    await health_becomes(proxy, "degraded")


@on_redis
@pytest.mark.parametrize("budget", [{"ROTATOR_CLIENTS__APP__RPD": 9}, {"MOCK_USD_PER_DAY": 1}], ids=str)
async def test_a_process_that_has_never_read_its_store_refuses_calls_under_a_budget_until_it_has(
    metered, redis, budget
):
    redis.stop()
    proxy = await metered(variables=budget)
    assert (await proxy.chat()).json["error"]["code"] == "store_unavailable"
    redis.start()
    await health_becomes(proxy, "ok")
    assert (await proxy.chat()).status == 200


@on_redis
@pytest.mark.parametrize("limit", [{"usd_per_day": 0.24}, {"rpd": 24}], ids=str)
async def test_without_their_store_processes_divide_what_they_knew_to_be_left(
    metered, provider, redis, limit, monkeypatch
):
    monkeypatch.setattr(budget_watch, "REFRESH_EVERY", 0.05)
    one, two = [await metered(variables=PROXY_KEY | IMPATIENT, **limit) for _ in range(2)]
    await statuses(one.chat(max_tokens=1) for _ in range(4))
    await until(
        lambda: [window.total for window in two.services.pool.state.windows.by_name.values()] in ([4], [40_000])
    )
    redis.process.send_signal(signal.SIGSTOP)
    long = [{"role": "user", "content": "x" * 3900}]
    assert await statuses(proxy.chat(max_tokens=1, messages=long) for proxy in [one, two] * 20) == {200: 20, 503: 20}
    assert await each(one, ["proxy"]) == [200]
    redis.process.send_signal(signal.SIGCONT)
    for proxy in one, two:
        await health_becomes(proxy, "ok")
    assert (await one.chat()).status == 429


async def test_what_a_store_loses_by_going_back_to_an_older_copy_is_put_back(
    metered, shared, request, tmp_path, caplog
):
    running = await metered(usd_per_day=0.01)
    revoked = await issue(running, "gone")
    if "REDIS_URL" in shared:
        async with Redis.from_url(shared["REDIS_URL"]) as raw:
            await raw.save()
    else:
        with sqlite3.connect(shared["ROTATOR_STATE_DIR"] / "state.db") as stored:
            stored.execute("VACUUM INTO ?", [str(tmp_path / "copy.db")])
    await revoke(running, "gone")
    newer = await issue(running, "newer")
    await running.chat()
    await running.services.store.flush()
    if "REDIS_URL" in shared:
        (redis := request.getfixturevalue("redis")).stop()
        redis.start()
    else:
        for log in shared["ROTATOR_STATE_DIR"].glob("state.db-*"):
            log.unlink()
        (tmp_path / "copy.db").replace(shared["ROTATOR_STATE_DIR"] / "state.db")
    await until(lambda: any("had lost" in warning for warning in warnings(caplog)))
    await running.services.store.flush()
    assert await each(await metered(usd_per_day=0.01), [revoked, newer, "app"]) == [401, 200, 429]


@on_redis
async def test_a_revocation_that_is_not_saved_holds_here_but_is_not_reported_as_done(metered, redis):
    key = await issue(proxy := await metered(variables=IMPATIENT), "gone")
    redis.process.send_signal(signal.SIGSTOP)
    for _ in range(2):
        answer = await revoke(proxy, "gone")
        assert (answer.status, await each(proxy, [key])) == (503, [401]) and "only in this process" in answer.text
    redis.process.send_signal(signal.SIGCONT)
    await health_becomes(proxy, "ok")
    assert await each(await metered(), [key]) == [401]


@on_redis
@pytest.mark.parametrize("limit", [{"MOCK_RPD": 20}, {"ROTATOR_CLIENTS__APP__RPD": 20}], ids=str)
async def test_limits_hold_while_redis_is_out_of_memory(metered, provider, raw, limit):
    one, two = [await metered("a", limit) for _ in range(2)]
    await raw.config_set("maxmemory", 1)
    await statuses(proxy.chat() for proxy in [one, two] * 20)
    assert len(provider.calls) == 20
    await health_becomes(one, "degraded")
    await raw.config_set("maxmemory", 0)
    await one.get("/admin/overview")
    await health_becomes(one, "ok")


@on_redis
async def test_a_redis_that_evicts_loses_its_history_and_no_count(metered, raw):
    proxy = await metered(usd_per_day=0.01)
    await proxy.chat()
    await until(lambda: raw.exists("rotator:v1:history:v1"))
    await proxy.client.aclose()
    await raw.config_set("maxmemory-policy", "volatile-lru", "maxmemory", 1)
    await until(lambda: raw.keys("rotator:v1:window:*"))
    await raw.config_set("maxmemory", 0)
    assert not await raw.keys("rotator:v1:history:*") and await raw.keys("rotator:v1:totals:*")
    assert (await (await metered(usd_per_day=0.01)).chat()).status == 429


@on_redis
async def test_a_count_or_a_client_that_vanishes_is_noticed_and_put_back(metered, raw, caplog, monkeypatch):
    monkeypatch.setattr(budget_watch, "REFRESH_EVERY", 0.05)
    key = await issue(proxy := await metered(usd_per_day=0.01), "valid")
    await proxy.chat()
    assert await spent(proxy) == 0.01
    await until(lambda: raw.keys("rotator:v1:totals:*"))
    await raw.delete("rotator:v1:facts", *await raw.keys("rotator:v1:window:*"), *await raw.keys("rotator:v1:totals:*"))
    await until(lambda: any("had lost" in warning for warning in warnings(caplog)))
    await until(lambda: raw.hexists("rotator:v1:facts", "client|valid|"))
    assert await each(await metered(usd_per_day=0.01), ["app", key]) == [429, 200]


@on_redis
@pytest.mark.parametrize("extra", [[], ["-time"]])
async def test_the_documented_rights_suffice(metered, redis, raw, caplog, extra):
    rights = re.search(r"`ACL SETUSER rotator on >PASSWORD (.*?)`", (ROOT / "docs/operations.md").read_text())[1]
    await raw.execute_command("ACL", "SETUSER", "rotator", "on", ">pass", *rights.split(), *extra)
    proxy = await metered(variables={"REDIS_URL": redis.url.replace("//", "//rotator:pass@") + "/1"}, usd_per_day=0.01)
    assert await each(proxy, ["app", "app", await issue(proxy, "valid")]) == [200, 429, 200]
    for view in ("overview", "usage", "requests"):
        await proxy.get(f"/admin/{view}")
    assert warnings(caplog) == []


@pytest.mark.parametrize(("limit", "most_days"), [({}, 1), ({"usd_per_day": 1}, 1), ({"usd_per_month": 1}, 31)])
async def test_a_start_reads_only_the_usage_that_it_needs_a_day_at_a_time(metered, monkeypatch, limit, most_days):
    asked = []
    for store in tables.Tables, RedisStore:
        monkeypatch.setattr(store, "usage", lambda self, days, read=store.usage: asked.append(days) or read(self, days))
    await metered(**limit)
    await asyncio.sleep(0)
    assert {len(days) for days in asked} <= {1} and len({days.start for days in asked} - {0}) <= most_days
