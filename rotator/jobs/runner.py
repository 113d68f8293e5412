"""Sends a job's tasks through the pipeline, as fast as the pool takes them."""

import asyncio
import logging
from collections import defaultdict
from functools import partial
from itertools import islice
from math import inf

from rotator.embeddings.batcher import Coalescer
from rotator.errors import RateLimitError, RotatorError
from rotator.failures.rules import Kind
from rotator.jobs.ledger import Ledger
from rotator.jobs.model_backoff import MAX_PAUSE_SECONDS, ModelBackoff
from rotator.jobs.row_window import RowWindow
from rotator.jobs.rows import Task
from rotator.jobs.saver import Saver
from rotator.jobs.work import JobError, Watcher, Work
from rotator.model.record import Record
from rotator.pipeline.context import Context
from rotator.pipeline.services import Services
from rotator.pool.pool import Pool

log = logging.getLogger("rotator")

PAUSES = (0.0, 2.0, 6.0)  # seconds before the first try at a task, the second and the last
NOTICEABLE_WAIT = 1.0  # seconds


class Runner:
    """One run of a job. A request may carry several tasks, but each is answered, refused and saved separately.

    It makes passes over the remaining tasks, always taking those that have failed least. A failed task is thus
    retried only after all the others have had their turn, when an outage may be over. A rate limit does not count as
    a failure: the task just waits for the next pass. A model's `ModelBackoff` says when to pause sending to it. The
    runner sleeps through a short pause, and during a long one goes on to other models' tasks.

    To stop, it closes the pool. That rejects the requests that have no key yet, and lets calls in flight finish.
    """

    def __init__(self, ledger: Ledger, work: Work, services: Services, batcher: Coalescer, watcher: Watcher) -> None:
        self._ledger, self._work, self._watcher = ledger, work, watcher
        self._services, self._batcher = services, batcher
        self._window = RowWindow(work.max_rows)
        self._saver = Saver(ledger, self._window, watcher)
        self._backoffs: defaultdict[str, ModelBackoff] = defaultdict(lambda: ModelBackoff(work.max_wait))
        self._requests: set[asyncio.Task[None]] = set()
        self._stopping = asyncio.Event()
        self._error: JobError | None = None

    @property
    def given_up(self) -> dict[str, RotatorError]:
        """The models that it stopped sending to, and why."""
        return {model: backoff.final_error for model, backoff in self._backoffs.items() if backoff.final_error}

    async def run(self) -> None:
        """Runs until nothing is left to try or `stop` is called, and saves every outcome. May raise JobError."""
        saving, feeding = asyncio.create_task(self._saver.keep_saving()), asyncio.create_task(self._feed())
        stopping = asyncio.create_task(self._stopping.wait())
        try:
            ends = [saving, feeding, stopping]
            while not any(end.done() for end in ends):
                self._watcher.refresh()
                self._report_quota_wait()
                await asyncio.wait(ends, timeout=NOTICEABLE_WAIT / 2, return_when=asyncio.FIRST_COMPLETED)
            if feeding.done():
                feeding.result()
        finally:
            feeding.cancel()
            stopping.cancel()
            await self._drain()
            self._saver.close()
            await saving
        if self._error:
            raise self._error

    def stop(self) -> None:
        self._stopping.set()
        self._services.pool.close()

    def drop_calls(self) -> None:
        for request in self._requests:
            request.cancel()

    def _report_quota_wait(self) -> None:
        """Tells the watcher when every key is at its limit. Waiting in the pool's queue raises no error to show it."""
        pool, now = self._services.pool, self._services.clock.now()
        if pool.waiting and NOTICEABLE_WAIT < (wait := _next_free(pool, now) - now) < inf:
            self._watcher.waiting("quota", wait, RateLimitError("Every key is at its limit."))

    async def _drain(self) -> None:
        self.stop()
        if self._requests:
            await asyncio.wait(self._requests, timeout=self._work.drain_timeout)
        if self._requests:
            self.drop_calls()
            await asyncio.wait(self._requests)

    async def _feed(self) -> None:
        while True:
            failures = await self._saver.read(partial(self._ledger.fewest_failures, list(self.given_up)))
            if failures is None or failures == len(PAUSES):
                return
            await asyncio.sleep(PAUSES[failures])
            if not await self._make_a_pass(failures):
                await asyncio.sleep(MAX_PAUSE_SECONDS / 2)  # every task left is for a model that is paused for longer
            await self._window.wait_until_empty()

    async def _make_a_pass(self, failures: int) -> bool:
        """Starts the tasks that have failed exactly `failures` times. Returns False if none could be started."""
        after, started = -1, False
        while True:
            skipped = [model for model in self._backoffs if self._paused_for(model) > MAX_PAUSE_SECONDS]
            tasks = await self._saver.read(partial(self._ledger.next_tasks, after, failures, skipped))
            if not tasks:
                return started
            after = tasks[-1].number
            # A task that has failed is retried alone, so that another task cannot make it fail again.
            size = 1 if failures else self._work.rows_per_request
            waiting = iter(tasks)
            while group := list(islice(waiting, min(size, self._window.share))):
                started |= await self._start(group)

    async def _start(self, tasks: list[Task]) -> bool:
        """Sends the tasks once the window has room. Returns False, and sends none, if their model has a long pause."""
        await self._window.wait_for_room(len(tasks))
        while (wait := self._paused_for(tasks[0].model)) > 0:
            if wait > MAX_PAUSE_SECONDS:
                return False
            await asyncio.sleep(wait)
        self._window.take(tasks)
        self._send(tasks)
        return True

    def _send(self, tasks: list[Task]) -> None:
        request = asyncio.create_task(self._request(tasks))
        self._requests.add(request)
        request.add_done_callback(self._requests.discard)

    async def _request(self, tasks: list[Task]) -> None:
        record, sent_at, left = Record(), self._services.clock.now(), dict(enumerate(tasks))

        def answered(index: int, result: bytes) -> None:
            task = left.pop(index)
            self._saver.answered(task, result)
            self._backoffs[task.model].answered()
            self._window.grow()

        try:
            with Context(self._services, record) as context:
                await self._work.send(context, self._batcher, tasks, answered)
        except JobError as error:
            self._end(error)
        except RotatorError as error:
            self._not_answered(left, error, sent_at)
        except Exception:
            log.exception("The row at %s could not be sent.", tasks[0].place)
            self._not_answered(left, RotatorError("An internal error stopped this row."), sent_at)
        finally:
            self._saver.spend(record)

    def _not_answered(self, left: dict[int, Task], error: RotatorError, sent_at: float) -> None:
        """Handles a request's error. `left` has the tasks that got no result, by their index in the request."""
        if self._stopping.is_set() or not left:
            return
        if self._work.is_refusal(error):
            self._refused(left, error)
            return
        model, now = next(iter(left.values())).model, self._services.clock.now()
        backoff = self._backoffs[model]
        if isinstance(error, RateLimitError):
            self._window.free(list(left.values()))  # they stay as they are in the ledger
            backoff.limited(error, now)
        else:
            self._saver.failed(left.values(), error)
            backoff.failed(error, sent_at, now)
            if backoff.resumes_at > now:
                self._window.shrink()  # so that few rows use up a try to find out whether the outage is over
        if now < backoff.resumes_at < inf:
            self._watcher.waiting(model, backoff.expected_at - now, error)

    def _refused(self, left: dict[int, Task], error: RotatorError) -> None:
        """Records the task at fault, if it is known. The others are resent one by one, since bad rows cluster."""
        index = next(iter(left)) if len(left) == 1 else self._work.index_at_fault(error)
        if index in left:
            task = left.pop(index)
            self._saver.refused(task, error)
            if ending := self._work.refused(task, error):
                self._end(ending)
                return
        for task in left.values():
            self._send([task])

    def _end(self, error: JobError) -> None:
        self._error = self._error or error
        self.stop()

    def _paused_for(self, model: str) -> float:
        backoff = self._backoffs.get(model)
        return backoff.resumes_at - self._services.clock.now() if backoff else 0


def _next_free(pool: Pool, now: float) -> float:
    """Returns when a key can next take a call for any model in use. A key that is only busy counts as free now."""
    soonest = inf
    for upstream in pool.upstreams.values():
        for key in upstream.rotation.provider.keys:
            hold = upstream.hold(key, now)
            if hold is None or hold.kind is Kind.BUSY:
                return now
            soonest = min(soonest, hold.until)
    return soonest
