"""Sending a job's tasks through the pipeline, as fast as the pool takes them."""

import asyncio
import logging
from collections import defaultdict
from functools import partial
from math import inf

from rotator.embeddings.batcher import EmbeddingBatcher
from rotator.errors import RateLimitError, RotatorError
from rotator.jobs.gate import LONGEST_PAUSE, Gate
from rotator.jobs.ledger import Ledger
from rotator.jobs.rows import Task
from rotator.jobs.saver import Saver
from rotator.jobs.window import Window
from rotator.jobs.work import JobError, Watcher, Work
from rotator.model.record import Record
from rotator.pipeline.context import Context
from rotator.pipeline.services import Services
from rotator.providers.bundled import model_table

log = logging.getLogger("rotator")

PAUSES = (0.0, 2.0, 6.0)  # seconds before the first try at a task, the second and the last


class Runner:
    """One run of a job. Each task is one request, so each is answered, refused and saved by itself.

    It makes passes over the tasks that are left, always taking those that have failed least. A task that fails is
    thus tried again only when all the others have had their turn, by when an outage may be over. One that is
    rate limited has not failed, and just waits for the next pass. A model's `Gate` says when to send it nothing: a
    short wait is sat out, and during a long one the pass goes on to other models' tasks.

    To stop, it closes the pool. That turns away the requests that have no key yet, and leaves the calls under
    way to finish.
    """

    def __init__(
        self, ledger: Ledger, work: Work, services: Services, batcher: EmbeddingBatcher, watcher: Watcher
    ) -> None:
        self._ledger, self._work, self._watcher = ledger, work, watcher
        self._services, self._batcher = services, batcher
        self._window = Window(work.most_rows)
        self._saver = Saver(ledger, self._window, watcher)
        self._gates: defaultdict[str, Gate] = defaultdict(lambda: Gate(work.max_wait))
        self._requests: set[asyncio.Task[None]] = set()
        self._stopping = asyncio.Event()
        self._error: JobError | None = None

    @property
    def given_up(self) -> dict[str, RotatorError]:
        """The models that it stopped sending to, and why."""
        return {model: gate.final_error for model, gate in self._gates.items() if gate.final_error}

    async def run(self) -> None:
        """Returns, with every outcome saved, when nothing is left to try or it was stopped. Raises JobError."""
        await asyncio.to_thread(model_table)  # or the first answer would wait for the table to be read
        saving, feeding = asyncio.create_task(self._saver.keep_saving()), asyncio.create_task(self._feed())
        stopping = asyncio.create_task(self._stopping.wait())
        try:
            await asyncio.wait([saving, feeding, stopping], return_when=asyncio.FIRST_COMPLETED)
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
                await asyncio.sleep(LONGEST_PAUSE / 2)  # every task left is behind a gate that is shut for longer
            await self._window.wait_until_empty()

    async def _make_a_pass(self, failures: int) -> bool:
        """Start the tasks that have failed so many times. False if none could be."""
        after, started = -1, False
        while True:
            skipped = [model for model in self._gates if self._shut_for(model) > LONGEST_PAUSE]
            tasks = await self._saver.read(partial(self._ledger.next_tasks, after, failures, skipped))
            if not tasks:
                return started
            for task in tasks:
                started |= await self._start(task)
            after = tasks[-1].number

    async def _start(self, task: Task) -> bool:
        """False if it is passed over, since its model's gate is shut for long."""
        await self._window.wait_for_room()
        while (wait := self._shut_for(task.model)) > 0:
            if wait > LONGEST_PAUSE:
                return False
            await asyncio.sleep(wait)
        self._window.take(len(task.payload))
        request = asyncio.create_task(self._request(task))
        self._requests.add(request)
        request.add_done_callback(self._requests.discard)
        return True

    async def _request(self, task: Task) -> None:
        record, sent_at = Record(), self._services.clock.now()
        try:
            with Context(self._services, record) as context:
                result = await self._work.send(context, self._batcher, task)
        except JobError as error:
            self._error = self._error or error
            self.stop()
        except RotatorError as error:
            self._not_answered(task, error, sent_at)
        except Exception:
            log.exception("The row at %s could not be sent.", task.place)
            self._not_answered(task, RotatorError("An internal error stopped this row."), sent_at)
        else:
            self._saver.outcomes.answered.append((task, result))
            self._gates[task.model].answered()
            self._window.grow()
        finally:
            self._saver.ended(task, record)

    def _not_answered(self, task: Task, error: RotatorError, sent_at: float) -> None:
        if self._stopping.is_set():
            return
        if self._work.is_refusal(error):
            self._saver.outcomes.refused.append((task, error))
            return
        gate, now = self._gates[task.model], self._services.clock.now()
        was_open = gate.opens_at <= now
        if isinstance(error, RateLimitError):
            gate.limited(error, now)
        else:
            self._saver.outcomes.failed.append((task, error))
            gate.failed(error, sent_at, now)
        if was_open and now < gate.opens_at < inf:
            self._window.shrink()
            self._watcher.waiting(task.model, gate.opens_at - now, error)

    def _shut_for(self, model: str) -> float:
        gate = self._gates.get(model)
        return gate.opens_at - self._services.clock.now() if gate else 0
