"""Decides when a job stops sending to a model, and for how long. It has no I/O and no clock."""

from math import inf

from rotator.backoff import backoff
from rotator.errors import NoUsableKeyError, RateLimitError, RotatorError

OUTAGE_AFTER = 8  # failures with no answer between them
# All in seconds.
INITIAL_PAUSE, MAX_PAUSE_SECONDS = 1.0, 30.0
MAX_OUTAGE_SECONDS = 900.0
MAX_STARTUP_OUTAGE_SECONDS = 20.0  # a model that has never answered is more likely misconfigured than down
ASK_AGAIN_AFTER = 120.0  # the longest pause for any limit, since the pool probes keys only when it has requests


class ModelBackoff:
    """A job's backoff state for one model: when to send again, and when to give up.

    The pool has already tried every key by the time that an error arrives here. A rate limit pauses the job for as
    long as the error says. A run of failures pauses it for a time that doubles whenever the rows sent afterwards fail
    too. Once the total wait would be longer than the job allows, it gives up on the model. Any answer resets the
    counts and the total wait.
    """

    def __init__(self, max_wait: float) -> None:
        self._max_wait = max_wait
        self.resumes_at = self.expected_at = -inf  # when to send again, and when that should succeed
        self.final_error: RotatorError | None = None  # why it has given up
        self._has_answered = False
        self._waiting_since = inf
        self._failures = self._pauses = 0

    def answered(self) -> None:
        self._has_answered = True
        self._waiting_since, self._failures, self._pauses = inf, 0, 0

    def limited(self, error: RateLimitError, now: float) -> None:
        self._pause(error, now, error.retry_after or INITIAL_PAUSE, self._max_wait)

    def failed(self, error: RotatorError, sent_at: float, now: float) -> None:
        self._failures += 1
        if isinstance(error, NoUsableKeyError):
            self._give_up(error)  # only a person can fix that
        elif self._failures >= OUTAGE_AFTER and sent_at >= self.resumes_at:
            self._pauses += 1
            seconds = max(backoff(self._pauses, INITIAL_PAUSE, MAX_PAUSE_SECONDS), error.retry_after or 0)
            allowed = MAX_OUTAGE_SECONDS if self._has_answered else MAX_STARTUP_OUTAGE_SECONDS
            self._pause(error, now, seconds, min(allowed, self._max_wait))

    def _pause(self, error: RotatorError, now: float, seconds: float, allowed: float) -> None:
        self._waiting_since = min(self._waiting_since, now)
        if now + seconds > self._waiting_since + allowed:
            self._give_up(error)
        else:
            self.resumes_at = max(self.resumes_at, now + min(seconds, ASK_AGAIN_AFTER))
            self.expected_at = max(self.resumes_at, now + seconds)

    def _give_up(self, error: RotatorError) -> None:
        self.resumes_at, self.final_error = inf, self.final_error or error
