"""How many of a job's rows are out at once."""

import asyncio

from rotator.jobs.rows import Task

INITIAL_SIZE = 32
MIN_REQUESTS = 8  # that share a full window, so that one can start while the others are out
MAX_BYTES = 32 << 20


class RowWindow:
    """Counts the rows that have been started and not yet saved, which bounds a job's memory and what a crash loses.

    It starts small, so that a mistake shows early and cheaply, and doubles with each round of answers. The pool
    decides when a row is really sent: the window only keeps its queue supplied.
    """

    def __init__(self, most_rows: int) -> None:
        self._most_rows = most_rows
        self._size = min(INITIAL_SIZE, most_rows)
        self._rows = self._bytes = 0
        self._freed = asyncio.Event()

    @property
    def share(self) -> int:
        """The most rows that one request should take."""
        return max(self._size // MIN_REQUESTS, 1)

    def grow(self) -> None:
        self._size = min(self._size + 1, self._most_rows)

    def shrink(self) -> None:
        self._size = min(INITIAL_SIZE, self._most_rows)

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
