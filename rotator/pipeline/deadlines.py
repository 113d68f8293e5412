"""A time limit for many calls on one timer, since a timer for each is a large part of a fast call's cost."""

import asyncio
from typing import Any

Task = asyncio.Task[Any]


class Deadlines:
    def __init__(self) -> None:
        self._due: dict[Task, float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0.0

    def start(self, seconds: float) -> Task:
        """The current task is cancelled in `seconds`, unless it calls `stop` first."""
        task = asyncio.current_task()
        assert task
        due = self._due[task] = task.get_loop().time() + seconds
        if self._timer is None or due < self._timer_at:
            self._set_timer(due)
        return task

    def stop(self, task: Task) -> None:
        self._due.pop(task, None)

    def struck(self, task: Task) -> bool:
        """Whether a cancellation came from here alone. If so, it is withdrawn."""
        return task not in self._due and task.uncancel() == 0

    def _set_timer(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._timer_at = asyncio.get_running_loop().call_at(due, self._strike), due

    def _strike(self) -> None:
        now, self._timer = asyncio.get_running_loop().time(), None
        for task in [task for task, due in self._due.items() if due <= now + 0.01]:
            del self._due[task]
            task.cancel()
        if self._due:
            self._set_timer(min(self._due.values()))
