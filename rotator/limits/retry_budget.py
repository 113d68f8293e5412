"""How many calls a client may waste on one target, so that retries can neither swell an outage nor drain a quota."""

from collections.abc import Iterable

from rotator.limits.declared import Limit, Unit

MAX_RETRIES = 20.0
RETRIES_A_SECOND = 2.0
EARNED_BY_SUCCESS = 0.2
QUOTA_SHARE = 0.1  # of a declared limit on requests


class RetryBudget:
    """A token bucket of calls."""

    def __init__(self, most: float = MAX_RETRIES, per_second: float = RETRIES_A_SECOND) -> None:
        self.most, self._per_second = most, per_second
        self._left, self._counted_at = most, 0.0

    @classmethod
    def within(cls, limits: Iterable[Limit], keys: int) -> "RetryBudget":
        """The usual budget, cut down to a share of what `keys` keys with these limits may send."""
        most, per_second = MAX_RETRIES, RETRIES_A_SECOND
        for limit in limits:
            if limit.unit is Unit.REQUESTS:
                share = QUOTA_SHARE * limit.amount * keys
                most, per_second = min(most, max(share, 1)), min(per_second, share / (86400 if limit.zone else 60))
        return cls(most, per_second)

    @property
    def scarce(self) -> bool:
        return self.most < MAX_RETRIES

    def has_any(self, now: float) -> bool:
        self.add(self._per_second * max(now - self._counted_at, 0))
        self._counted_at = now
        return self._left >= 1

    def take(self, now: float) -> bool:
        if granted := self.has_any(now):
            self._left -= 1
        return granted

    def add(self, calls: float) -> None:
        """Or, if negative, charge for calls that are already made."""
        self._left = max(min(self._left + calls, self.most), -self.most)
