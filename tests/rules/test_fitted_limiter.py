"""Keeping to a fitted rule, and testing it. The fit itself is given."""

from math import inf

import pytest

from rotator.failures.demand import Room
from rotator.pool.ratelimit import fitted
from rotator.pool.ratelimit.fit import Fit
from rotator.pool.ratelimit.fitted import FREE_RUN, FittedLimiter, ProbeSchedule
from rotator.pool.ratelimit.history import CallHistory
from rotator.pool.ratelimit.rules import BucketRule, ConcurrencyRule, WindowRule
from tests.rules.support import sample

TWO_IN_TEN = WindowRule("requests", 2, 10, None, False, 0)
FOUR_IN_TEN = WindowRule("requests", 4, 10, None, False, 0)
TOKENS = WindowRule("tokens", 1000, 10, None, False, 0)
EVEN = BucketRule("requests", 1, 0.25, 0)  # one every 4 s
TWO_AT_ONCE = ConcurrencyRule("requests", 2, 4)


class Limiter(FittedLimiter):
    """It has held its rule since the time 50, and its term ends at `ends`."""

    def __init__(self, rule, *sent, ends=1000, **schedule):
        self.history = CallHistory(map(sample, sent))
        self.history.lag = 0.5
        super().__init__(self.history, "the unit", ProbeSchedule(50, ends, **schedule), rule)

    def send(self, sent, tokens=1, **fields):
        self.on_sent(call := sample(sent, tokens, took=0, **fields))
        self.history.add(call)
        self.on_result(call, {})
        return call

    async def refuse(self, sent, tokens=1, *, is_proven=True, **fields):
        refusal = self.send(sent, tokens, refused=True, **fields)
        await self.learn(refusal, sent, is_proven=is_proven)
        return refusal


@pytest.fixture
def fits(monkeypatch):
    """Sets what the next fits find. Returns the rules from before each fit that is made."""

    def finding(rule, *, is_exact=True):
        def best_fit(history, unit, before, now):
            assert unit == "the unit" and history.calls[-1].sent <= now
            asked.append(before)
            return rule and Fit(0, 0, rule, is_exact)

        asked = []
        monkeypatch.setattr(fitted, "best_fit", best_fit)
        return asked

    return finding


@pytest.mark.parametrize(
    ("rule", "free_at", "rooms", "said"),
    [
        (WindowRule("tokens", 8, 10, None, False, 0.5), [-inf, 111.5, 113.5], [2, 5], "8 tokens in 10 s"),
        (WindowRule("tokens", 8, 10, 2, False, 0), [-inf, 102, 112], [5, 8], "8 tokens in 10 s"),
        (WindowRule("tokens", 8, 10, None, True, 0), [111, 113, 114], [-1, 2], "8 tokens in 10 s"),
        (BucketRule("tokens", 8, 0.5, 0.25), [101.25, 105.25, 113.25], [4, 7.5], "30 tokens a minute, in bursts of 8"),
    ],
    ids=["sliding", "fixed", "refusals count", "bucket"],
)
def test_a_rule_bears_the_load_of_its_history(rule, free_at, rooms, said):
    rule = rule.loaded(CallHistory([sample(101, 3), sample(102, 3, late=1), sample(104, 3, refused=True)]))
    assert [rule.free_at(amount) for amount in (2, 4, 99)] == free_at
    assert ([rule.room(now) for now in (105, 112)], rule.describe()) == (rooms, said)


def test_a_bucket_is_never_more_than_full_and_drains_from_when_a_call_really_left():
    limiter = Limiter(EVEN)
    assert limiter.rule.room(100) == 1 and (EVEN.longest_wait(2), TWO_IN_TEN.longest_wait(1)) == (8, 10)
    call = limiter.send(100)
    call.late = 1
    limiter.on_departed(call)
    assert limiter.free_at(1, 1, 101) == 105


def test_a_cap_on_calls_waits_for_one_to_end():
    limiter = Limiter(TWO_AT_ONCE, not_before=100)
    first = limiter.send(100)
    assert [limiter.has_room(calls, 1, 100) for calls in (1, 2)] == [True, False] and limiter.free_at(1, 1, 0) == 100
    limiter.send(100)
    assert (limiter.free_at(1, 1, 100), limiter.room(first, 100)) == (1000, Room())
    assert [limiter.waits_for_an_end(now) for now in (99, 100)] == [False, True]
    assert not Limiter(EVEN).waits_for_an_end(100) and limiter.rule.describe() == "2 at once"


