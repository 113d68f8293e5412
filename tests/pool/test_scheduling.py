"""The pool and the retry loop on a virtual clock, against a provider that is only a function."""

import asyncio
import random
from collections import Counter, defaultdict

import pytest

from rotator import RateLimitError, RotatorError
from rotator.pool.pool import MAX_UPSTREAMS
from tests import clock
from tests.clock import virtual
from tests.pool.saturation import MIN_YIELD
from tests.world import World, refusal


@pytest.mark.parametrize("seed", range(10))
@virtual
async def test_through_faults_and_cancellations_limits_hold_and_nothing_is_left_behind(seed):
    chance, busy, most_busy = random.Random(seed), Counter(), Counter()

    async def upstream(key):
        busy[key] += 1
        most_busy[key] = max(most_busy[key], busy[key])
        try:
            await asyncio.sleep(chance.choice([0, 0.01, 1, 5]))
        finally:
            busy[key] -= 1
        if (luck := chance.random()) < 0.15:
            raise refusal(429, chance.choice([None, 1, 20])) if luck < 0.1 else refusal(chance.choice([400, 500]))

    world = World("abc", upstream, rpm=12, rpd=45, concurrency=2)
    tasks, loop = [], asyncio.get_running_loop()
    for _ in range(300):
        tasks.append(asyncio.create_task(world.ask(model=chance.choice("mmn"))))
        if chance.random() < 0.3:
            # The same delays as the upstream's, so that a cancellation often meets a hand-over.
            loop.call_later(chance.choice([0, 0.01, 1, 5]), tasks[-1].cancel)
        await asyncio.sleep(chance.choice([0, 0, 0.01, 1, 4]))
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)

    assert all(isinstance(outcome, str | RotatorError | asyncio.CancelledError) for outcome in outcomes)
    assert sum(isinstance(outcome, str) for outcome in outcomes) > 100
    assert max(most_busy.values()) == 2
    assert (world.pool.state.in_flight.total(), world.pool.waiting) == (0, 0)
    assert not world.pool._queues


@pytest.mark.parametrize("seed", range(10))
@virtual
async def test_no_minute_holds_more_than_the_declared_limits(seed):
    chance, world, tasks = random.Random(seed), World("ab", rpm=10, tpm=2000), []
    for _ in range(200):
        tasks.append(asyncio.create_task(world.ask(chance.choice([1, 50, 900]), max_wait=3000)))
        await asyncio.sleep(chance.expovariate(0.5))
    await asyncio.gather(*tasks)
    for start, key, _ in world.calls:
        minute = [tokens for at, other, tokens in world.calls if other == key and start <= at <= start + 60]
        assert len(minute) <= 10 and sum(minute) <= 2000


@virtual
async def test_callers_are_served_in_arrival_order_and_a_retry_keeps_its_place():
    faults = [refusal(429, 2)]

    async def upstream(key):
        await asyncio.sleep(0.1)
        if faults:
            raise faults.pop()

    world = World("a", upstream, concurrency=1)
    await asyncio.gather(*(world.ask(tokens) for tokens in range(1, 9)))
    assert [tokens for *_, tokens in world.calls] == [1, *range(1, 9)]


@virtual
async def test_a_wait_that_cannot_end_in_time_is_refused_at_once_with_the_true_time():
    world = World("a", rpm=1)
    await world.ask()
    with pytest.raises(RateLimitError) as raised:
        await world.ask()
    assert world.elapsed < 0.2 and 60 < raised.value.retry_after <= 61
    await asyncio.sleep(raised.value.retry_after)
    assert await world.ask(max_wait=0) == "a"


@virtual
async def test_the_queue_is_bounded():
    world = World("a", max_waiting=3, concurrency=1)
    outcomes = await asyncio.gather(*(world.ask() for _ in range(6)), return_exceptions=True)
    assert [getattr(outcome, "code", outcome) for outcome in outcomes] == ["a"] * 4 + ["queue_full"] * 2


@virtual
async def test_an_undeclared_limit_is_learned_from_refusals():
    taken = defaultdict(list)

    async def upstream(key):
        await asyncio.sleep(0.002)
        recent = taken[key] = [at for at in taken[key] if at > clock.now() - 2]
        if len(recent) >= 5:
            raise refusal(429, 2)
        recent.append(clock.now())

    world = World("abcd", upstream)
    await world.crowd(15, 8)
    assert world.elapsed < 10 / MIN_YIELD and len(world.calls) <= 120 + 48


@virtual
async def test_an_undeclared_limit_is_learned_from_headers_with_no_refusal():
    taken = Counter()

    async def upstream(key):
        window, into = divmod(clock.now(), 5)
        taken[key, window] += 1
        headers = {"limit": 4, "remaining": 4 - taken[key, window], "reset": f"{5 - into + 0.001:.3f}s"}
        return {f"x-ratelimit-{name}-requests": str(value) for name, value in headers.items()}

    await World("ab", upstream).crowd(1, 50)
    assert max(taken.values()) == 4


