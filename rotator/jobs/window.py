"""How many of a job's rows are out at once."""

import asyncio

FIRST_SIZE = 32
MOST_BYTES = 32 << 20


class Window:
    """Counts the rows that have been started and not yet saved, which bounds a job's memory and what a crash loses.

    It starts small, so that a mistake shows early and cheaply, and doubles with each round of answers. The pool
    decides when a row is really sent: the window only keeps its queue supplied.
    """

    def __init__(self, most_rows: int) -> None:
        self._most_rows = most_rows
        self._size = min(FIRST_SIZE, most_rows)
        self._rows = self._bytes = 0
        self._freed = asyncio.Event()

    def grow(self) -> None:
        self._size = min(self._size + 1, self._most_rows)

    def shrink(self) -> None:
        self._size = min(FIRST_SIZE, self._most_rows)

    def take(self, size: int) -> None:
        self._rows += 1
        self._bytes += size

    def free(self, rows: int, size: int) -> None:
        self._rows -= rows
        self._bytes -= size
        self._freed.set()

    async def wait_for_room(self) -> None:
        while self._rows >= self._size or self._bytes >= MOST_BYTES:
            await self._next_free()

    async def wait_until_empty(self) -> None:
        while self._rows:
            await self._next_free()

    async def _next_free(self) -> None:
        self._freed.clear()
        await self._freed.wait()
