"""What happened to a request. Logs, metrics, usage and the dashboard read these and nothing else."""

import re
from dataclasses import dataclass, field

from rotator.model.usage import NOTHING_USED, Usage

NO_FAILURE = ("ok", "cancelled")  # of an attempt's outcomes; the others name what went wrong
# Why a call was made, other than as a request's first or after a failure before any output.
HEDGE, CONTINUATION, REPEAT = "hedge", "continuation", "repeat"


@dataclass(slots=True)
class AttemptRecord:
    """One upstream call. A stream's attempt ends at its first output, but gets a new outcome if it breaks later."""

    route: str
    provider: str
    key: str  # a label
    model: str
    waited: float
    outcome: str = "cancelled"
    status: int = 0
    seconds: float = 0.0
    began: float = 0.0  # by the pool's clock
    ended: float = 0.0  # likewise; for a stream, when it ended
    # The provider's own account of a failure, less any key and anything that it quotes from the request.
    code: str | None = None
    reason: str | None = None
    # What it used. Of an embedding call that several requests share, each one's record has its own part.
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
    """One request. It never holds a prompt or a key."""

    id: str = ""
    route: str = ""
    caller: str = "default"
    model: str = ""  # as the caller named it
    target: str = ""  # the provider and model that served it
    status: int = 0
    error: str | None = None
    ended: float = 0.0  # by the pool's clock
    seconds: float = 0.0
    first_output: float | None = None  # of a stream
    waited: float = 0.0
    attempts: list[AttemptRecord] = field(default_factory=list)
    usage: Usage = NOTHING_USED  # this and the cost are the sums of its attempts'
    estimated: bool = False  # some of `usage` is our estimate
    dropped: list[str] = field(default_factory=list)  # the tuning fields that the last target was not sent
    cost: float | None = 0.0  # dollars, if every price is known
    inputs: int = 0  # of an embedding request
    cache_hits: int = 0
    own_call: bool = False  # or else it was answered from the cache and from others' calls
    identity: str = ""  # of its caller
    cached_for: float | None = None  # seconds, if it was answered from the reply cache
    missed_cache: bool = False

    def add_usage_of(self, attempt: AttemptRecord) -> None:
        self.usage = attempt.usage if self.usage is NOTHING_USED else self.usage.plus(attempt.usage)
        self.cost = None if self.cost is None or attempt.cost is None else self.cost + attempt.cost
        self.estimated |= attempt.estimated

    @property
    def last_attempt(self) -> AttemptRecord:
        """Returns the last attempt that answered, or else the last of all. It is asked only if there are any."""
        for attempt in reversed(self.attempts):
            if attempt.outcome == "ok":
                return attempt
        return self.attempts[-1]

    @property
    def plain_error(self) -> str | None:
        """`error` can be a provider's own code. One that might quote the request gives way to the kind of error."""
        if self.error is None:
            return None
        was_quoting = any("..." in attempt.code for attempt in self.attempts if attempt.code)
        if was_quoting or not re.fullmatch(r"[A-Za-z_.]{1,64}|[0-9]{1,5}", self.error):
            return self.attempts[-1].outcome if self.attempts else "error"
        return self.error
