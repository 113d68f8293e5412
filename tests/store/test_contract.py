"""What every store must do."""

import asyncio
import itertools
import random
import time
from collections import Counter

import fakeredis
import pytest

from rotator.limits.declared import limits_of
from rotator.limits.windows import CallSize, Windows
from rotator.store import base, counters, memory, tables
from rotator.store import redis as redis_store
from rotator.store.base import Commit, Decision, Level, Position, Posted, Reservation, Retention
from rotator.store.changes import Bucket, Changes, Entry, Reserved
from rotator.store.memory import MemoryStore
from rotator.store.sqlite import SqliteStore
from rotator.usage import totals as usage_totals
from rotator.usage.segments import Segment
from rotator.usage.totals import Totals, UsageRow

NOW = int(time.time())
SOON, LATER, TODAY = NOW + 3600, NOW + 7200, NOW // 86400


@pytest.fixture(params=["memory", "sqlite", "fakeredis", "redis-server"])
def connect(request, stack, tmp_path):
    """Each call opens the same store again, as another process would."""
    in_memory, fake = MemoryStore(), fakeredis.FakeServer()
    url = request.getfixturevalue("redis").url if request.param == "redis-server" else None
    makers = {
        "memory": lambda: in_memory,
        "sqlite": lambda: SqliteStore(tmp_path / "state"),
        "fakeredis": lambda: redis_store.RedisStore(fakeredis.FakeAsyncRedis(server=fake), 5),
        "redis-server": lambda: redis_store.connect(url, 5),
    }

    async def open_one():
        store = makers[request.param]()
        stack.push_async_callback(store.aclose)
        await store.open()
        return store

    return open_one


@pytest.fixture
async def store(connect):
    return await connect()


serials = itertools.count(1)


def commit(store, *calls, since=None, floors=(), writer="me", **changes):
    return store.commit(
        Commit(writer, next(serials), time.time(), since, Changes(**changes), dict(floors), list(calls))
    )


async def level(store, window):
    [decision] = (await commit(store, [Reservation(window, 0, 1, SOON)])).decisions
    return decision.levels[0]


def entry(name, version, expires=SOON, **fields):
    return {name: Entry(name, version, expires, fields)}


async def test_a_call_gets_all_of_its_reservations_or_none(store):
    call = [Reservation("rpm", 5, 1, SOON), Reservation("tpm", 100, 60, LATER)]
    result = await commit(store, call, call, [Reservation("tpm", 100, 40, SOON)])
    levels = [Level(1, SOON), Level(60, LATER)]
    assert result.decisions == [Decision(True, levels), Decision(False, levels), Decision(True, [Level(100, SOON)])]


async def test_racing_processes_are_granted_exactly_the_limit(connect):
    async def race(writer):
        store = await connect()
        receipts = [await commit(store, [Reservation("rpd", 25, 1, SOON)], writer=writer) for _ in range(12)]
        return sum(result.decisions[0].granted for result in receipts)

    assert sum(await asyncio.gather(*map(race, "abcd"))) == 25


async def test_a_refund_makes_room_for_a_call_in_the_same_batch_and_never_goes_below_nothing(store):
    await commit(store, [Reservation("tpm", 100, 100, SOON)])
    result = await commit(store, [Reservation("tpm", 100, 70, LATER)], spent={Bucket("tpm", SOON): -70})
    assert result.decisions == [Decision(True, [Level(100, SOON)])]
    await commit(store, spent={Bucket("tpm", SOON): -500, Bucket("unseen", SOON): -1})
    assert [await level(store, "tpm"), await level(store, "unseen")] == [Level(70, LATER), Level(0, 0)]


async def test_lost_counts_are_put_back_but_never_added_to_those_that_are_there(store):
    for _ in range(2):
        await commit(store, floors={Bucket("rpd", SOON): 7})
        await commit(store, [Reservation("tpd", 100, 1, SOON, known=40)])
    assert [await level(store, "rpd"), await level(store, "tpd")] == [Level(7, SOON), Level(42, SOON)]


def reserving(amount, forfeit=0, limit=100):
    return [Reservation("usd", limit, amount, SOON, forfeit=forfeit)]


