"""Counting down what rate-limit headers say is left."""

from math import inf

import pytest

from rotator.failures.demand import Room
from rotator.pool.ratelimit.headers import HeaderLimiter, HeaderState
from tests.rules.support import sample

NOW = 1_925_000_000.0  # 2031-01-01 02:13:20 UTC


def stating(left, reset="30s", limit=10, unit="requests"):
    headers = {"remaining": left, "reset": reset, "limit": limit}
    return {f"x-ratelimit-{name}-{unit}": str(value) for name, value in headers.items() if value is not None}


def send(limiter, sent, tokens=1, **fields):
    limiter.on_sent(call := sample(sent, tokens, **{"took": 0} | fields))
    return call


def told(*answers, **fields):
    """A limiter whose calls, sent at these times, were answered with these headers."""
    limiter = HeaderLimiter()
    for sent, headers in answers:
        limiter.on_result(send(limiter, sent, **fields), headers)
    return limiter


def left(limiter):
    [state] = limiter.by_header.values()
    return state.left


def test_what_is_left_is_counted_down_and_then_the_key_waits_for_the_reset():
    limiter = told((100, stating(2) | stating(900, "40s", 1000, "tokens")))
    assert [limiter.free_at(*size, 100) for size in ((2, 900), (3, 900), (2, 901))] == [-inf, 130, 140]
    call = send(limiter, 101, 300)
    assert [limiter.free_at(*size, 101) for size in ((1, 600), (2, 1), (1, 601))] == [-inf, 130, 140]
    assert [limiter.room(call, now) for now in (101, 130)] == [Room(2, 900), Room(11, 900)]
    assert limiter.last_until() == 140 and HeaderLimiter().last_until() == -inf
    assert limiter.describe(130) == [{"name": "tokens", "limit": 1000, "left": 600, "learned": True}]


def test_nothing_is_shown_or_offered_below_zero():
    limiter = told((100, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": "9"}))
    call = send(limiter, 101)
    assert limiter.describe(101) == [{"name": "requests", "limit": 0, "left": 0, "learned": True}]
    assert [limiter.room(call, now) for now in (101, 109)] == [Room(requests=1), Room()]


def test_after_the_reset_the_whole_limit_is_counted_down():
    limiter = told((100, stating(0, limit=2)))
    send(limiter, 130)
    send(limiter, 131)
    assert limiter.stated_free_at(1, 1) == 160


def test_a_far_reset_holds_the_key_for_two_minutes_at_most():
    limiter = told((100, stating(0, "1h")))
    assert (limiter.free_at(1, 1, 100), limiter.stated_free_at(1, 1)) == (220, 3700)


@pytest.mark.parametrize(
    ("headers", "free_at"),
    [
        (stating(0, None), 1.05),
        ({"x-ratelimit-remaining-req-minute": "0"}, 60.05),
        (stating(0, "1m30.500s"), 90.55),
        (stating(0, "7.0000000"), 7.05),
        (stating(0, "1925000020"), 20),
        (stating(0, "2031-01-01T02:14:20Z") | {"date": "Wed, 01 Jan 2031 02:14:00 GMT"}, 23),
        (stating(0, "0s"), -inf),
        (stating("-1"), -inf),
        (stating("0" * 16), -inf),
    ],
)
def test_a_duration_counts_from_when_the_call_arrived_and_a_moment_by_the_providers_clock(headers, free_at):
    assert told((NOW, headers), took=3).stated_free_at(1, 1) - NOW == pytest.approx(free_at, abs=1e-3)


def test_calls_that_were_sent_after_the_answered_one_are_taken_off_and_a_late_answer_is_ignored():
    limiter = HeaderLimiter()
    first, second, _, _ = (send(limiter, time, 100) for time in (1, 2, 3, 4))
    limiter.on_result(second, stating(500, unit="tokens"))
    limiter.on_result(first, stating(9999, unit="tokens"))
    assert left(limiter) == 300
    limiter.on_result(sample(5), stating(1000, unit="tokens"))  # sent before anything was counted
    assert left(limiter) == 600


@pytest.mark.parametrize(("gap", "stated", "believed"), [(0.01, 8, 6), (0.01, 9, 7), (0.01, 3, 3), (0.06, 8, 8)])
def test_a_call_may_have_overtaken_those_sent_just_before_it(gap, stated, believed):
    limiter = told((100, stating(9)))
    *_, last = (send(limiter, 101 + number * gap) for number in range(3))
    limiter.on_result(last, stating(stated, "29s"))
    assert left(limiter) == believed


def test_a_key_that_keeps_meeting_a_very_short_reset_is_left_to_other_limiters():
    spent = [(100 + 10 * number, stating(0, "2s", None)) for number in range(4)]
    others = [(1, stating(1, "2s", None)), (11, stating(0, "3s", None))]
    assert told(*others, *spent[:3]).stated_free_at(1, 1) == 122 and told(*spent).stated_free_at(1, 1) == -inf


def test_headers_are_contradicted_by_the_refusal_of_a_call_that_they_allowed():
    limiter = told((100, stating(5)))
    limiter.on_result(sample(99, refused=True), {})
    assert limiter.is_contradicted is False
    limiter.on_result(send(limiter, 101, refused=True), {})
    limiter.on_result(sample(99, refused=True), {})
    assert limiter.is_contradicted


@pytest.mark.parametrize(
    ("later", "refill"),
    [
        ([(101, 8, 19)], 0),
        ([(101, 8, 21.1)], 2 / 21.1),
        ([(100.4, 8, 21)], 0),
        ([(101, 8, 20), (101.5, 7, 20)], 0),
        ([(101, 8, 20), (101.6, 7, 20)], 3 / 20),
        ([(110, 8, 40)], 0),
        ([(109, 8, 40), (300, 5, 10)], 0.5),
        ([(101, 10, 40)], 0),
        ([(101, 8, 0)], 0),
    ],
)
def test_a_reset_that_moves_off_as_calls_are_made_is_a_buckets(later, refill):
    before = HeaderState("requests", 10, 9, 100, 20)
    for seen, remaining, reset in later:
        state = HeaderState("requests", 10, remaining, seen, reset)
        state.follow(before)
        before = state
    assert before.refill == pytest.approx(refill)


def test_a_bucket_comes_back_steadily():
    limiter = told((100, stating(9, "2s")), (100.5, stating(0, "20s")))
    assert [limiter.stated_free_at(requests, 1) for requests in (1, 3, 50)] == [102.5, 106.5, 120.5]
    assert [limiter.room(sample(0), now).requests for now in (104.5, 999)] == [3, 11]
    send(limiter, 104.5)
    assert limiter.stated_free_at(2, 1) == 106.5
