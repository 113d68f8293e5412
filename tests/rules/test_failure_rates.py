"""Health as a rate: of a key, and of a target behind its circuit breaker."""

import pytest

from rotator.failures.demand import Demand, Scope
from rotator.pool.health.breaker import CircuitBreaker
from rotator.pool.health.failure_rates import MAX_SCOPES, FailureRates

ANY, ANN, BOB = Demand(client="cy"), Demand(client="ann"), Demand(client="bob")


def failing(*scopes):
    rates = FailureRates()
    for time, scope in enumerate(scopes):
        rates.record_failure(scope, time, time + 1)
    return rates


def test_failures_in_a_row_raise_the_rate_to_a_limit_and_answers_lower_it_slowly():
    assert [round(failing(*[Scope()] * count).of(ANY), 2) for count in range(6)] == [0, 0.33, 0.56, 0.7, 0.8, 0.8]
    rates, seen = failing(Scope()), []
    while rates:
        rates.record_answer(ANY)
        seen.append(round(rates.of(ANY), 2))
    assert seen == [0.25, 0.19, 0.14, 0.11, 0.08, 0.06, 0]


def test_calls_that_were_under_way_together_are_one_failure():
    rates = failing(Scope())
    rates.record_failure(Scope(), 0.9, 5)
    assert rates.of(ANY) == pytest.approx(1 / 3)


def test_a_failure_counts_only_against_calls_of_its_kind_and_only_their_answers_lower_it():
    rates = failing(Scope("ann", tokens=4096))
    rates.record_answer(ANN)
    large = [rates.of(demand._replace(tokens=5000)) for demand in (ANN, BOB)]
    assert (large, rates.of(ANN)) == ([pytest.approx(1 / 3), 0], 0)


def test_what_two_kinds_of_failing_call_have_in_common_gets_a_rate_too():
    rates = failing(Scope("ann"), Scope("bob"))
    assert (rates.of(ANY), rates.above(0.5)) == (pytest.approx(5 / 9), [Scope()])
    rates.record_failure(Scope("cy"), 1.5, 3)
    assert rates.of(ANY) == pytest.approx(5 / 9)
    rates.record_failure(Scope("cy"), 2, 3)
    assert rates.of(ANY) == pytest.approx(19 / 27)


def test_a_failure_raises_only_the_narrowest_rate_that_explains_it():
    rates = failing(Scope("ann"), Scope("bob"), *[Scope("ann")] * 3)
    assert (rates.of(ANN), rates.of(BOB), rates.above(0.8)) == (0.8, pytest.approx(5 / 9), [])


def test_the_kinds_that_are_kept_are_bounded_and_the_worst_stay():
    rates = failing(Scope("0"), Scope("1"))
    for number in range(40):
        rates.record_failure(Scope(f"c{number}"), 10 + number, 11 + number)
        for _ in range(4):
            rates.record_answer(Demand(client=f"c{number}"))
    kept = rates.above(0)
    assert len(kept) == MAX_SCOPES and {Scope("0"), Scope("c39")} <= set(kept) and Scope("c10") not in kept


def tripped(scope=Scope()):  # noqa: B008
    breaker = CircuitBreaker()
    for time in (8, 9, 10):
        assert not breaker.is_tripped and not breaker.is_open(ANN, time)
        breaker.record_failure(scope, time, hung=False)
    return breaker


def test_the_breaker_opens_after_three_failures_for_calls_like_them_and_an_answer_closes_it():
    breaker = tripped(Scope("ann"))
    assert breaker.is_tripped and breaker.is_open(ANN, 11.9) and not breaker.is_open(BOB, 11.9)
    breaker.on_sent(BOB, 12)
    assert not breaker.is_open(ANN, 12)
    breaker.record_answer(ANN)
    assert not breaker.is_tripped and not breaker.is_open(ANN, 11)


def test_an_open_breaker_lets_one_probe_go_at_doubling_gaps():
    breaker, probes = tripped(), []
    for time in range(10, 110):
        if not breaker.is_open(ANY, time):
            probes.append(time)
            breaker.record_failure(Scope(), time, hung=False)
        breaker.on_sent(ANY, time)
    assert probes == [12, 16, 24, 40, 70, 100]


def test_a_hang_counts_twice_and_puts_off_the_probe():
    breaker = CircuitBreaker()
    breaker.record_failure(Scope(), 1, hung=True)
    assert not breaker.is_tripped
    breaker.record_failure(Scope(), 2, hung=True)
    assert breaker.is_open(ANY, 31.9) and not breaker.is_open(ANY, 32)
