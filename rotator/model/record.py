"""The records of a request and its attempts. Logs, metrics, usage and the dashboard read nothing else."""

import re
from dataclasses import dataclass, field

from rotator.model.usage import NOTHING_USED, Usage

NO_FAILURE = ("ok", "cancelled")  # every other outcome of an attempt names a failure
# The values of `AttemptRecord.purpose`. It is empty for a request's first call, and for a retry before any output.
HEDGE, CONTINUATION, REPEAT = "hedge", "continuation", "repeat"


@dataclass(slots=True)
class AttemptRecord:
    """The record of one upstream call.

    For a stream, `outcome` and `seconds` are set at the first output. The outcome changes if the stream breaks later.
    """

    route: str
    provider: str
    key: str  # the key's label, never its secret
    model: str
    waited: float
    outcome: str = "cancelled"
    status: int = 0
    seconds: float = 0.0
    began: float = 0.0  # by the pool's clock
    ended: float = 0.0  # by the pool's clock; for a stream, the time of its end
    # The provider's code and message for a failure, with keys and any text quoted from the request removed.
    code: str | None = None
    reason: str | None = None
    # If several requests share an embedding call, each request's record holds only its own share of the usage.
    usage: Usage = NOTHING_USED
    cost: float | None = 0.0  # dollars, if the price is known
    estimated: bool = False  # some of the usage, or the price, is our estimate
    client: str = ""  # the identity that it is charged to
    purpose: str = ""

    @property
    def target(self) -> str:
        return f"{self.provider}/{self.model}"


@dataclass(slots=True)
class Record:
    """The record of one request. It never holds a prompt or a key."""

    id: str = ""
    route: str = ""
    caller: str = "default"
    model: str = ""  # as the caller named it
    target: str = ""  # the provider and model that served it
    status: int = 0
    error: str | None = None
    ended: float = 0.0  # by the pool's clock
    seconds: float = 0.0
    first_output: float | None = None  # seconds until a stream's first output
    waited: float = 0.0
    attempts: list[AttemptRecord] = field(default_factory=list)
    usage: Usage = NOTHING_USED  # this and `cost` are summed over the attempts
    estimated: bool = False  # some of `usage` is our estimate
    dropped: list[str] = field(default_factory=list)  # the tuning fields that the last target was not sent
    cost: float | None = 0.0  # dollars, if every price is known
    inputs: int = 0  # of an embedding request
    cache_hits: int = 0
    own_call: bool = False  # an embedding call was credited to it; if not, it used the cache or others' calls
    identity: str = ""  # of its caller
    cache_age: float | None = None  # the reply's age in seconds, if it came from the reply cache
    missed_cache: bool = False  # the reply cache was consulted, and had no reply

    def add_usage_of(self, attempt: AttemptRecord) -> None:
        self.usage = attempt.usage if self.usage is NOTHING_USED else self.usage.plus(attempt.usage)
        self.cost = None if self.cost is None or attempt.cost is None else self.cost + attempt.cost
        self.estimated |= attempt.estimated

    @property
    def last_attempt(self) -> AttemptRecord:
        """The last attempt that succeeded, or else the last of all. There must be at least one attempt."""
        for attempt in reversed(self.attempts):
            if attempt.outcome == "ok":
                return attempt
        return self.attempts[-1]

    @property
    def safe_error(self) -> str | None:
        """The error code in a form that cannot quote the request.

        `error` can be a provider's own code. If that might hold text from the request, the last attempt's outcome is
        returned instead.
        """
        if self.error is None:
            return None
        was_quoting = any("..." in attempt.code for attempt in self.attempts if attempt.code)
        if was_quoting or not re.fullmatch(r"[A-Za-z_.]{1,64}|[0-9]{1,5}", self.error):
            return self.attempts[-1].outcome if self.attempts else "error"
        return self.error
