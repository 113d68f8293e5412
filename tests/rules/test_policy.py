"""What a request does next, given what has happened to it."""

from collections import Counter
from math import inf
from string import ascii_lowercase as KEYS

import pytest

from rotator.failures.attempt_log import NoKey, Rewritten, Trust
from rotator.failures.demand import ANY_KEY, Demand, Unavailable
from rotator.failures.policy import MAX_REWRITES, Fail, Option, RewriteRequest, Send, Wait, next_step
from rotator.failures.rules import Certainty, ClientError, Kind
from tests.rules.support import View, error, failed, log_of

HUNG = error(Kind.TIMEOUT, replied=False)
REFUSED_CONTENT = error(Kind.CALLER, client_error=ClientError.POLICY)
TOO_LONG = error(Kind.CALLER, client_error=ClientError.UNSUITED)
MALFORMED = error(Kind.CALLER, client_error=ClientError.MALFORMED)
OVERLOADED = error(Kind.DOWN, status=503)


def step(views, *events, now=1.0, **options):
    return next_step(log_of(*events, **options), views if isinstance(views, list) else [views], now)


def order(views, *events, **options):
    return "".join(option.view.target for option in step(views, *events, **options).options)


def keys(view, *events, **options):
    [option] = step(view, *events, **options).options
    assert option.view is view
    return option.keys


def no_key(until=inf, retry_at=inf, last_resort=False):
    return NoKey({"p": Unavailable(until, Counter([Kind.RATE]))}, retry_at, last_resort)


def test_a_new_request_goes_to_the_targets_in_order_but_last_to_one_that_is_failing():
    views = [View("p", open_until=2), View("q"), View("r")]
    assert step(views) == Send([Option(view, ANY_KEY) for view in (*views[1:], views[0])], 0.25)
    assert (order(views[:2]), order(views, now=2)) == ("qp", "pqr")


@pytest.mark.parametrize(
    ("kind", "key_count", "expected"),
    [
        (Kind.DOWN, 1, ("aaaaaa", [0, 0, 0.1, 0.5, 2.1, 6.1])),
        (Kind.DOWN, 3, ("abcababa", [0, 0, 0, 0, 0.1, 0.5, 2.1, 6.1])),
        (Kind.DOWN, 20, (KEYS[:16], [0] * 16)),
        (Kind.UNREACHABLE, 3, ("abab", [0, 0, 0.1, 0.5])),
        (Kind.EMPTY, 1, ("aaa", [0, 0, 0.1])),
        (Kind.EMPTY, 2, ("aba", [0, 0, 0])),
        (Kind.EMPTY, 4, ("abcd", [0] * 4)),
        (Kind.TIMEOUT, 1, ("aa", [0, 0])),
        (Kind.TIMEOUT, 2, ("ab", [0, 0])),
        (Kind.BLOCKED, 3, ("abc", [0] * 3)),
        (Kind.NO_MODEL, 20, ("abc", [0] * 3)),
        (Kind.OVER_TOKEN_LIMIT, 20, (KEYS[:8], [0] * 8)),
    ],
)
def test_each_kind_of_error_gets_its_keys_and_repeats(kind, key_count, expected):
    view, events, now = View(key_count=key_count), [], 1.0
    while not isinstance(found := step(view, events, now=now), Fail):
        assert len(events) < 40
        if isinstance(found, Wait):
            now = found.until
            continue
        choice = found.options[0].keys
        if allowed := [key for key in KEYS[:key_count] if key not in choice.excluded]:
            events += failed(view, min(allowed, key=choice.avoided.__contains__), kind, at=now)
        elif found.retry_at < inf:
            now = found.retry_at
        else:
            events.append(no_key(last_resort=choice.last_resort))
    calls = log_of(events).calls
    assert ("".join(call.key for call in calls), [round(call.ended - 1, 3) for call in calls]) == expected
    assert found == Fail(calls[-1])


def test_a_model_that_has_answered_is_looked_for_on_more_keys():
    view = View(has_answered=True)
    assert isinstance(step(view, failed(view, KEYS[:15], Kind.NO_MODEL)), Send)
    assert isinstance(step(view, failed(view, KEYS[:16], Kind.NO_MODEL)), Fail)


def test_keys_that_are_plainly_at_fault_do_not_count_towards_any_limit():
    view = View(key_count=26)
    rejected = failed(view, KEYS[:20], Kind.BAD_KEY)
    assert keys(view, rejected) == ANY_KEY._replace(excluded=frozenset(KEYS[:20]))
    assert isinstance(step(view, rejected, failed(view, "z", Kind.DOWN)), Send)


