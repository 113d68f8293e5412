"""Whose fault a failure is taken to be, whatever its status and words. On the virtual clock."""

import asyncio
import contextlib
from collections import Counter

import pytest

from rotator import RotatorError, Settings
from rotator.failures.policy import MAX_KEYS
from tests import clock
from tests.clock import virtual
from tests.world import World, ask, provider, refusal, services_for

STATUSES = [400, 401, 402, 403, 404, 409, 412, 418, 422, 451, 500, 503, 504]
NONSENSE = "The vorpal blade went snicker-snack"
PAID = {"keys": {"z": {"priority": 1}}}


def scripted(names, **section):
    """A world in which `world.broken[key]` refuses everything, and every key refuses the text "poison"."""

    async def upstream(key):
        fault = world.broken.get(key) or (world.poison if "poison" in world.asking else None)
        await asyncio.sleep(0.05)
        if fault == "hang":
            await asyncio.sleep(10_000)
        if fault:
            raise refusal(*fault)

    world = World(names, upstream, **section)
    world.broken, world.poison = {}, None
    return world


async def warmed(names, **section):
    world = scripted(names, **section)
    await world.crowd(1, len(names))
    world.calls.clear()
    return world


async def failure(asking):
    with pytest.raises(RotatorError) as raised:
        await asking
    return raised.value


def used(world):
    return Counter(key for _, key, _ in world.calls)


@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
@pytest.mark.parametrize("names", ["a", "abc"])
@pytest.mark.parametrize("status", STATUSES)
@virtual
async def test_a_request_that_every_key_refuses_fails_alone(status, names, warm):
    world = await warmed(names) if warm else scripted(names)
    world.poison = (status, None, NONSENSE)
    for _ in range(3):
        assert NONSENSE in str(await failure(world.ask(text="poison")))
    began = clock.now()
    assert {key for [key] in await world.crowd(9, 1)} <= set(names) and clock.now() - began < 0.3


@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
@pytest.mark.parametrize("status", STATUSES)
@virtual
async def test_a_broken_key_fails_nobody_and_is_soon_left_alone(status, warm):
    world = await warmed("ab") if warm else scripted("ab")
    world.broken["a"] = (status, 60, NONSENSE)
    asked = []
    for _ in range(200):
        asked.append(asyncio.create_task(world.ask()))
        await asyncio.sleep(0.04)
    assert set(await asyncio.gather(*asked)) == {"b"} and used(world)["a"] <= 5


@virtual
async def test_a_key_that_was_set_aside_for_failures_rejoins():
    world = await warmed("ab")
    world.broken["a"] = (500,)
    await world.crowd(1, 10)
    world.broken.clear()
    await asyncio.sleep(11)
    assert Counter(*await world.crowd(1, 10)) == {"a": 5, "b": 5}


@virtual
async def test_an_unrecognised_error_costs_two_calls_and_a_plain_one_one():
    world = await warmed("abcdef")
    for message, calls in ((NONSENSE, 2), ("Invalid value for 'temperature'", 1)):
        world.poison = (400, None, message)
        for _ in range(10):
            world.calls.clear()
            assert ((await failure(world.ask(text="poison"))).status, len(world.calls)) == (400, calls)
            await world.ask()


@virtual
async def test_a_key_that_calls_every_request_malformed_is_found_out():
    world = await warmed("ab")
    world.broken["a"] = (400, None, "Invalid value for 'messages'")
    outcomes = [(await asyncio.gather(world.ask(), return_exceptions=True))[0] for _ in range(40)]
    assert set(outcomes[4:]) == {"b"}


@virtual
async def test_every_key_is_tried_up_to_the_cap_even_with_no_retry_budget_left():
    names = [f"k{number}" for number in range(MAX_KEYS)]
    world = scripted(names)
    world.poison = (500,)
    await asyncio.gather(*(world.ask(text="poison") for _ in range(50)), return_exceptions=True)
    world.broken = dict.fromkeys(names[:-1], (500,))
    assert await world.ask() == names[-1]

    world = scripted([*names, "z"], **PAID)
    world.poison = (400, None, NONSENSE)
    await failure(world.ask(text="poison"))
    assert len(world.calls) == MAX_KEYS