@virtual
async def test_refusals_that_come_together_are_one_strike_and_later_ones_double():
    async def upstream(key):
        await asyncio.sleep(0.1)
        raise refusal(429)

    world, waits = World("a", upstream), []
    for callers in (50, 1, 1):
        errors = await asyncio.gather(*(world.ask(max_wait=0) for _ in range(callers)), return_exceptions=True)
        waits.append(max(error.retry_after for error in errors))
        await asyncio.sleep(waits[-1] + 0.01)
    assert [int(wait // least) for wait, least in zip(waits, (1, 2, 4), strict=True)] == [1, 1, 1]


@virtual
async def test_a_late_success_does_not_clear_a_cooldown():
    async def upstream(key):
        if len(world.calls) == 2:
            raise refusal(429, 100)
        await asyncio.sleep(5)

    world = World("a", upstream)
    assert (await asyncio.gather(world.ask(), world.ask(), return_exceptions=True))[0] == "a"
    with pytest.raises(RateLimitError):
        await world.ask()


@virtual
async def test_a_set_aside_key_gets_one_probe_not_a_crowd():
    async def upstream(key):
        await asyncio.sleep(0.1)
        if key == "a":
            raise refusal(402)

    world = World("ab", upstream)
    await world.ask()
    await asyncio.sleep(301)
    await world.crowd(20, 1)
    assert Counter(key for _, key, _ in world.calls) == {"a": 2, "b": 21}


@virtual
async def test_five_seconds_of_outage_retire_no_key_and_fail_no_lone_caller():
    async def upstream(key):
        if world.elapsed < 5:
            raise refusal(503)

    world = World("ab", upstream)
    await world.ask()
    assert {await world.ask(max_wait=0) for _ in range(2)} == {"a", "b"}


@virtual
async def test_retries_cannot_swell_an_outage():
    async def upstream(key):
        raise refusal(500)

    world = World("abc", upstream)
    await asyncio.gather(*(world.ask() for _ in range(200)), return_exceptions=True)
    assert 600 < len(world.calls) <= 640  # each key once, and the budget of repeats


@virtual
async def test_free_keys_go_before_paid_and_a_group_shares_its_quota():
    world = World("abc", rpd=3, keys={"a": {"priority": 1}, "b": {"group": "g"}, "c": {"group": "g"}})
    assert await world.crowd(1, 6) == [list("bcbaaa")]


@virtual
async def test_the_most_specific_limit_wins():
    world = World("ab", rpd=1, models={"big-*": {"rpd": 2}}, keys={"b": {"rpd": 4}})
    for model, expected in (("m", {"a": 1, "b": 4}), ("big-1", {"a": 2, "b": 4})):
        outcomes = await asyncio.gather(*(world.ask(model=model) for _ in range(9)), return_exceptions=True)
        assert Counter(key for key in outcomes if isinstance(key, str)) == expected


@pytest.mark.parametrize(
    ("section", "served"),
    [
        ({"keys": {"b": {"rpm": 1}}}, "abaaa"),
        ({"rpm": 1, "keys": {"a": {"rpm": 0}}}, "abaaa"),
        ({"rotation": "sequential", "models": {"m*": {"rpm": 3}}}, "aaabb"),
        ({"rotation": "sequential", "models": {"other": {"rpm": 3}}}, "aaaaa"),
        ({"rotation": "sequential", "rpm": 1, "models": {"m": {"rpm": 2}}, "keys": {"b": {"rpm": 3}}}, "aabbb"),
    ],
)
@virtual
async def test_a_limit_binds_only_the_keys_and_models_it_is_declared_for(section, served):
    world = World("ab", **section)
    assert "".join([await world.ask(max_wait=0) for _ in served]) == served


@virtual
async def test_each_silent_call_times_out_on_its_own_time():
    world = World("a", lambda key: asyncio.sleep(10_000))

    async def ended(delay):
        await asyncio.sleep(delay)
        with pytest.raises(RotatorError, match="No output within 600 s"):
            await world.ask()
        return round(world.elapsed)

    assert await asyncio.gather(ended(0), ended(100)) == [1200, 1300]  # each is tried twice


@virtual
async def test_a_sweep_forgets_what_is_over_and_nothing_else():
    async def upstream(key):
        raise refusal(429, {"a": 5, "b": 9000}[key])

    world = World("ab", upstream, rpm=5)
    with pytest.raises(RateLimitError):
        await world.ask(max_wait=0)
    await asyncio.sleep(4000)
    state = world.pool.state
    state.sweep()
    assert [len(list(state.health.of(key))) for _, key in world.pool.snapshot.keys.values()] == [0, 1]
    assert not state.windows.by_name


@virtual
async def test_state_for_models_is_bounded():
    world = World("a")
    for number in range(MAX_UPSTREAMS + 50):
        await world.ask(model=f"m{number}")
    assert len(world.pool.upstreams) == MAX_UPSTREAMS