def test_a_mere_guess_that_the_key_is_at_fault_is_retried_as_the_callers_error():
    view, guess = View(), error(Kind.BAD_KEY, certainty=Certainty.GUESS)
    assert isinstance(step(view, failed(view, "ab", guess)), Fail)
    limit = error(Kind.RATE, certainty=Certainty.GUESS)
    assert isinstance(step(view, failed(view, "ab", limit)), Send)


def test_a_request_that_needs_one_key_leaves_once_that_key_is_ruled_out():
    view = View(demand=Demand(required="a"))
    assert isinstance(step(view, failed(view, "a", Kind.FOREIGN)), Fail)
    assert isinstance(step(view, failed(view, "a", Kind.DOWN)), Send)


def test_a_stale_connection_is_retried_at_once_three_times():
    view = View(key_count=1)
    assert keys(view, failed(view, "aaa", Kind.STALE)) == ANY_KEY
    assert keys(view, failed(view, "aaaa", Kind.STALE)).excluded == {"a"}


@pytest.mark.parametrize(
    ("cause", "trusts", "is_at_fault"),
    [
        (Kind.CALLER, [Trust.GOOD], False),
        (Kind.CALLER, [Trust.PROVEN], True),
        (Kind.CALLER, [Trust.GOOD, Trust.GOOD], True),
        (Kind.CALLER, [Trust.UNTESTED, Trust.UNTESTED], True),
        (Kind.CALLER, [Trust.UNKNOWN, Trust.GOOD], False),
        (Kind.CALLER, [Trust.DOUBTED, Trust.GOOD], False),
        (TOO_LONG, [Trust.GOOD], True),
        (TOO_LONG, [Trust.UNKNOWN], True),
        (TOO_LONG, [Trust.UNTESTED], False),
        (TOO_LONG, [Trust.DOUBTED], False),
        (Kind.BATCH_TOO_LARGE, [Trust.GOOD], True),
        (error(Kind.BATCH_TOO_LARGE, certainty=Certainty.GUESS), [Trust.GOOD], False),
        (Kind.DOWN, [Trust.PROVEN, Trust.PROVEN], False),
        (HUNG, [Trust.GOOD], False),
        (HUNG, [Trust.GOOD, Trust.GOOD], True),
        (Kind.BLOCKED, [Trust.GOOD], False),
        (error(Kind.BLOCKED, replied=False), [Trust.GOOD], True),
        (error(Kind.DOWN, code="rotator_loop"), [Trust.GOOD], True),
    ],
)
def test_a_request_leaves_the_target_once_keys_that_are_believed_show_it_to_be_at_fault(cause, trusts, is_at_fault):
    view = View()
    calls = [call for key, trust in zip(KEYS, trusts, strict=False) for call in failed(view, key, cause, trust=trust)]
    assert isinstance(step(view, calls), Fail) == is_at_fault


def test_two_keys_agree_only_if_they_say_the_same():
    view = View()
    assert isinstance(step(view, failed(view, "a", error(Kind.CALLER, "other")), failed(view, "b", Kind.CALLER)), Send)


@pytest.mark.parametrize(
    ("cause", "fields", "is_at_fault"),
    [
        (Kind.CALLER, {"is_suspected": True}, True),
        (Kind.DOWN, {"is_suspected": True}, False),
        (Kind.DOWN, {"is_divisible": True}, False),
        (Kind.DOWN, {"is_suspected": True, "is_divisible": True}, True),
    ],
)
def test_a_part_of_a_batch_that_was_at_fault_needs_no_second_opinion(cause, fields, is_at_fault):
    view = View()
    assert isinstance(step(view, failed(view, "a", cause, **fields)), Fail) == is_at_fault


def test_a_batch_that_can_be_halved_is_repeated_only_once_unless_it_never_arrived():
    view = View(key_count=2)
    assert not keys(view, failed(view, "a", Kind.DOWN, is_divisible=True)).excluded
    assert keys(view, failed(view, "ab", Kind.DOWN, is_divisible=True)).excluded == {"a", "b"}
    assert not keys(view, failed(view, "ab", Kind.UNREACHABLE, is_divisible=True), now=2).excluded


def test_refused_content_goes_nowhere_else_and_a_malformed_request_only_from_a_fallback():
    first, second, third = views = [View("p"), View("q"), View("r")]
    likely = error(Kind.CALLER, client_error=ClientError.POLICY, certainty=Certainty.LIKELY)
    for [call] in (
        failed(first, "a", REFUSED_CONTENT, has_rewrite=True, trust=Trust.DOUBTED),
        failed(second, "a", likely),
        failed(first, "a", MALFORMED),
    ):
        assert step(views, call) == Fail(call)
    assert order(views, failed(second, "a", MALFORMED)) == "pr"
    assert order(views, failed(first, "a", TOO_LONG), failed(third, "a", TOO_LONG)) == "q"
    assert order(views, failed(first, "a", MALFORMED, trust=Trust.DOUBTED)) == "pqr"


