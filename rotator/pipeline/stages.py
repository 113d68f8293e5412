"""Divides a request's work into stages, so that under load each stage runs for many requests in a row.

A stage's code then stays in the CPU's caches, which raises the throughput by a tenth or more. An idle proxy pays a few
turns of the event loop for it.
"""

import asyncio
from collections.abc import Awaitable

MAX_TURNS = 10  # turns of the event loop; about as many as a request takes if its provider answers at once


def next_stage() -> Awaitable[None]:
    """Lets the other requests that are ready finish the present stage first."""
    return asyncio.sleep(0)


class StageBarrier:
    """Holds requests while every turn of the event loop brings more of them, and then releases them together.

    Without it, requests spread evenly over the stages, and each stage runs for only a few at a time.
    """

    def __init__(self) -> None:
        self._waiting: list[asyncio.Future[None]] = []

    def wait(self) -> Awaitable[None]:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._release_unless_growing, 1, 1)
        self._waiting.append(released := loop.create_future())
        return released

    def _release_unless_growing(self, last_count: int, turns: int) -> None:
        if len(self._waiting) > last_count and turns < MAX_TURNS:
            asyncio.get_running_loop().call_soon(self._release_unless_growing, len(self._waiting), turns + 1)
            return
        waiting, self._waiting = self._waiting, []
        for released in waiting:
            if not released.cancelled():
                released.set_result(None)
