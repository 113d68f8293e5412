"""What each key and target is charged with when a request ends."""

import pytest

from rotator.failures.attribution import Winner, attribute
from rotator.failures.demand import SMALL_PROMPT, Demand
from rotator.failures.rules import Certainty, ClientError, Kind
from tests.rules.support import View, error, failed, log_of

OVERLOADED = error(Kind.DOWN, status=503)


def charges(*events, winner=None):
    found = attribute(log_of(*events), winner and Winner(*winner))
    return [f"{charge.call.view.target}{charge.call.key} {charge.kind.name}" for charge in found]


def test_keys_that_failed_what_another_key_answered_are_charged_once_each():
    view = View()
    calls = failed(view, "z", Kind.DOWN) + failed(view, "a", Kind.BAD_KEY) + failed(view, "bb", Kind.DOWN)
    assert charges(calls, failed(view, "c", Kind.STALE), winner="pz") == ["pa CONFIRMED", "pb KEY_FAILED"]


def test_an_answer_from_another_target_says_nothing_against_a_key():
    first, second = View("p"), View("q")
    calls = failed(first, "a", Kind.DOWN) + failed(second, "b", Kind.DOWN)
    assert charges(calls, winner="qz") == ["pa TARGET_FAILED", "qb KEY_FAILED"]


def test_a_503_from_a_paced_key_is_its_limit_and_no_failure():
    view = View(paced="ac")
    calls = failed(view, "ab", OVERLOADED) + failed(view, "c", Kind.DOWN)
    assert charges(calls, winner="pz") == ["pb KEY_FAILED", "pc KEY_FAILED"]


@pytest.mark.parametrize(("tokens", "expected"), [(SMALL_PROMPT, ["pa KEY_FAILED"]), (SMALL_PROMPT + 1, [])])
def test_a_key_that_calls_a_small_prompt_too_large_is_failing(tokens, expected):
    assert charges(failed(View(demand=Demand(tokens=tokens)), "a", Kind.OVER_TOKEN_LIMIT), winner="pz") == expected


def test_a_request_that_several_keys_fail_counts_once_against_the_target_and_against_no_key():
    view = View()
    assert charges(failed(view, "aba", Kind.DOWN)) == ["pb REQUEST_FAILED", "pa REQUEST_FAILED", "pa TARGET_FAILED"]
    assert charges(failed(view, "a", Kind.CALLER)) == []
    assert charges(failed(view, "ab", error(Kind.CALLER, client_error=ClientError.POLICY))) == []


def test_a_guess_about_a_key_stays_unproven_if_no_key_answers():
    assert charges(failed(View(), "a", error(Kind.NO_ACCESS, certainty=Certainty.GUESS))) == ["pa UNPROVEN"]


def test_where_quota_is_scarce_the_calls_past_the_second_are_charged_to_the_budget_once():
    view = View(has_scarce_quota=True)
    calls = failed(view, "abc", Kind.UNREACHABLE) + failed(view, "d", Kind.UNREACHABLE, was_charged=True)
    assert charges(calls, failed(view, "e", Kind.RATE)) == ["pd TARGET_FAILED", "pc WASTED"]
