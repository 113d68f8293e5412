"""Runs all of a runner's ledger operations on one thread, since they would block the event loop."""

import asyncio
import dataclasses
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rotator.errors import RotatorError
from rotator.jobs.ledger import Ledger, Outcomes
from rotator.jobs.row_window import RowWindow
from rotator.jobs.rows import Task
from rotator.jobs.work import Watcher
from rotator.model.record import Record

T = TypeVar("T")


class Saver:
    """Saves outcomes as soon as they arrive. Those that arrive during one commit share the next."""

    def __init__(self, ledger: Ledger, window: RowWindow, watcher: Watcher) -> None:
        self._ledger, self._window, self._watcher = ledger, window, watcher
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="rotator-ledger")
        self._spent = ledger.spent()
        self._unsaved = Outcomes()
        self._wanted = asyncio.Event()
        self._closing = False

    async def read(self, query: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(query))

    def answered(self, task: Task, result: bytes) -> None:
        self._unsaved.answered.append((task, result))
        self._wanted.set()

    def refused(self, task: Task, error: RotatorError) -> None:
        self._unsaved.refused.append((task, error))
        self._wanted.set()

    def failed(self, tasks: Iterable[Task], error: RotatorError) -> None:
        self._unsaved.failed += [(task, error) for task in tasks]
        self._wanted.set()

    def spend(self, record: Record) -> None:
        self._spent.add(record)
        self._wanted.set()

    async def keep_saving(self) -> None:
        """Saves outcomes until `close` is called and none is left unsaved."""
        with self._thread:
            while self._wanted.is_set() or not self._closing:
                await self._wanted.wait()
                self._wanted.clear()
                await self._save()

    def close(self) -> None:
        self._closing = True
        self._wanted.set()

    async def _save(self) -> None:
        outcomes, spent = self._unsaved, dataclasses.replace(self._spent)
        self._unsaved = Outcomes()
        await asyncio.wrap_future(self._thread.submit(self._ledger.record, outcomes, spent))
        self._window.free(outcomes.ended + [task for task, _ in outcomes.failed])
        self._watcher.advanced(sum(task.copies for task in outcomes.ended), spent)
