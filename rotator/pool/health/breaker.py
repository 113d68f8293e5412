"""Detects that a whole target is failing, so that an alias tries its other targets first."""

from rotator.backoff import backoff
from rotator.failures.demand import Demand, Scope
from rotator.pool.health.failure_rates import FailureRates

OPENS_ABOVE = 0.65  # three failed requests in a row; a hang counts twice
INITIAL_PROBE_GAP = 2.0
MAX_PROBE_GAP_SECONDS = 30.0  # also the gap after a hang, since a probe that hangs keeps its caller waiting


class CircuitBreaker:
    """The circuit breaker of one target. It opens only for the kinds of request that the target has been failing.

    An open breaker refuses nothing: it only puts the target last among an alias's. At doubling intervals it lets
    one request go to the target first, as a probe.
    """

    def __init__(self) -> None:
        self._rates = FailureRates()
        self._probes, self._probe_at = 0, 0.0
        self._has_just_failed = False

    @property
    def is_tripped(self) -> bool:
        """Whether the target is failing any kind of request."""
        return bool(self._rates.above(OPENS_ABOVE))

    @property
    def is_failing(self) -> bool:
        """Whether to warn an operator: the breaker is tripped, or the target failed its last request."""
        return self._has_just_failed or self.is_tripped

    def is_open(self, demand: Demand, now: float) -> bool:
        return now < self._probe_at and self._rates.of(demand) > OPENS_ABOVE

    def on_sent(self, demand: Demand, now: float) -> None:
        """Records a new call to the target. If a probe is due, this call is the probe, and the next is scheduled."""
        if self._rates and now >= self._probe_at and self._rates.of(demand) > OPENS_ABOVE:
            self._schedule_probe(self._probes + 1, now)

    def record_failure(self, scope: Scope, now: float, *, hung: bool) -> None:
        was_tripped, self._has_just_failed = self.is_tripped, True
        for _ in range(2 if hung else 1):
            self._rates.record_failure(scope, now, now)
        if not was_tripped:
            self._schedule_probe(1, now)
        if hung:
            self._probe_at = now + MAX_PROBE_GAP_SECONDS

    def record_answer(self, demand: Demand) -> None:
        self._has_just_failed = False
        if self._rates:
            self._rates.record_answer(demand)

    def _schedule_probe(self, number: int, now: float) -> None:
        self._probes, self._probe_at = number, now + backoff(number, INITIAL_PROBE_GAP, MAX_PROBE_GAP_SECONDS)
