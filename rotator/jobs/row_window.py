"""Limits how many of a job's rows are in flight at once."""

import asyncio

from rotator.jobs.rows import Task

INITIAL_SIZE = 32
MIN_REQUESTS = 8  # a full window is split over this many, so that one can start while the others are in flight
MAX_BYTES = 32 << 20


class RowWindow:
    """Counts the rows that are started but not yet saved, which bounds a job's memory and what a crash loses.

    The window starts small, so that a mistake shows early and cheaply. It grows by one row for each answer, and so
    doubles with each round. The pool decides when a row is really sent: the window only keeps its queue supplied.
    """

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._size = min(INITIAL_SIZE, max_rows)
        self._rows = self._bytes = 0
        self._freed = asyncio.Event()

    @property
    def share(self) -> int:
        """The most rows that one request should take."""
        return max(self._size // MIN_REQUESTS, 1)

    def grow(self) -> None:
        self._size = min(self._size + 1, self._max_rows)

    def shrink(self) -> None:
        self._size = min(INITIAL_SIZE, self._max_rows)

    def take(self, tasks: list[Task]) -> None:
        self._rows += len(tasks)
        self._bytes += sum(len(task.payload) for task in tasks)

    def free(self, tasks: list[Task]) -> None:
        self._rows -= len(tasks)
        self._bytes -= sum(len(task.payload) for task in tasks)
        self._freed.set()

    async def wait_for_room(self, rows: int) -> None:
        while self._rows and (self._rows + rows > self._size or self._bytes >= MAX_BYTES):
            await self._next_free()

    async def wait_until_empty(self) -> None:
        while self._rows:
            await self._next_free()

    async def _next_free(self) -> None:
        self._freed.clear()
        await self._freed.wait()
