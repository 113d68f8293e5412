"""Processes that share a store, be it a folder or a Redis."""

import asyncio
import contextlib
import sqlite3
from collections import Counter

import pytest
from redis import Redis

from rotator import RotatorError
from tests.harness import until
from tests.provider import REVOKED, limited
from tests.store.support import Process, requests_counted, sees


@pytest.fixture(params=["sqlite", "redis"])
def settings(request, tmp_path):
    if request.param == "redis":
        return {"redis_url": request.getfixturevalue("redis").url}
    return {"state_dir": tmp_path / "shared"}


@pytest.fixture
def shared(settings):
    """The same, as variables."""
    names = {"redis_url": "REDIS_URL", "state_dir": "ROTATOR_STATE_DIR"}
    return {names[name]: value for name, value in settings.items()}


def stored_windows(settings):
    if "redis_url" in settings:
        with Redis.from_url(settings["redis_url"]) as raw:
            return len(raw.keys("rotator:v1:window:*"))
    with contextlib.closing(sqlite3.connect(settings["state_dir"] / "state.db")) as raw:
        return raw.execute("SELECT count(*) FROM windows").fetchone()[0]


async def test_two_processes_racing_at_a_daily_quota_make_that_many_calls_and_a_kill_loses_nothing(
    spawn, serve, provider, shared
):
    provider.script = {"a": limited(600), "b": REVOKED}
    one, two = await asyncio.gather(*(spawn("a b c", MOCK_RPD=50, **shared) for _ in range(2)))
    answers = await asyncio.gather(*(proxy.chat() for proxy in [one, two] * 50))
    assert (Counter(answer.status for answer in answers), provider.keys().count("c")) == ({200: 50, 429: 50}, 50)
    await asyncio.gather(one.command.kill(), two.command.kill())
    provider.calls.clear()
    assert (await (await serve("a b c", MOCK_RPD=50, **shared)).chat()).status == 429
    assert provider.calls == []


async def test_three_restarts_in_a_minute_do_not_reopen_its_window(serve, provider, shared):
    for _ in range(3):
        proxy = await serve("a", MOCK_RPM=10, **shared)
        await asyncio.gather(*(proxy.chat() for _ in range(10)))
        await proxy.client.aclose()
    assert len(provider.calls) == 10


@pytest.mark.parametrize("limit", ["MOCK_RPD", "MOCK_RPM"])
async def test_a_declared_limit_holds_for_each_key_across_processes(serve, provider, shared, limit):
    proxies = [await serve(**{limit: 3}, **shared) for _ in range(2)]
    assert [(await proxies[turn % 2].chat()).status for turn in range(7)] == [200] * 6 + [429]
    assert Counter(provider.keys()) == {"a": 3, "b": 3}
    for proxy in proxies:
        await proxy.client.aclose()
    assert await requests_counted(await serve(**shared)) == 6


async def test_an_operators_actions_reach_every_process(serve, provider, shared):
    provider.script = {"b": [REVOKED]}
    one, two = [await serve("a b c", **shared) for _ in range(2)]
    await one.post("/admin/keys/mock-a/pause")
    await sees(two, a="paused")
    assert (await two.chat()).headers["x-rotator-key"] == "mock-c"
    await sees(one, b="set_aside")
    await one.post("/admin/keys/mock-b/reset")
    await two.post("/admin/keys/mock-a/resume")
    for proxy in (one, two, await serve("a b c", **shared)):
        await sees(proxy, a="ready", b="ready")


async def test_a_reset_in_one_process_serves_a_caller_who_waits_in_another(serve, provider, shared):
    provider.script = {"a": [limited(25)]}
    one, two = [await serve("a", **shared) for _ in range(2)]
    waiting = asyncio.create_task(one.chat())
    await sees(two, a="cooling")
    await two.post("/admin/keys/mock-a/reset")
    assert (await asyncio.wait_for(waiting, 10)).status == 200


async def test_a_moved_conversation_and_an_issuer_are_known_to_every_process(stack, settings):
    one, two = [await Process(**settings).start(stack) for _ in range(2)]
    one.state.journal.own("response", "key-1")
    one.state.move("conversation", "key-2")
    await until(lambda: two.state.pins.get("conversation") == "key-2")
    assert await two.sync.owners(["response", "unknown"]) == {"response": "key-1"}


async def test_reports_cover_every_live_process(stack, settings):
    one, two = [await Process(**settings).start(stack) for _ in range(2)]
    await one.sync.members.publish({"name": "one"})
    assert {report["name"] for report in (await two.sync.members.exchange({"name": "two"})).live} == {"one", "two"}
    await one.sync.aclose()
    assert await two.sync.members.exchange({"name": "two"}) == ([{"name": "two"}], [{"name": "one"}])


async def test_a_refusal_leaves_the_debits_refunded(stack, settings):
    one, two = [await Process(**settings).start(stack) for _ in range(2)]
    assert await one.spend(rpm=1)
    debits = two.debit(tokens=40, rpm=1, tpm=100)
    assert not await two.sync.reserve(debits)
    assert [two.state.windows.left(debit.limit, two.state.now()) for debit in debits] == [0, 100]


async def test_an_estimate_that_was_too_high_is_free_for_the_very_next_call(stack, settings):
    process = await Process(**settings).start(stack)
    for _ in range(3):
        debits = process.debit(tokens=90, tpm=100)
        assert await process.sync.reserve(debits)
        process.state.settle(debits, 2)


@pytest.mark.parametrize("turns", range(0, 24, 4))
async def test_a_caller_who_leaves_while_confirming_spends_nothing(stack, settings, turns):
    process = await Process(**settings).start(stack)
    debits = process.debit(rpm=1)
    asking = asyncio.create_task(process.sync.reserve(debits))
    for _ in range(turns):
        await asyncio.sleep(0)
    if asking.cancel():
        await asyncio.wait([asking])
        await process.spend(model="another", rpm=1)
        assert await process.spend(rpm=1)
    assert not await process.spend(rpm=1)


async def test_model_names_that_come_to_nothing_leave_nothing_behind(stack, settings):
    process = await Process(**settings).start(stack)
    calls = [process.debit(model=f"unknown-{number}", rpd=50, tpm=1000) for number in range(1500)]
    assert all(await asyncio.gather(*map(process.sync.reserve, calls)))
    assert stored_windows(settings) == 3000
    for debits in calls:
        process.state.settle(debits, 0, counted=False)
    await until(lambda: stored_windows(settings) == 0)
    process.state.sweep()
    assert process.state.windows.by_name == {}


@pytest.mark.parametrize("turns", [1, 4, 8])
async def test_closing_gives_callers_who_await_confirmation_a_typed_error(stack, settings, turns):
    process = await Process(**settings).start(stack)
    asking = [asyncio.create_task(process.spend(rpm=10_000)) for _ in range(1100)]  # more than one batch
    for _ in range(turns):
        await asyncio.sleep(0)
    await process.sync.aclose()
    outcomes = await asyncio.wait_for(asyncio.gather(*asking, process.spend(rpm=5), return_exceptions=True), 10)
    errors = [outcome for outcome in outcomes if outcome is not True]
    assert len(errors) > 1 and {(type(error), error.code) for error in errors} == {(RotatorError, "shutting_down")}