@pytest.mark.parametrize("status", [400, 500])
@virtual
async def test_a_paid_key_serves_when_the_free_ones_cannot(status):
    world = scripted("abz", **PAID)
    world.broken = dict.fromkeys("ab", (status, None, NONSENSE))
    assert await world.crowd(1, 10) == [["z"] * 10]


@pytest.mark.parametrize(("names", "section"), [("az", PAID), ("abz", PAID | {"rotation": "sequential"})])
@virtual
async def test_one_passing_fault_neither_spends_a_paid_key_nor_moves_a_sequential_pool_on(names, section):
    faults = [refusal(500)]

    async def upstream(key):
        await asyncio.sleep(0.05)
        if faults:
            raise faults.pop()

    world = World(names, upstream, **section)
    assert await world.ask() != "z"
    assert await world.crowd(1, 3) == [["a"] * 3]


@virtual
async def test_a_hundred_calls_that_fail_together_are_all_answered():
    async def upstream(key):
        failing = len(world.calls) <= 100
        await asyncio.sleep(0.1)
        if failing:
            raise refusal(503)

    for names in ("a", "ab"):
        world = World(names, upstream)
        assert len(await world.crowd(100, 1)) == 100 and len(world.calls) == 200


@virtual
async def test_callers_with_no_retries_left_wait_for_an_outage_to_end():
    async def upstream(key):
        await asyncio.sleep(0.01)
        if world.elapsed < 2:
            raise refusal(503)

    world = World("ab", upstream)
    assert len(await world.crowd(100, 1)) == 100 and len(world.calls) < 335


@pytest.mark.parametrize(("names", "rpd"), [("a", 20), ("ab", 10), ("abcde", 4)])
@virtual
async def test_poison_cannot_spend_a_declared_quota(names, rpd):
    world = scripted(names, rpd=rpd, clients=["app"])
    world.poison = (500,)
    for _ in range(4):
        await failure(world.ask(text="poison", client="app"))
    assert len(world.calls) <= 13 and await world.ask()


@virtual
async def test_repeats_are_earned_by_success():
    world = scripted("a")
    world.poison, spent = (500,), []
    for successes in (0, 50):
        await asyncio.gather(*(world.ask(text="poison", max_wait=0.3) for _ in range(30)), return_exceptions=True)
        await world.crowd(successes, 1)
        world.calls.clear()
        await asyncio.gather(*(world.ask(text="poison", max_wait=0.3) for _ in range(30)), return_exceptions=True)
        spent.append(len(world.calls))
    assert spent[1] - spent[0] >= 9


@virtual
async def test_refusals_that_come_together_with_a_stated_wait_count_as_one():
    async def upstream(key):
        await asyncio.sleep(0.1)
        raise refusal(429, 0.2, "Rate limit")

    errors = await asyncio.gather(*(failure(world.ask(max_wait=0)) for world in [World("a", upstream)] * 50))
    assert max(error.retry_after for error in errors) < 0.5


@virtual
async def test_a_crowd_that_fails_together_sets_a_key_aside_once_and_each_later_failure_doubles_the_time():
    world = scripted("a")
    world.broken["a"], lengths = (401, None, "Incorrect API key provided"), []
    for callers in (50, 1, 1, 1):
        await asyncio.gather(*(failure(world.ask()) for _ in range(callers)))
        [cooldown] = world.pool.state.health.of(world.pool.snapshot.providers["p"].keys[0])
        lengths.append(round((cooldown.until - clock.now()) / 60))
        await asyncio.sleep(cooldown.until - clock.now() + 0.01)
    assert lengths == [5, 10, 20, 20]


