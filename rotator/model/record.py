"""What happened to a request. Logs, metrics, usage and the dashboard read these and nothing else."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Usage(NamedTuple):
    input: int = 0  # includes `cached`
    output: int = 0
    cached: int = 0

    @property
    def total(self) -> int:
        return self.input + self.output


@dataclass(slots=True)
class Attempt:
    """One upstream call. A stream's attempt ends at its first output."""

    route: str
    provider: str
    key: str  # a label
    model: str
    waited: float
    outcome: str = "cancelled"
    status: int = 0
    seconds: float = 0.0


@dataclass(slots=True)
class Record:
    """One request. It never holds a prompt or a key."""

    id: str = ""
    route: str = ""
    caller: str = "default"
    model: str = ""
    status: int = 0
    error: str | None = None
    seconds: float = 0.0
    first_output: float | None = None  # of a stream
    waited: float = 0.0
    attempts: list[Attempt] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    inputs: int = 0  # of an embedding request
    cache_hits: int = 0
    own_call: bool = False  # or else it was answered from the cache and from others' calls
