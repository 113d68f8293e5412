"""Whether a provider is serving a model, and how many retries it can be given."""

OUTAGE_AFTER = 3  # failures in a row
MOST_RETRIES = 20.0


class Health:
    def __init__(self) -> None:
        self._failures = 0
        self._probe_at = 0.0
        self._pause = 1.0
        self._retries, self._refilled = MOST_RETRIES, 0.0

    def avoided(self, now: float) -> bool:
        """True in an outage, but for one request now and then, which is the probe."""
        if self._failures < OUTAGE_AFTER:
            return False
        if now < self._probe_at:
            return True
        self._pause = min(self._pause * 2, 30)
        self._probe_at = now + self._pause
        return False

    def succeed(self) -> None:
        self._failures = 0
        self._retries += 0.2

    def fail(self, now: float) -> None:
        self._failures += 1
        if self._failures == OUTAGE_AFTER:
            self._pause, self._probe_at = 2.0, now + 2.0

    def may_retry(self, now: float) -> bool:
        """Retries are earned, one for five successes and two a second, so they cannot swell an outage."""
        self._retries = min(self._retries + 2 * max(now - self._refilled, 0), MOST_RETRIES)
        self._refilled = now
        if self._retries < 1:
            return False
        self._retries -= 1
        return True
