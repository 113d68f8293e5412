"""Decides when a lane starts its next batch."""

import asyncio
from math import inf

from rotator.cache.vectors import Cache
from rotator.embeddings.batch import Batch, BatchSpec
from rotator.embeddings.bisector import Bisector
from rotator.embeddings.body import profile_of
from rotator.embeddings.queue import Submission, TextQueue
from rotator.embeddings.sender import Sender
from rotator.errors import RotatorError
from rotator.failures.demand import Demand
from rotator.tasks import Supervisor

LINGER_SHARE = 0.1  # of the recent latency, for each batch in flight
MAX_LINGER_SECONDS = 0.25
MAX_IN_FLIGHT_WAIT_SECONDS = 10.0  # how long a failed submission waits for its other calls
HUNG_ALLOWANCE = 8  # counting overdue calls, a lane may have this many times its limit of parallel calls

_YIELD_EVERY = 2048  # texts to queue before yielding to the event loop
_MIN_TIMER_SECONDS = 0.001


class Lane:
    """Holds the submissions that may share calls, and starts batches for them.

    An idle lane starts a batch on the next iteration of the event loop. A busy one first lingers for a small share of
    the recent latency, so load sets the batch size. No batch is started while another is waiting for a key. An
    overdue call is left to finish, but no longer counts against the limit on parallel calls.
    """

    def __init__(self, spec: BatchSpec, cache: Cache, tasks: Supervisor) -> None:
        self._spec, self._cache, self._tasks = spec, cache, tasks
        self._queue = TextQueue()
        self._bisector = Bisector(spec, self._queue, Sender(spec, self._queue, cache), self._wake)
        self._parallel = min(profile_of(target).parallel for target in spec.targets)
        self._submissions: set[Submission] = set()
        self._batches: dict[asyncio.Task[None], Batch] = {}
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._woken = self._dropping = False
        self._lingering_since = inf

    @property
    def idle(self) -> bool:
        return not self._submissions

    async def serve(self, submission: Submission, *, cached: bool) -> None:
        """Return when the submission has its vectors, or raise its error."""
        self._submissions.add(submission)
        try:
            await self._enqueue(submission, cached)
            if error := await submission.outcome:
                self._queue.withdraw(submission)
                # Let its calls in flight reach the cache, so that a retry does not pay for their texts again.
                if in_flight := [call for call in submission.calls if not call.done()]:
                    await asyncio.wait(in_flight, timeout=None if submission.on_vector else MAX_IN_FLIGHT_WAIT_SECONDS)
                raise error
        finally:
            self._leave(submission)

    def fail_all(self, error: RotatorError) -> None:
        for submission in self._submissions:
            submission.end(error)

    async def _enqueue(self, submission: Submission, cached: bool) -> None:
        now, tokens = self._loop.time(), 0
        for count, text in enumerate(submission.texts.values(), 1):
            if cached and (vector := self._cache.recent(text.digest)):  # it arrived after the cache was read
                submission.deliver(text.digest, vector, now)
            else:
                tokens += self._queue.add(submission, text).tokens
            if count % _YIELD_EVERY == 0 and not self._spec.whole:
                await asyncio.sleep(0)
                if submission.over:
                    return
        self._expect(tokens, len(submission.texts))
        self._wake()

    def _expect(self, tokens: int, texts: int) -> None:
        """Tells the pool what this client asks for, so that other clients leave room for it."""
        target = self._spec.targets[0]
        demand = Demand(texts if profile_of(target).input_is_request else 1, tokens, self._spec.client)
        self._spec.services.pool.upstream(*target).expect(demand)

    def _leave(self, submission: Submission) -> None:
        submission.outcome.cancel()
        self._submissions.discard(submission)
        self._queue.leave(submission)
        may_abandon = self.idle or len(submission.vectors) < len(submission.texts)
        if may_abandon and self._batches and not self._dropping:
            self._dropping = True
            self._loop.call_soon(self._drop_abandoned)  # once for all that leave in this loop iteration

    def _drop_abandoned(self) -> None:
        """Cancels the calls that nobody waits for, which frees their keys."""
        self._dropping = False
        for task, batch in self._batches.items():
            if self.idle or batch.abandoned:
                task.cancel()

    def _wake(self) -> None:
        """Schedules `_consider` after a change, unless it is already scheduled or the lane should keep lingering."""
        lingering = self._timer is not None and bool(self._batches) and not self._has_a_full_batch()
        if not self._woken and not lingering:
            self._woken = True
            self._loop.call_soon(self._consider)

    def _consider(self) -> None:
        """Starts a batch if one is due, or sets a timer to check again."""
        if self._timer:
            self._timer.cancel()
        self._timer, self._woken = None, False
        if not self._queue.first():
            self._lingering_since = inf
            return
        self._lingering_since = min(self._lingering_since, self._loop.time())
        if any(batch.lease is None for batch in self._batches.values()):
            return  # that batch is waiting for a key, and will take what is queued
        delay = self._delay()
        if delay > _MIN_TIMER_SECONDS:
            self._timer = self._loop.call_later(delay, self._consider)
        else:
            self._lingering_since = inf
            self._start(Batch(self._spec, self._queue, self._wake))

    def _delay(self) -> float:
        """Seconds until the next batch may start, or until it is worth looking again."""
        busy = sum(not batch.overdue for batch in self._batches.values())
        if busy >= self._parallel or len(self._batches) >= HUNG_ALLOWANCE * self._parallel:
            return MAX_LINGER_SECONDS  # by then a call may be overdue
        if self._has_a_full_batch():
            return 0
        linger = min(LINGER_SHARE * self._spec.learned.latency * busy, MAX_LINGER_SECONDS)
        return self._lingering_since + linger - self._loop.time()

    def _has_a_full_batch(self) -> bool:
        learned = self._spec.learned
        return self._queue.inputs >= learned.inputs.limit or self._queue.tokens >= learned.tokens.limit

    def _start(self, batch: Batch) -> None:
        task = self._tasks.run_once("embedding batch", self._resolve(batch))
        self._batches[task] = batch
        task.add_done_callback(self._finished)

    async def _resolve(self, batch: Batch) -> None:
        try:
            await self._bisector.resolve(batch)
        except Exception:
            self.fail_all(RotatorError("An internal error stopped the batch."))
            raise

    def _finished(self, task: asyncio.Task[None]) -> None:
        del self._batches[task]
        if self._timer:  # its delay was computed with one more batch in flight
            self._timer.cancel()
            self._timer = None
        self._wake()
