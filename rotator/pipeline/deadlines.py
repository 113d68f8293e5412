"""Provides timeouts like `asyncio.timeout` that share one timer, since a timer each adds much to a fast call's cost."""

import asyncio
from typing import Any

SLACK = 0.01  # seconds; the loop's timers can fire a little early


class Deadlines:
    """Tracks the running timeouts. The timer is set for the earliest, and is not reset when that block finishes."""

    def __init__(self) -> None:
        self._running: set[Deadline] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0.0

    def limit(self, seconds: float) -> "Deadline":
        """Returns a context manager that raises TimeoutError if its block takes longer than `seconds`."""
        deadline = Deadline(self._running, seconds)
        if self._timer is None or deadline.due < self._timer_at:
            self._set_timer(deadline.due)
        return deadline

    def _set_timer(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._timer_at = asyncio.get_running_loop().call_at(due, self._expire), due

    def _expire(self) -> None:
        now, self._timer = asyncio.get_running_loop().time(), None
        for deadline in [deadline for deadline in self._running if deadline.due <= now + SLACK]:
            deadline.expire()
        if self._running:
            self._set_timer(min(deadline.due for deadline in self._running))


class Deadline:
    """One time limit. It cancels the current task, and turns that cancellation into TimeoutError."""

    def __init__(self, running: "set[Deadline]", seconds: float) -> None:
        task = asyncio.current_task()
        assert task
        self._running, self._task, self._expired = running, task, False
        self.due = task.get_loop().time() + seconds

    def expire(self) -> None:
        self._expired = True
        self._running.discard(self)
        self._task.cancel()

    def __enter__(self) -> None:
        self._running.add(self)

    def __exit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        self._running.discard(self)
        # If something else has also cancelled the task, that cancellation must propagate.
        if self._expired and self._task.uncancel() == 0 and kind is asyncio.CancelledError:
            raise TimeoutError from None
