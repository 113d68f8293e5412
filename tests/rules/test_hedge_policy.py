"""Where a hedge may go, and where the rest of a cut answer does."""

from rotator.failures.attempt_log import AttemptLog
from rotator.failures.demand import KeyChoice
from rotator.failures.hedge_policy import MAX_AT_ONCE, MAX_HEDGES, RunningCall, hedge_options
from rotator.failures.policy import Fail, Option, Send, next_step
from rotator.failures.rules import ClientError, Kind
from tests.rules.support import View, error, failed, log_of

P, Q = View("p"), View("q")
REFUSED = error(Kind.CALLER, client_error=ClientError.POLICY)


def targets(views, *events, running=1, hedges=0):
    calls = [RunningCall(views[-1], f"slow{number}", 0) for number in range(running)]
    return "".join(option.view.target for option in hedge_options(log_of(*events), views, calls, hedges, now=1))


def test_a_hedge_goes_to_the_slow_calls_target_first_and_to_no_key_that_was_used_or_comes_later():
    running = [RunningCall(Q, "a", 2), RunningCall(P, "b", 0)]
    assert hedge_options(log_of(failed(Q, "c", Kind.DOWN)), [P, Q], running, 1, now=1) == [
        Option(Q, KeyChoice(excluded=frozenset("ac"), may_probe=False, max_priority=2)),
        Option(P, KeyChoice(excluded=frozenset("b"), may_probe=False, max_priority=2)),
    ]


def test_hedges_are_bounded():
    assert targets([P], running=MAX_AT_ONCE - 1, hedges=MAX_HEDGES - 1) == "p"
    assert targets([P], running=MAX_AT_ONCE) == targets([P], hedges=MAX_HEDGES) == ""


def test_no_hedge_goes_to_a_target_that_is_failing_or_that_the_request_has_left():
    assert targets([View("p", open_until=5), View("q", open_until=5)]) == "q"
    assert targets([P, Q], failed(P, "a", error(Kind.CALLER, client_error=ClientError.UNSUITED))) == "q"


def test_a_refusal_that_a_hedge_got_ends_all_further_calls():
    (refused,) = failed(P, "a", REFUSED)
    assert targets([P, Q], refused) == ""
    assert next_step(log_of(refused, failed(Q, "b", Kind.DOWN)), [P, Q], 1) == Fail(refused)


def test_the_rest_of_an_answer_goes_to_a_target_that_has_another_key():
    lone, log = View("lone", key_count=1), AttemptLog(1, 0.5, 30, frozenset("a"))
    avoiding = KeyChoice(avoided=frozenset("a"))
    assert next_step(log, [lone, P, Q], 1) == Send([Option(view, avoiding) for view in (P, Q, lone)], 0.5)
