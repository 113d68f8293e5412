"""When a job stops sending to a model, and for how long. It has no I/O and no clock."""

from math import inf

from rotator.errors import NoUsableKeyError, RateLimitError, RotatorError

OUTAGE_AFTER = 8  # failures with no answer between them
INITIAL_PAUSE, MAX_PAUSE_SECONDS = 1.0, 30.0  # seconds
MAX_OUTAGE_SECONDS = 900.0
MAX_FALSE_START_SECONDS = 20.0  # a model that has never answered is more likely set up wrongly than down


class Patience:
    """Lets a job's rows through to one model.

    The pool has already tried every key by the time that an error arrives here. A rate limit shuts the gate for
    as long as the error says. A run of failures is an outage, and shuts it for a pause that doubles each time
    the rows sent after it fail too. Once the trouble would outlast the job's patience, the gate shuts for good.
    Any answer ends the trouble.
    """

    def __init__(self, max_wait: float) -> None:
        self._max_wait = max_wait
        self.opens_at = -inf
        self.final_error: RotatorError | None = None  # why it has shut for good
        self._has_answered = False
        self._trouble_since = inf
        self._failures = 0
        self._pause = INITIAL_PAUSE

    def answered(self) -> None:
        self._has_answered = True
        self._trouble_since, self._failures, self._pause = inf, 0, INITIAL_PAUSE

    def limited(self, error: RateLimitError, now: float) -> None:
        self._shut(error, now, error.retry_after or INITIAL_PAUSE, self._max_wait)

    def failed(self, error: RotatorError, sent_at: float, now: float) -> None:
        self._failures += 1
        if isinstance(error, NoUsableKeyError):
            self._shut_for_good(error)  # only a person can mend that
        elif self._failures >= OUTAGE_AFTER and sent_at >= self.opens_at:
            patience = MAX_OUTAGE_SECONDS if self._has_answered else MAX_FALSE_START_SECONDS
            self._shut(error, now, max(self._pause, error.retry_after or 0), min(patience, self._max_wait))
            self._pause = min(2 * self._pause, MAX_PAUSE_SECONDS)

    def _shut(self, error: RotatorError, now: float, seconds: float, patience: float) -> None:
        self._trouble_since = min(self._trouble_since, now)
        if now + seconds > self._trouble_since + patience:
            self._shut_for_good(error)
        else:
            self.opens_at = max(self.opens_at, now + seconds)

    def _shut_for_good(self, error: RotatorError) -> None:
        self.opens_at, self.final_error = inf, self.final_error or error