def test_a_call_is_charged_in_the_rules_unit_and_can_grow_or_be_withdrawn():
    limiter = Limiter(TOKENS)
    call = limiter.send(100, 600)
    assert [limiter.has_room(9999, tokens, 100) for tokens in (400, 401)] == [True, False]
    assert limiter.room(call, 100) == Room(tokens=1000) and Limiter(None).room(call, 100) == Room()
    for growth in (1, -50, 500):
        limiter.grow(7, growth, 102)
    assert (limiter.rule.room(102), limiter.room(call, 102)) == (-101, Room(tokens=600))
    assert [limiter.free_at(1, tokens, 102) for tokens in (499, 500)] == [110, 112]
    limiter.history.remove(call)
    limiter.withdraw(call)
    assert limiter.rule.room(102) == 1000 and Limiter(None).has_room(9, 9, 0)


def test_a_rule_on_requests_does_not_count_tokens():
    limiter = Limiter(FOUR_IN_TEN, 100)
    limiter.grow(2, 900, 100)
    assert [limiter.has_room(requests, 900, 100) for requests in (1, 2)] == [True, False]


def test_a_call_goes_when_the_rule_the_end_of_its_term_or_a_promise_allows_but_not_during_a_pause():
    schedules = [{}, {"ends": 105}, {"promised_at": 103}, {"promised_at": 103, "not_before": 120}]
    assert [Limiter(TWO_IN_TEN, 100, 101, **one).free_at(1, 1, 102) for one in schedules] == [110, 105, 103, 120]


def test_even_spacing_is_tested_by_halving_the_gap():
    limiter, times = Limiter(EVEN, 100, ends=100), [100]
    for _ in range(3):
        times.append(limiter.send(limiter.free_at(1, 1, 0)).sent)
    assert times == [100, 102, 103, 103.5]
    assert Limiter(EVEN, 100, ends=51).free_at(1, 1, 0) == 101
    assert Limiter(TWO_IN_TEN, 100, 101, ends=90).free_at(1, 1, 0) == 90
    assert Limiter(None).free_at(1, 1, 0) == 0


def test_calls_beyond_the_rule_are_its_tests_and_a_long_run_of_them_ends_it():
    limiter = Limiter(TWO_IN_TEN, 100, ends=102)
    calls = [limiter.send(time) for time in (101, 101.5, *[102] * FREE_RUN)]
    assert [(call.is_test, call.is_early_test) for call in calls[1:6]] == [
        (False, False),
        *[(True, True)] * 3,
        (True, False),
    ]
    assert not limiter.is_over
    last = limiter.send(103)
    assert limiter.is_over
    limiter.withdraw(last)
    assert limiter.beyond == calls[2:]
    assert not Limiter(TWO_IN_TEN, 100, 101, ends=0).send(110).is_test
    assert not (free := Limiter(None)).send(100).is_test and free.beyond


@pytest.mark.parametrize(
    ("sent", "tokens", "expected"),
    [
        (102.9, 1, (1000, 103)),
        (103, 1, (103, inf)),
        (107.5, 1, (1000, inf)),
        (110, 499, (1000, 103)),
        (110, 500, (1000, inf)),
    ],
    ids=["early", "far beyond the rule", "a little beyond it", "small, within it", "as large, within it"],
)
def test_a_promise_is_used_once_and_one_that_contradicts_the_rule_ends_its_term(sent, tokens, expected):
    limiter = Limiter(TWO_IN_TEN, 100, 101, promised_at=103, promised_tokens=500)
    limiter.send(sent, tokens)
    assert (limiter.schedule.ends, limiter.schedule.promised_at) == expected


async def test_a_refit_is_due_after_ever_more_calls_of_this_process(fits):
    limiter, due = Limiter(TOKENS), []
    fits(TOKENS)
    limiter.send(99, replica="other")
    for time in range(100, 108):
        limiter.send(time)
        due.append(limiter.refit_at)
        await limiter.refit(time)
    assert due == [100.5, inf, 102.5, inf, inf, inf, 106.5, inf]


@pytest.mark.parametrize(
    ("found", "sent", "ends", "is_adopted"),
    [
        (FOUR_IN_TEN, [], 1000, True),
        (None, [], 1000, True),
        (WindowRule("tokens", 1, 10, None, False, 0), [], 1000, True),
        (WindowRule("requests", 2.04, 10, None, False, 0), [], 1000, False),
        (TWO_IN_TEN, [109], 1000, True),
        (FOUR_IN_TEN, [109], 110, False),
    ],
    ids=["faster", "none", "another unit", "hardly faster", "a promise was kept", "it is being tested"],
)
async def test_a_refit_adopts_only_a_rule_that_gains(fits, found, sent, ends, is_adopted):
    limiter, _ = Limiter(TWO_IN_TEN, 100, 101, ends=ends, promised_at=109), fits(found)
    for time in sent:
        limiter.send(time)
    assert await limiter.refit(110) == is_adopted
    assert (limiter.rule and limiter.rule.limit) == ((found and found.limit) if is_adopted else 2)


