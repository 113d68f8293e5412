"""Runs each paced account's review in the background when it is due, so that choosing a key never runs a fit."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable, Iterable
from math import inf
from typing import Any

from rotator.clock import Clock
from rotator.tasks import Supervisor

Review = Callable[[], Coroutine[Any, Any, None]]


class Reviewer:
    """Runs reviews one at a time, so that fitting never uses more than one thread."""

    def __init__(self, clock: Clock, wake: Callable[[Iterable[Hashable]], None]) -> None:
        """`wake` makes the pool re-check the keys whose holds wait on the given causes."""
        self._clock, self.wake = clock, wake
        self._timers: dict[Hashable, tuple[float, asyncio.TimerHandle]] = {}
        self._due: dict[Hashable, Review] = {}
        self._tasks = Supervisor()
        self._task: asyncio.Task[None] | None = None

    def schedule(self, account: Hashable, at: float, review: Review) -> None:
        """Schedules a review at `at`, unless the account already has one that is due no later."""
        planned, timer = self._timers.get(account, (inf, None))
        if at < planned and account not in self._due:
            if timer:
                timer.cancel()
            delay = at - self._clock.now()
            self._timers[account] = at, asyncio.get_running_loop().call_later(delay, self._start, account, review)

    async def aclose(self) -> None:
        for _, timer in self._timers.values():
            timer.cancel()
        await self._tasks.aclose()

    def _start(self, account: Hashable, review: Review) -> None:
        del self._timers[account]
        self._due[account] = review
        if self._task is None or self._task.done():
            self._task = self._tasks.run_once("rate limit review", self._review_all())

    async def _review_all(self) -> None:
        while self._due:
            review = self._due.pop(next(iter(self._due)))
            await asyncio.wait([self._tasks.run_once("review of one account", review())])  # a failure stops no other
