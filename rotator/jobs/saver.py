"""A run's only way to its ledger, which blocks and so is kept off the event loop."""

import asyncio
import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rotator.jobs.ledger import Ledger, Outcomes
from rotator.jobs.rows import Task
from rotator.jobs.window import Window
from rotator.jobs.work import Watcher
from rotator.model.record import Record

T = TypeVar("T")


class Saver:
    """Saves outcomes as soon as they land. Those that land during one commit share the next."""

    def __init__(self, ledger: Ledger, window: Window, watcher: Watcher) -> None:
        self._ledger, self._window, self._watcher = ledger, window, watcher
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="rotator-ledger")
        self._spent = ledger.spent()
        self.outcomes = Outcomes()  # not yet saved
        self._ended: list[Task] = []
        self._wanted = asyncio.Event()
        self._closing = False

    async def read(self, query: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(query))

    def ended(self, task: Task, record: Record) -> None:
        """The task's outcome, if it has one, is in `outcomes`."""
        if tokens := record.usage.total:
            self._spent.tokens += tokens
            if record.cost is None:
                self._spent.unpriced += tokens
            else:
                self._spent.dollars += record.cost
        self._ended.append(task)
        self._wanted.set()

    async def keep_saving(self) -> None:
        """Returns after `close`, when all is saved."""
        with self._thread:
            while self._ended or not self._closing:
                await self._wanted.wait()
                self._wanted.clear()
                await self._save()

    def close(self) -> None:
        self._closing = True
        self._wanted.set()

    async def _save(self) -> None:
        outcomes, ended, spent = self.outcomes, self._ended, dataclasses.replace(self._spent)
        self.outcomes, self._ended = Outcomes(), []
        await asyncio.wrap_future(self._thread.submit(self._ledger.record, outcomes, spent))
        self._window.free(len(ended), sum(len(task.payload) for task in ended))
        self._watcher.advanced(sum(task.copies for task, _ in [*outcomes.answered, *outcomes.refused]), spent)
