"""How many same-key retries a client has for a model, and how they refill."""

import pytest

from rotator.limits.declared import limits_of
from rotator.limits.retry_budget import RetryBudget


def of_key(**limits):
    return limits_of("k", "m", limits, "UTC")


def when_there_is_any(budget):
    return next(time for time in range(100, 200_000) if budget.has_any(time))


@pytest.mark.parametrize(
    ("limits", "keys", "calls", "next_after"),
    [
        ({"tpm": 1}, 1, 20, 1),
        ({"rpm": 200}, 1, 20, 3),
        ({"rpm": 30}, 2, 6, 10),
        ({"rpd": 5, "rpm": 900}, 1, 1, 172_800),
    ],
)
def test_a_retry_budget_is_at_most_a_tenth_of_a_limit_on_requests(limits, keys, calls, next_after):
    budget = RetryBudget.within(of_key(**limits), keys)
    assert budget.is_scarce == (calls < 20)
    for _ in range(calls):
        assert budget.has_any(100)
        budget.add(-1, 100)
    assert when_there_is_any(budget) == 100 + next_after


def test_a_retry_budget_neither_saves_nor_owes_more_than_its_size():
    budget = RetryBudget(4, 1)
    budget.add(99, 50)
    budget.add(-99, 100)
    assert when_there_is_any(budget) == 105
    budget.add(99, 100)
    budget.add(-4, 90)
    assert not budget.has_any(90)
