"""Tracks failure rates separately for each kind of call that has failed."""

from dataclasses import dataclass
from math import inf

from rotator.failures.demand import Demand, Scope

# A failure moves a rate a third of the way to 1, and an answer a quarter of the way to 0.
# So failures in a row give 0.33, 0.56, 0.70 and 0.80, and one answer does not erase them.
FAILURE_WEIGHT, ANSWER_WEIGHT = 1 / 3, 1 / 4
MAX_RATE, FORGOTTEN_BELOW = 0.8, 0.05
SUSPECT_ABOVE = 0.3  # a key whose rate is higher is a suspect; one failure is enough
MAX_SCOPES = 16


@dataclass(slots=True)
class _Rate:
    """A moving average of failures."""

    value: float = 0.0
    failed_at: float = -inf

    def rise(self) -> None:
        self.value = min(self.value + FAILURE_WEIGHT * (1 - self.value), MAX_RATE)


class FailureRates:
    """The failure rates of one key, or of one target.

    A failure counts only against calls like the one that failed. When calls of two kinds fail, the scope that covers
    both gets a rate too. So one client's failures do not raise another's rate, and large prompts do not raise the rate
    of small ones, but a key that fails everything is soon detected.
    """

    def __init__(self) -> None:
        self._rates: dict[Scope, _Rate] = {}

    def __bool__(self) -> bool:
        return bool(self._rates)

    def of(self, demand: Demand) -> float:
        """Returns the highest rate that covers the call."""
        return max((rate.value for scope, rate in self._rates.items() if scope.covers(demand)), default=0.0)

    def above(self, threshold: float) -> list[Scope]:
        """Returns the scopes whose rate is above the threshold."""
        return [scope for scope, rate in self._rates.items() if rate.value > threshold]

    def record_failure(self, failed: Scope, began: float, ended: float) -> None:
        """Counts a failure. Calls that were in flight together count as one failure."""
        suspects = self.above(SUSPECT_ABOVE)
        if explaining := [scope for scope in suspects if scope.covers(failed)]:
            narrowest = [
                one for one in explaining if not any(one != other and one.covers(other) for other in explaining)
            ]
            for scope in narrowest:
                self._count(scope, began, ended)
            return
        self._count(failed, began, ended)
        for joined in dict.fromkeys(scope.joined(failed) for scope in suspects):
            rate = self._rates.setdefault(joined, _Rate())
            rate.value, rate.failed_at = max(rate.value, FAILURE_WEIGHT), ended  # counts the earlier failure
            rate.rise()
        while len(self._rates) > MAX_SCOPES:
            del self._rates[
                min(self._rates, key=lambda scope: (self._rates[scope].value, self._rates[scope].failed_at))
            ]

    def record_answer(self, demand: Demand) -> None:
        for scope, rate in list(self._rates.items()):
            if scope.covers(demand):
                rate.value *= 1 - ANSWER_WEIGHT
                if rate.value < FORGOTTEN_BELOW:
                    del self._rates[scope]

    def _count(self, scope: Scope, began: float, ended: float) -> None:
        rate = self._rates.setdefault(scope, _Rate())
        if began >= rate.failed_at:
            rate.failed_at = ended
            rate.rise()
