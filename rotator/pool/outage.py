"""Whether a whole target is failing, so that an alias should go round it."""

from math import inf

from rotator.pool.health import holds_for

OUTAGE_AFTER = 3  # failures in a row; a hang counts twice
INITIAL_PROBE = 2.0  # seconds
MAX_PROBE_SECONDS = 30.0  # also the first wait after hangs, since such a probe costs its caller dearly


class Outage:
    """It begins when different requests fail on several keys with no answer between, and ends at any answer.

    Meanwhile one request now and then goes to the target first, as a probe, at intervals that double.
    """

    def __init__(self) -> None:
        self.active = False
        self.ended_at = -inf
        self._failures = 0
        self._keys: set[str] = set()
        self._requests: set[int] = set()
        self._clients: set[str] = set()
        self._pause, self._probe_at = INITIAL_PROBE, 0.0

    def avoided(self, client: str, now: float) -> bool:
        """True in an outage, but for the one request that is to be the probe."""
        if not self.active or not holds_for(client, self._clients):
            return False
        if now < self._probe_at:
            return True
        self._pause = min(2 * self._pause, MAX_PROBE_SECONDS)
        self._probe_at = now + self._pause
        return False

    def answered(self, now: float) -> None:
        if self._failures:
            if self.active:
                self.ended_at = now
            self.active, self._failures = False, 0
            self._keys, self._requests, self._clients = set(), set(), set()

    def failed(self, key: str, pool_size: int, ticket: int, client: str, now: float, *, hung: bool) -> None:
        self._clients.add(client)
        if not self.active:
            self._failures += 2 if hung else 1
            self._keys.add(key)
            if len(self._requests) < 2:
                self._requests.add(ticket)
            widespread = len(self._keys) >= min(pool_size, 2) and len(self._requests) == 2
            self.active = widespread and self._failures >= OUTAGE_AFTER
            self._pause, self._probe_at = INITIAL_PROBE, now + INITIAL_PROBE
        if hung:
            self._pause, self._probe_at = MAX_PROBE_SECONDS, now + MAX_PROBE_SECONDS
