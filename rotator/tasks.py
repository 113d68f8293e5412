"""Runs background tasks, and makes sure that every failure of one is logged."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from rotator.backoff import backoff

log = logging.getLogger("rotator")

INITIAL_PAUSE = 0.5  # seconds before a failed task is restarted
MAX_PAUSE_SECONDS = 60.0


class Supervisor:
    """Owns some background tasks: it logs their failures, and cancels them when it is closed."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def keep_running(self, name: str, work: Callable[[], Awaitable[None]]) -> None:
        """Runs `work` until it returns, and restarts it with backoff whenever it raises."""
        self.run_once(name, _restarting(name, work))

    def run_once(self, name: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs `work` as a task that is not restarted if it fails. Its owner starts it again when it is next needed."""
        task = asyncio.create_task(work, name=name)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("The background task '%s' failed.", task.get_name(), exc_info=error)


async def _restarting(name: str, work: Callable[[], Awaitable[None]]) -> None:
    loop, failures = asyncio.get_running_loop(), 0
    while True:
        began = loop.time()
        try:
            return await work()
        except Exception:
            ran_well = loop.time() - began > MAX_PAUSE_SECONDS
            failures = 1 if ran_well else failures + 1
            pause = backoff(failures, INITIAL_PAUSE, MAX_PAUSE_SECONDS)
            log.exception("The background task '%s' failed, and restarts in %g s.", name, pause)
        await asyncio.sleep(pause)
