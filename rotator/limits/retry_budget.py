"""Limits a client's retries on one target, so that they neither worsen an outage nor drain a quota."""

from collections.abc import Iterable

from rotator.limits.declared import Limit, Unit

MAX_RETRIES = 20.0
RETRIES_A_SECOND = 2.0
EARNED_BY_SUCCESS = 0.2
# Hedges have a budget of their own. One that wins was no waste, so it gets nearly all of its cost back.
MAX_HEDGES_SAVED, HEDGES_A_SECOND = 10.0, 1 / 60
HEDGES_EARNED_BY_SUCCESS, REFUND_FOR_A_WIN = 0.01, 0.97
QUOTA_SHARE = 0.1  # the share of a declared request limit that retries may use


class RetryBudget:
    """A token bucket of calls."""

    def __init__(self, capacity: float = MAX_RETRIES, per_second: float = RETRIES_A_SECOND) -> None:
        self._capacity, self._per_second = capacity, per_second
        self._left, self._counted_at = capacity, 0.0

    @classmethod
    def within(
        cls, limits: Iterable[Limit], keys: int, capacity: float = MAX_RETRIES, per_second: float = RETRIES_A_SECOND
    ) -> "RetryBudget":
        """Returns a budget capped at QUOTA_SHARE of the requests that `keys` keys with these limits may send."""
        for limit in limits:
            if limit.unit is Unit.REQUESTS:
                share = QUOTA_SHARE * limit.amount * keys
                capacity = min(capacity, max(share, 1))
                per_second = min(per_second, share / (86400 if limit.zone else 60))
        return cls(capacity, per_second)

    @property
    def is_scarce(self) -> bool:
        """Whether the capacity is below the default, as when a small declared limit has capped it."""
        return self._capacity < MAX_RETRIES

    def has_any(self, now: float) -> bool:
        return self._left_at(now) >= 1

    def add(self, calls: float, now: float) -> None:
        """Adds calls to the budget or, if the number is negative, charges for them."""
        self._left = max(min(self._left_at(now) + calls, self._capacity), -self._capacity)
        self._counted_at = now

    def _left_at(self, now: float) -> float:
        return min(self._left + self._per_second * max(now - self._counted_at, 0), self._capacity)