@virtual
async def test_what_one_client_draws_from_one_key_does_not_rest_it_for_others():
    async def upstream(key):
        if key == "a" and world.asking == "poison":
            raise refusal(403, None, NONSENSE)

    world = World("ab", upstream, clients=["ann", "mallory"])
    await world.crowd(1, 2, client="ann")
    await world.crowd(1, 20, client="mallory", text="poison")
    assert Counter(*await world.crowd(1, 10, client="ann")) == {"a": 5, "b": 5}


@virtual
async def test_a_pool_that_is_truly_out_of_credit_is_seldom_asked():
    world = scripted("abc")
    world.broken = dict.fromkeys("abc", (402, None, NONSENSE))
    errors = [await failure(world.ask()) for _ in range(50)]
    assert {error.code for error in errors} == {"no_usable_key"} and len(world.calls) <= 10


async def gives_up(asking, seconds):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await asking


@virtual
async def test_new_requests_avoid_a_key_whose_calls_hang():
    world = await warmed("ab")
    world.broken["a"], asked = "hang", []
    for _ in range(100):
        asked.append(asyncio.create_task(world.ask()))
        await asyncio.sleep(0.25)
    assert used(world)["a"] <= 5 and all(task.done() for task in asked)  # hedges have answered those
    assert set(await asyncio.gather(*asked)) == {"b"}


@virtual
async def test_slow_calls_on_every_key_hold_nobody_back():
    world = await warmed("ab")
    world.poison = "hang"
    slow = [asyncio.create_task(world.ask(text="poison")) for _ in range(6)]
    await asyncio.sleep(20)
    assert await gives_up(world.ask(), 0.2) and not any(task.done() for task in slow)


class Alias:
    """`x` is `p/m`, with the keys a and b, and then `q/m`, with the key f."""

    def __init__(self, first):
        self.first, self.calls = first, []
        settings = Settings(providers={"p": provider("ab"), "q": provider("f")}, aliases={"x": ["p/m", "q/m"]})
        self.services = services_for(settings, self._answer)

    async def _answer(self, request, target, key):
        if key.secret != "f":
            self.calls.append(clock.now())
            await self.first()

    def ask(self):
        return ask(self.services, "x")


def refusing(*how, **fields):
    async def first():
        raise refusal(*how, **fields)

    return first


@virtual
async def test_when_callers_give_up_on_a_target_the_next_ones_go_round_it():
    alias = Alias(lambda: asyncio.sleep(10_000))
    assert [await gives_up(alias.ask(), 5) for _ in range(12)] == [None] * 2 + ["f"] * 10


@pytest.mark.parametrize(
    "first",
    [
        refusing(400, None, "The model `m` has been decommissioned", code="model_decommissioned"),
        refusing(400, None, "Too long", code="context_length_exceeded"),
        refusing(400, None, "This model does not support image input"),
        refusing(413, None, "Request too large for m on tokens per minute (TPM)"),
        refusing(404, None, NONSENSE),
        refusing(400, None, NONSENSE),
    ],
)
@virtual
async def test_an_alias_moves_on_when_a_target_cannot_serve(first):
    assert await Alias(first).ask() == "f"


@pytest.mark.parametrize(
    "first",
    [
        refusing(400, None, "No", code="content_policy_violation"),
        refusing(403, None, "Content violates usage guidelines. Failed check: X"),
        refusing(400, None, "Invalid type for 'messages[0].content'", param="messages[0].content"),
    ],
)
@virtual
async def test_a_refusal_on_policy_or_of_a_malformed_request_is_returned(first):
    alias = Alias(first)
    assert (await failure(alias.ask())).status in (400, 403) and len(alias.calls) == 1


@virtual
async def test_probes_of_an_outage_come_at_doubling_intervals():
    alias = Alias(refusing(503))
    for _ in range(1000):
        assert await alias.ask() == "f"
        await asyncio.sleep(0.1)
    gaps = [round(later - earlier) for earlier, later in zip(alias.calls, alias.calls[1:], strict=False)]
    assert [gap for gap in gaps if gap] == [2, 4, 8, 16, 30, 30]