async def test_no_refit_passes_over_a_refusal_that_is_still_to_be_learned_from(fits):
    limiter, _ = Limiter(TWO_IN_TEN), fits(FOUR_IN_TEN)
    limiter.send(100, refused=True)
    assert not await limiter.refit(101) and not await Limiter(None).refit(101)


@pytest.mark.parametrize(
    ("held_since", "wait", "term"),
    [(101.9, 0, 0.5), (98, 0, 6), (98, 2, 20), (-900, 0, 200), (-900, 6, 240), (-900, 9, 300)],
)
async def test_a_refusal_that_the_rule_predicted_earns_it_a_longer_term_with_no_fit(fits, held_since, wait, term):
    limiter, asked = Limiter(TWO_IN_TEN, 100, 101), fits(None)
    limiter.schedule = ProbeSchedule(held_since, 102)
    refusal = await limiter.refuse(102, wait=wait)
    assert limiter.schedule == (held_since, 102 + term, 0, inf, 0) and not asked and not refusal.is_misfit
    assert (limiter.rule.room(102), limiter.beyond, limiter.refusal, limiter.refit_at) == (0, [], None, inf)


@pytest.mark.parametrize(("wait", "ends"), [(0, 103), (2, 112)])
async def test_until_a_limiter_is_proven_its_rule_is_tested_again_soon(wait, ends):
    limiter = Limiter(TWO_IN_TEN, 100, 101, ends=102, not_before=999)
    await limiter.refuse(102, wait=wait, is_proven=False)
    assert limiter.schedule == (50, ends, ends, inf, 0)


@pytest.mark.parametrize(("taken", "held_since"), [(2, 50), (3, 90.5)])
async def test_a_rule_that_was_outgrown_is_replaced_and_loses_most_of_its_standing(fits, taken, held_since):
    limiter, asked = Limiter(TWO_IN_TEN, 100, 101, ends=102), fits(FOUR_IN_TEN, is_exact=False)
    for _ in range(taken):
        limiter.send(103)
    refusal = await limiter.refuse(104)
    assert (limiter.rule.limit, [before.limit for before in asked], refusal.is_misfit) == (4, [2], True)
    assert limiter.schedule[:2] == (held_since, 104 + 1.5 * (104 - held_since))


async def test_only_a_test_can_show_that_no_rule_is_needed(fits):
    fits(None)
    within, beyond = Limiter(FOUR_IN_TEN, 100), Limiter(TWO_IN_TEN, 100, 101, ends=102)
    assert (await within.refuse(104, wait=2)).is_misfit
    assert within.rule.limit == 4 and within.schedule == (50, 106, 0, 106, 0)
    beyond.send(103)
    await beyond.refuse(104)
    assert beyond.rule is None and beyond.schedule.ends == 114


@pytest.mark.parametrize(("found", "ends"), [(TWO_IN_TEN, 185), (FOUR_IN_TEN, 1000)], ids=["explained", "not"])
async def test_a_refusal_that_a_new_rule_explains_begins_its_term_and_the_stated_wait_is_a_promise(fits, found, ends):
    limiter, _ = Limiter(FOUR_IN_TEN, 100, 101), fits(found)
    refusal = await limiter.refuse(104, 700, wait=90, by_size=True)
    assert limiter.schedule == (50, ends, 0, 194, 700) and not refusal.is_misfit


@pytest.mark.parametrize(
    ("found", "last", "expected"),
    [
        (TWO_IN_TEN, 104.5, (162, 105)),
        (TWO_IN_TEN, 108, (162, 109)),
        (FOUR_IN_TEN, 108, (162, 112)),
        (FOUR_IN_TEN, 150, (162, 162)),
        (FOUR_IN_TEN, 200, (300, 260)),
        (TWO_AT_ONCE, 108, (188, 0)),
    ],
)
async def test_refusals_in_a_row_pause_for_as_long_again_but_a_shut_window_is_tried_after_a_minute(
    fits, found, last, expected
):
    limiter, _ = Limiter(FOUR_IN_TEN, 100, 101), fits(found, is_exact=False)
    limiter.send(104, refused=True)
    refusal = await limiter.refuse(last, wait=1)
    assert limiter.schedule[1:4] == pytest.approx((*expected, inf)) and not refusal.is_misfit
