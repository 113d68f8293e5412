"""The interfaces that the runner uses: `Work` for a kind of job, and `Watcher` for progress reports."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

from rotator.embeddings.batcher import Coalescer
from rotator.errors import RotatorError
from rotator.jobs.rows import Spent, Task
from rotator.pipeline.context import Context

Answered = Callable[[int, bytes], None]  # takes the index of a task in its request, and the result to save


class JobError(Exception):
    """Ends a run, because going on would only get the same error, or a bad row may not be skipped."""

    def __init__(self, error: RotatorError, place: str | None = None) -> None:
        self.error = error
        self.place = place  # of the row at fault, if one is


class Work(ABC):
    """One kind of job: how a row is sent, and what its refusal means."""

    max_rows: int  # in flight at once
    rows_per_request = 1  # more only if all rows are for one model
    max_wait: float  # seconds to wait for a model that is rate limited or down
    drain_timeout: float | None = None  # seconds to wait for calls in flight, once the run is told to stop

    @abstractmethod
    async def send(self, context: Context, batcher: Coalescer, tasks: list[Task], answered: Answered) -> None:
        """Makes one request, and reports each result as it arrives. Raises RotatorError, or JobError to end the run."""

    @abstractmethod
    def is_refusal(self, error: RotatorError) -> bool:
        """Whether a row itself is at fault, so that it is not sent again in this run."""

    def index_at_fault(self, error: RotatorError) -> int | None:
        """Returns the index in its request of the task that the error names, if it names one."""
        return None

    def refused(self, task: Task, error: RotatorError) -> JobError | None:
        """Called for each refused task. Returns a JobError to end the run, or None to go on."""
        return None


class Watcher(Protocol):
    """Receives a run's progress."""

    def advanced(self, rows: int, spent: Spent) -> None:
        """Called when `rows` more rows have been answered or refused, and saved."""

    def refresh(self) -> None:
        """Called at regular intervals, whether or not anything has happened."""

    def waiting(self, what: str, seconds: float, error: RotatorError) -> None:
        """Called when the run must wait for `what`, a model's name or "quota". One wait may be reported many times."""