async def test_reservations_take_room_apart_from_what_is_spent_and_each_process_sets_its_own(store):
    await commit(store, reserving(30), reserving(20), writer="other", spent={Bucket("usd", SOON): 10})
    result = await commit(store, reserving(41), reserving(25), reserving(16), reserving(15))
    assert result.decisions == [Decision(granted, [Level(10, SOON, 50)]) for granted in (False, True, False, True)]
    await commit(store, writer="other", reserved={"usd": Reserved(5, 0, SOON)})
    result = await commit(store, reserving(86), reserving(85), reserved={"usd": Reserved(0, 0, SOON)})
    assert result.decisions == [Decision(granted, [Level(10, SOON, 5)]) for granted in (False, True)]


async def test_reservations_that_are_not_renewed_lapse_and_their_forfeit_is_spent_once(store, monkeypatch):
    for module in (counters, redis_store):
        monkeypatch.setattr(module, "RESERVATION_SECONDS", -1)
    await commit(store, reserving(60, forfeit=7), reserving(40, forfeit=2), writer="dead")
    for _ in range(2):
        assert (await commit(store, reserving(0))).decisions == [Decision(True, [Level(9, SOON, 0)])]


async def test_a_store_says_when_it_had_lost_a_count_but_not_when_a_budget_is_new(store):
    assert (await store.commit(Commit("a", 1, NOW, changes=Changes(floors={Bucket("usd", SOON): 7})))).restored == 0
    asking = [Reservation("usd", 100, 1, SOON, known=9, forfeit=0)]
    results = [await commit(store, asking), await commit(store, asking, floors={Bucket("usd", SOON): 9})]
    assert [(result.restored, result.decisions[0].levels[0].total) for result in results] == [(1, 9), (0, 9)]


async def test_a_batch_sent_twice_counts_once(store):
    row = UsageRow(TODAY, "app", "p/m", "k")
    changes = Changes(spent={Bucket("rpd", SOON): 3}, usage={row: Totals(1, 7, 3, 0)})
    for _ in range(2):
        await store.commit(Commit("other", 1, time.time(), changes=changes, calls=[[Reservation("rpd", 9, 1, SOON)]]))
    assert await level(store, "rpd") == Level(4, SOON)
    assert await store.usage(range(TODAY, TODAY + 1)) == {row: Totals(1, 7, 3, 0)}


async def test_the_store_and_a_process_count_alike(store):
    """Each call has a bucket that expires in the past or the future."""
    model, chance, outcomes = Windows(), random.Random(3), Counter()
    for _ in range(120):
        limits = limits_of(f"k{chance.randrange(5)}", "m", {"rpm": 12, "tpm": 900, "rpd": 30}, "UTC")
        requests, tokens, now = chance.choice([1, 1, 4]), chance.choice([1, 40, 300]), time.time()
        spent_at = now - chance.choice([0, 20, 100])
        fits = model.shortfall(limits, CallSize(requests, tokens), now) is None
        debits = Windows().debit(limits, CallSize(requests, tokens), spent_at)
        reservations = [
            Reservation(debit.limit.window, debit.limit.amount, debit.amount, debit.expiry) for debit in debits
        ]
        assert (await commit(store, reservations)).decisions[0].granted == fits
        if fits:
            model.debit(limits, CallSize(requests, tokens), spent_at)
        outcomes[fits] += 1
    assert min(outcomes[True], outcomes[False]) > 20


async def test_the_higher_version_wins_in_any_order(store):
    best = entry("any|sort|é", 1925000000.123456, detail={"words": ['"quoted"']})
    for entries in (entry("any|sort|é", 1), best, entry("any|sort|é", 2), entry("past", 1, NOW - 1)):
        await commit(store, entries=entries)
    assert await store.entries() == list(best.values())


async def test_an_entry_reaches_another_process_once_and_in_order(connect):
    one, two = await connect(), await connect()
    start = (await commit(two)).position
    assert await two.position() == start
    kept, told_only = entry("kept", 2), entry("told only", 0, expires=0)
    for entries in (kept, entry("kept", 1), told_only):
        await commit(one, entries=entries)
    assert await two.position() != start
    result = await commit(two, since=start)
    assert result.feed == [*kept.values(), *told_only.values()]
    assert (await commit(two, since=result.position)).feed == []
    assert await two.entries() == list(kept.values())


