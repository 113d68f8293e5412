"""What the runner needs from a kind of job, and from whoever watches it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

from rotator.embeddings.batcher import Coalescer
from rotator.errors import RotatorError
from rotator.jobs.rows import Spent, Task
from rotator.pipeline.context import Context

Answered = Callable[[int, bytes], None]  # takes the index of a task in its request, and the result to save


class JobError(Exception):
    """Ends a run: going on would only draw the same error, or break the user's rule about bad rows."""

    def __init__(self, error: RotatorError, place: str | None = None) -> None:
        self.error = error
        self.place = place  # of the row at fault, if one is


class Work(ABC):
    """One kind of job: how a row is sent, and what its refusal means."""

    most_rows: int  # under way at once
    rows_per_request = 1  # more only if all rows are for one model
    max_wait: float  # for a model that answers nothing, be it limited or down
    drain_timeout: float | None = None  # for the calls under way, once the run is told to stop

    @abstractmethod
    async def send(self, context: Context, batcher: Coalescer, tasks: list[Task], answered: Answered) -> None:
        """Make one request, and report each result as it lands. Raises RotatorError, or JobError to end the run."""

    @abstractmethod
    def is_refusal(self, error: RotatorError) -> bool:
        """Whether a row itself is at fault, so that it is not sent again in this run."""

    def culprit(self, error: RotatorError) -> int | None:
        """The index of the task that a refusal names."""
        return None

    def refused(self, task: Task, error: RotatorError) -> JobError | None:
        """Hears of a refused task, and may end the run."""
        return None


class Watcher(Protocol):
    """Is told how a run is going."""

    def advanced(self, rows: int, spent: Spent) -> None:
        """So many more rows are answered or refused, and saved."""

    def refresh(self) -> None:
        """Time has passed, whether or not anything has happened."""

    def waiting(self, what: str, seconds: float, error: RotatorError) -> None:
        """The run waits so long for a model, or for quota. It may say so many times."""