def test_a_request_is_rewritten_a_few_times_at_most_and_then_starts_afresh():
    view = View()
    [call] = failed(view, "a", TOO_LONG, has_rewrite=True)
    earlier = [call, Rewritten("p")]
    assert step(view, earlier * (MAX_REWRITES - 1), call) == RewriteRequest(call)
    assert step(view, earlier * MAX_REWRITES, call) == Fail(call)
    assert keys(view, earlier) == ANY_KEY


def test_the_next_target_goes_first_after_every_two_keys_that_fail():
    first, second = views = [View("p"), View("q")]
    assert order(views, failed(first, "a", Kind.DOWN)) == "pq"
    assert order(views, failed(first, "ab", Kind.DOWN)) == "qp"
    assert order(views, failed(first, "abc", Kind.DOWN), failed(second, "ab", Kind.DOWN)) == "pq"
    assert order(views, failed(first, "abcd", Kind.DOWN), failed(second, "ab", Kind.DOWN)) == "qp"
    assert order(views, failed(first, "abcd", Kind.BAD_KEY)) == "pq"
    first.open_until = 2
    assert order(views, failed(first, "a", Kind.DOWN)) == "qp"


def test_a_target_with_no_untried_key_waits_behind_one_that_has_failed_less():
    first, second = views = [View("p", key_count=1), View("q")]
    assert order(views, failed(first, "a", Kind.DOWN)) == "qp"
    assert order(views, failed(second, "ab", Kind.DOWN), failed(first, "a", Kind.DOWN)) == "pq"
    assert order(views[::-1], failed(second, "a", Kind.UNREACHABLE)) == "pq"


def test_a_second_opinion_comes_from_a_key_that_answers_and_after_a_passing_fault_from_no_dearer_one():
    view = View()
    assert keys(view, failed(view, "a", Kind.CALLER)).preferred == "not a, as cheap as None"
    assert keys(view, failed(view, "a", HUNG)).preferred == "not a, as cheap as None"
    assert keys(view, failed(view, "abc", Kind.DOWN)).preferred == "not abc, as cheap as c"


def test_keys_that_failed_are_avoided_while_others_are_untried_and_then_only_the_last():
    view = View(key_count=3)
    assert keys(view, failed(view, "ab", Kind.DOWN)).avoided == {"a", "b"}
    assert keys(view, failed(view, "abc", Kind.DOWN)).avoided == {"c"}


def test_repeats_past_the_second_call_draw_on_the_budget_until_the_target_answers_again():
    view = View(key_count=2)
    assert not keys(view, failed(view, "a", Kind.DOWN)).charged
    assert keys(view, failed(view, "ab", Kind.DOWN)).charged == {"a", "b"}
    view.answered_at = 1.5
    assert not keys(view, failed(view, "ab", Kind.DOWN), now=2).charged
    assert keys(view, failed(view, "ab", Kind.DOWN), failed(view, "a", Kind.DOWN, at=2), now=3).charged
    view.has_scarce_quota = True
    assert keys(view, failed(view, "ab", Kind.DOWN), now=2).charged


def test_a_request_with_no_budget_waits_a_few_seconds_for_some():
    view = View(key_count=2, budget_from=100)
    calls = failed(view, "a", Kind.DOWN) + failed(view, "b", Kind.DOWN, at=2)
    assert not keys(view, calls[:1]).excluded
    assert [step(view, calls, now=now).retry_at for now in (2, 6.5, 7)] == [2.25, 6.75, inf]
    assert step(view, calls, now=3, deadline=3).retry_at == inf
    assert not keys(view, calls, now=100).excluded


def test_where_quota_is_scarce_even_untried_keys_are_rationed():
    view = View(has_scarce_quota=True, budget_from=5)
    assert isinstance(step(view, failed(view, "a", Kind.DOWN)), Send)
    assert isinstance(step(view, failed(view, "ab", Kind.DOWN)), Fail)
    assert isinstance(step(view, failed(view, "ab", Kind.DOWN), now=5), Send)


def test_a_repeat_keeps_a_stated_wait_and_its_jitter_but_is_not_made_past_the_deadline():
    view = View(key_count=1)
    assert step(view, failed(view, "aa", Kind.DOWN, jitter=1.25)).retry_at == pytest.approx(1.125)
    calls = failed(view, "a", error(Kind.DOWN, wait=9))
    assert [step(view, calls, deadline=deadline).retry_at for deadline in (10, 9.9)] == [10, inf]
    assert not keys(view, failed(view, "a", Kind.DOWN), deadline=0).excluded