async def test_a_process_that_has_missed_entries_is_told_so(store, monkeypatch):
    for module in (base, memory, tables, redis_store):
        monkeypatch.setattr(module, "MAX_FEED_ENTRIES", 2)
    first = await commit(store)
    await commit(store, entries=entry("a", 1) | entry("b", 1) | entry("c", 1))
    assert first.feed is None
    assert (await commit(store, since=first.position)).feed is None
    assert (await commit(store, since=Position("an earlier epoch", 3))).feed is None


async def test_usage_adds_up_by_day_and_a_full_day_stops_telling_keys_apart_and_then_models(store, monkeypatch):
    for module in (usage_totals, redis_store):
        monkeypatch.setattr(module, "MAX_USAGE_ROWS", 2)
    one, yesterday = Totals(1, 10**12, 3, 2, 4, 5, 10**15, 6, 7), UsageRow(TODAY - 1, "app", "p/a", "k1")
    for row in ("p/a k1", "p/b|c k1", "p/a k2", "p/d k1", "p/e k1", "p/f k2", "p/a k1", "p/a k3"):
        await commit(store, usage={UsageRow(TODAY, "app", *row.split()): one})
    await commit(store, usage={yesterday: one})
    today = {f"{row.model} {row.key}": totals for row, totals in (await store.usage(range(TODAY, TODAY + 1))).items()}
    two = one.plus(one)
    assert today == {"p/a k1": two, "p/b|c k1": one, "p/a other": two, "p/d other": one, "other other": two}
    assert await store.usage(range(TODAY - 5, TODAY)) == {yesterday: one}


def add_history(store, *segments, writer="me", serial=None, requests=100):
    changes, retention = Changes(history=list(segments)), Retention(requests, 3600)
    return store.commit(Commit(writer, serial or next(serials), time.time(), changes=changes, retention=retention))


async def test_every_writers_segments_are_numbered_in_one_history_and_a_repeat_adds_none(connect):
    one, other = await connect(), await connect()
    assert (await one.last_segment(), await one.segments(range(100))) == (0, {})
    await add_history(one, Segment('["é"]'.encode(), 3, NOW), Segment(b"b", 1, NOW))
    for _ in range(2):
        await add_history(other, Segment(b"b", 5, NOW), writer="other", serial=1)
    assert await one.last_segment() == 9
    assert await one.segments(range(100)) == {3: '["é"]'.encode(), 4: b"b", 9: b"b"}
    assert await other.segments(range(4, 9)) == {4: b"b"}


async def test_a_segment_goes_when_all_of_it_is_past_the_count_or_the_age(store):
    await add_history(store, Segment(b"old", 1, NOW - 3601), Segment(b"a", 4, NOW), Segment(b"b", 4, NOW))
    assert await store.segments(range(100)) == {5: b"a", 9: b"b"}
    await add_history(store, Segment(b"c", 1, NOW), requests=5)
    assert await store.segments(range(100)) == {9: b"b", 10: b"c"}


async def test_the_first_known_reference_names_the_owner(store):
    await commit(store, owners={"one": "key-1", "two": "key-2"})
    assert await store.owners(["unknown", "two", "one"]) == {"two": "key-2", "one": "key-1"}


async def test_a_writers_last_report_is_kept_for_a_while_after_it_lapses(store):
    posts = {"long gone": NOW - base.EXPIRED_REPORT_SECONDS - 1, "lapsed": NOW - 1, "here": SOON}
    for writer, until in posts.items():
        await store.post_report(writer, Posted({"old": True}, SOON))
        await store.post_report(writer, Posted({"name": writer}, until))
    assert await store.reports(NOW) == {name: Posted({"name": name}, posts[name]) for name in ("lapsed", "here")}


async def test_the_stores_time_does_not_follow_a_writers_clock_back(store):
    before = (await commit(store)).now
    after = (await store.commit(Commit("late", 1, time.time() - 3600))).now
    assert before <= after <= time.time() + 0.01
