"""What happened to a request. Logs, metrics, usage and the dashboard read these and nothing else."""

import re
from dataclasses import dataclass, field

from rotator.model.usage import Usage

NO_FAILURE = ("ok", "cancelled")  # of an attempt's outcomes; the others name what went wrong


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
    # The provider's own account of a failure, less any key and anything that it quotes from the request.
    code: str | None = None
    reason: str | None = None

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
    usage: Usage = field(default_factory=Usage)
    estimated: bool = False  # some of `usage` is our estimate
    dropped: list[str] = field(default_factory=list)  # the tuning fields that the last target was not sent
    cost: float | None = None  # dollars, if the price is known
    inputs: int = 0  # of an embedding request
    cache_hits: int = 0
    own_call: bool = False  # or else it was answered from the cache and from others' calls

    @property
    def plain_error(self) -> str | None:
        """`error` can be a provider's own code. One that might quote the request gives way to the kind of error."""
        if self.error is None:
            return None
        was_quoting = any("..." in attempt.code for attempt in self.attempts if attempt.code)
        if was_quoting or not re.fullmatch(r"[A-Za-z_.]{1,64}|[0-9]{1,5}", self.error):
            return self.attempts[-1].outcome if self.attempts else "error"
        return self.error