def test_while_an_address_is_unreachable_no_other_key_is_tried():
    first, second = views = [View("p"), View("q")]
    calls = failed(first, "ab", Kind.UNREACHABLE)
    assert step(first, calls) == Wait(1.1)
    assert step(views, calls) == Send([Option(second, ANY_KEY)], 0.25, 1.1)


def test_a_limiter_that_says_503_is_waited_for_once_the_key_is_paced():
    view = View(key_count=1)
    calls = failed(view, "a" * 6, OVERLOADED)
    assert step(view, calls).retry_at == inf
    view.paced = "a"
    assert step(view, calls).retry_at == 5
    assert step(view, failed(view, "a" * 6, Kind.DOWN)).retry_at == inf
    assert step(view, failed(view, "aa", OVERLOADED, is_divisible=True)).retry_at == inf


def test_a_key_that_limits_a_request_again_is_left_to_other_requests_for_ever_longer():
    view = View(key_count=1)
    assert keys(view, failed(view, "a", Kind.RATE)) == ANY_KEY._replace(rate_limits=1)
    assert [step(view, failed(view, "a" * times, Kind.RATE)).retry_at for times in (2, 3, 4, 9)] == [1.25, 1.5, 2, 5]
    assert step(view, failed(view, "aa", Kind.RATE), deadline=1).retry_at == 1.25
    mixed = failed(view, "a", Kind.QUOTA) + failed(view, "a", OVERLOADED) + failed(view, "a", Kind.DOWN)
    assert keys(view, mixed).rate_limits == 2


def test_a_wait_that_no_cooldown_keeps_is_kept_by_the_request():
    view, limit = View(), error(Kind.RATE, wait=2)
    assert step(view, failed(view, "a", limit, holds_key=False, jitter=1.25)).retry_at == 3.5
    assert step(view, failed(view, "a", limit, holds_key=False), deadline=2.9).retry_at == inf
    assert not keys(view, failed(view, "a", limit)).excluded
    assert not keys(view, failed(view, "a", Kind.RATE, holds_key=False)).excluded


def test_past_the_deadline_or_after_a_doubtful_limit_no_key_is_asked_twice():
    view = View()
    assert keys(view, failed(view, "a", Kind.RATE), deadline=0.9).excluded == {"a"}
    assert keys(view, failed(view, "a", error(Kind.RATE, certainty=Certainty.LIKELY))).excluded == {"a"}


def test_a_request_keeps_its_place_in_the_queue_unless_it_keeps_meeting_limits_that_it_may_cause():
    view = View()
    assert step(view, failed(view, "ab", Kind.RATE), failed(view, "c", Kind.DOWN)).queued_at == 0.25
    assert step(view, failed(view, "ab", Kind.RATE), failed(view, "c", Kind.QUOTA, at=2), now=2).queued_at == 2
    assert step(view, failed(view, "abc", error(Kind.RATE, unit="requests"))).queued_at == 0.25


def test_a_request_makes_two_probes_at_most():
    view = View()
    assert keys(view, failed(view, "a", Kind.BAD_KEY, was_probe=True), failed(view, "b", Kind.BAD_KEY)).may_probe
    assert not keys(view, failed(view, "ab", Kind.BAD_KEY, was_probe=True)).may_probe


def test_with_no_key_in_time_it_makes_one_last_try_and_then_fails():
    view = View()
    assert step(view, no_key(retry_at=3)) == Wait(3)
    assert keys(view, no_key(retry_at=3, last_resort=True), now=3) == ANY_KEY
    assert keys(view, no_key()) == ANY_KEY._replace(last_resort=True)
    assert step(view, no_key(last_resort=True)) == Fail(None)


def test_the_caller_gets_the_error_that_says_most():
    first, second = views = [View("p", key_count=2), View("q", key_count=2)]
    [down], [long] = failed(second, "a", Kind.DOWN), failed(first, "a", TOO_LONG)
    [doubted], [unknown] = failed(second, "b", Kind.DOWN, trust=Trust.DOUBTED), failed(first, "b", Kind.NO_MODEL)
    limited = failed(first, "b", Kind.RATE)
    for_good, for_now = no_key(last_resort=True), no_key(until=99, last_resort=True)
    assert step(views, long, down, doubted, for_good) == Fail(down)
    assert step(views, long, doubted, for_good) == Fail(doubted)
    assert step(views, down, long, for_good) == Fail(down)
    assert step(views, long, limited, for_good) == Fail(long)
    assert step(views, long, unknown, for_good) == Fail(unknown)
    assert step(views, limited, for_good) == Fail(None)
    assert step(views, long, down, for_now) == Fail(down)
    assert step(views, long, doubted, for_now) == Fail(None)
