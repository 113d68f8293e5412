"""Backing off after refusals, and holding back the sizes that a token limit has no room for."""

from math import inf

import pytest

from rotator.failures.demand import Room
from rotator.failures.rules import Kind
from rotator.pool.ratelimit import backoff_limiter
from rotator.pool.ratelimit.backoff_limiter import BackoffLimiter
from rotator.pool.ratelimit.sizes import MAX_HOLDS, SizeHolds
from tests.rules.support import error, sample

OUT_OF_TOKENS = {"kind": Kind.RATE, "unit": "tokens"}


def refused(times, *, is_answering=False):
    limiter = BackoffLimiter(is_answering)
    for time in range(times):
        limiter.on_result(sample(time, refused=True), {})
    return limiter


def waits(limiter, *sizes):
    return [limiter.free_at(1, size, 100) - 100 for size in sizes]


@pytest.mark.parametrize(("jitter", "factor"), [(min, 1), (max, 1.25)])
def test_each_refusal_doubles_the_cooldown_and_a_key_that_answers_begins_lower(monkeypatch, jitter, factor):
    monkeypatch.setattr(backoff_limiter.random, "uniform", jitter)
    assert [refused(times).cooldown_seconds(None) / factor for times in (1, 2, 3, 9)] == [1, 2, 4, 64]
    limiter = refused(3)
    limiter.on_result(sample(0), {})
    limiter.on_result(sample(1, refused=True), {})
    assert limiter.cooldown_seconds(None) == refused(1, is_answering=True).cooldown_seconds(None) == 0.125 * factor


def test_a_stated_wait_is_kept_but_one_of_nothing_cannot_make_a_spin():
    assert [refused(times).cooldown_seconds(wait) for times, wait in ((9, 7), (1, 0), (2, 0), (9, 0))] == [
        7,
        0.05,
        0.1,
        3.2,
    ]


def test_calls_that_were_refused_together_count_once():
    limiter = BackoffLimiter(False)
    for sent in (1, 1.5, 2, 2.1):
        limiter.on_result(sample(sent, refused=True, took=1), {})
    assert limiter.refusals == 2


def test_a_token_limit_holds_back_calls_as_large_and_lets_smaller_ones_go():
    limiter = refused(1)
    assert limiter.hold_size(1000, error(**OUT_OF_TOKENS, wait=500), 100)
    assert waits(limiter, 999, 1000) == [-inf, 120]
    assert [limiter.room(sample(0, tokens), 100) for tokens in (1, 700)] == [Room(tokens=500), Room(tokens=700)]


def test_the_size_that_may_go_is_what_the_reply_says_or_else_halves_with_each_refusal():
    stated, guessed = refused(1), refused(3)
    stated.hold_size(1000, error(**OUT_OF_TOKENS, wait=90, room=998), 100)
    guessed.hold_size(2048, error(**OUT_OF_TOKENS, wait=5), 100)
    assert (waits(stated, 998, 999, 1000), waits(guessed, 511, 512)) == ([-inf, 60, 90], [-inf, 5])


@pytest.mark.parametrize(
    ("size", "unit", "is_held"), [(257, "tokens", True), (256, "tokens", False), (999, None, False)]
)
def test_a_limit_with_no_room_even_for_a_small_call_holds_no_size(size, unit, is_held):
    limiter = refused(1)
    assert limiter.hold_size(size, error(Kind.RATE, unit=unit), 100) == is_held
    assert waits(limiter, size) == [1 if is_held else -inf]


@pytest.mark.parametrize(("size", "wait"), [(257, inf), (256, -inf)])
def test_a_size_above_the_whole_limit_is_turned_away_for_a_minute_unless_it_is_small(size, wait):
    limiter = refused(1)
    assert limiter.hold_size(size, error(Kind.OVER_TOKEN_LIMIT), 41)
    assert waits(limiter, size - 1, size) == [-inf, wait] and limiter.free_at(1, size, 101) == -inf
    assert [limiter.room(sample(0), now).tokens for now in (100, 101)] == [128.5 if wait == inf else inf, inf]


def test_with_no_stated_wait_a_hold_doubles_until_a_call_as_large_is_answered():
    limiter, now, lengths = refused(1), 0, []
    for answered in (None, None, 999, None, None, None, None, 1000, None):
        if answered:
            limiter.on_result(sample(now, answered), {})
        limiter.hold_size(1000, error(**OUT_OF_TOKENS), now)
        lengths.append(limiter.free_at(1, 1000, now) - now)
        now += lengths[-1]
    assert lengths == [1, 2, 4, 8, 16, 32, 60, 1, 2]


def test_a_refusal_during_a_hold_neither_doubles_nor_shortens_it():
    holds = SizeHolds()
    holds.hold(500, 50, 0)
    holds.hold(500, None, 1)
    assert (holds.free_at(500, 1), holds.room(49), holds.room(50)) == (50, 250, inf)
    holds.hold(900, None, 50)
    assert (holds.free_at(900, 50), holds.free_at(500, 50)) == (51, -inf)


def test_only_the_smallest_sizes_are_kept():
    holds = SizeHolds()
    for size in range(1, MAX_HOLDS + 2):
        holds.hold(size, size, 0)
    assert holds.free_at(99, 0) == MAX_HOLDS
