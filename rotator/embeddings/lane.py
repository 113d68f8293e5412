"""When a lane sends, and what becomes of each batch.

An idle lane sends at the end of the loop turn. A busy one lingers for a small share of the recent
latency, so load sets the batch size. Only one batch at a time is started to wait for a key, and
it stays open until it has one, so scarce quota makes batches larger.
"""

import asyncio
import copy
import logging
from math import inf

from rotator.embeddings.batch import Batch, BatchSpec, NothingLeft, Rejected
from rotator.embeddings.cache import Cache
from rotator.embeddings.inputs import share_out
from rotator.embeddings.queue import Entry, Queue, Submission
from rotator.errors import BadRequestError, RateLimitError, RotatorError
from rotator.failures.rules import CALLER_FAULTS, Kind
from rotator.pipeline.retry import retry
from rotator.pool.demand import Demand
from rotator.pool.upstream import Candidate

log = logging.getLogger("rotator")

LINGER_SHARE = 0.1  # of the latency, for each batch in flight
LONGEST_LINGER = 0.25
LONGEST_LANDING = 5


class Lane:
    """The inputs that may share calls, and the batches that carry them."""

    def __init__(self, spec: BatchSpec, cache: Cache) -> None:
        self.spec, self._cache = spec, cache
        self.queue = Queue()
        self.submissions: set[Submission] = set()
        self.tasks: dict[asyncio.Task[None], Batch] = {}
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._poked = False
        self._queued_at = inf
        self._latency = 0.05
        self._parallel = min(target.provider.profile.embedding.parallel for target in spec.targets)

    def poke(self) -> None:
        """Something changed: look again at the end of this loop turn."""
        if self._poked or (self._timer and self.tasks and not self._full()):
            return
        self._poked = True
        self._loop.call_soon(self._consider)

    def leave(self, submission: Submission) -> None:
        """The submission is over. Calls that nobody else waits for are dropped, which frees their keys."""
        self.submissions.discard(submission)
        self.queue.leave(submission)
        if submission.missing:
            for task, batch in self.tasks.items():
                held = batch.entries + batch.handed_over
                if not self.submissions or (held and not any(entry.live() for entry in held)):
                    task.cancel()

    def send_whole(self) -> None:
        self._start(Batch(self.spec, self.queue, self.poke, self.queue.take(inf, inf)))

    def _full(self) -> bool:
        return self.queue.inputs >= self.spec.caps.inputs or self.queue.tokens >= self.spec.caps.tokens

    def _consider(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._poked, now = None, False, self._loop.time()
        if not self.queue.first():
            self._queued_at = inf
            return
        self._queued_at = min(self._queued_at, now)
        if len(self.tasks) >= self._parallel or not all(batch.holds_key for batch in self.tasks.values()):
            return
        linger = min(LINGER_SHARE * self._latency * len(self.tasks), LONGEST_LINGER) - (now - self._queued_at)
        if linger > 0.001 and not self._full():
            self._timer = self._loop.call_later(linger, self._consider)
            return
        self._queued_at = inf
        self._start(Batch(self.spec, self.queue, self.poke))

    def _start(self, batch: Batch) -> None:
        task = asyncio.create_task(self._resolve(batch))
        self.tasks[task] = batch
        task.add_done_callback(self._finished)

    def _finished(self, task: "asyncio.Task[None]") -> None:
        self.tasks.pop(task).give_back()
        if not task.cancelled() and (error := task.exception()):
            log.error("An embedding batch failed unexpectedly.", exc_info=error)
            for submission in self.submissions:
                submission.end(RotatorError("An internal error stopped the batch."))
        self.poke()

    async def _resolve(self, batch: Batch) -> None:
        try:
            await self._send(batch)
        except Rejected as rejected:
            await self._isolate(batch, rejected)

    async def _send(self, batch: Batch) -> bool:
        """True if its callers got their vectors. Raises Rejected."""
        services, pool = self.spec.services, self.spec.services.pool
        if not (first := batch.entries[0] if batch.entries else self.queue.first()):
            return False
        candidates = []
        for target in self.spec.targets:
            requests = len(batch.entries) if target.provider.profile.embedding.input_is_request else 1
            tokens = sum(entry.tokens for entry in batch.entries) or first.tokens
            demand = Demand(max(requests, 1), tokens, self.spec.client)
            candidates.append(Candidate(target, pool.upstream(target.provider, target.model), demand))
        try:
            patience = min(map(self._patience, batch.submissions or self.queue.submissions))
            vectors, attempt = await retry(services, batch, candidates, max(patience, 0))
        except NothingLeft:
            return False
        except RotatorError as error:
            if isinstance(error, RateLimitError) and not batch.entries:
                await self._let_paid_calls_land()
            self._fail(batch, error, first)
            return False
        weights = vectors.counts or [entry.tokens for entry in batch.entries]
        shares = weights if vectors.billed is None else share_out(vectors.billed, weights)
        attempt.close(sum(shares))
        self._latency += (attempt.record.seconds - self._latency) / 4
        capacity, now = self.spec.settings.cache_mb * 2**20, self._loop.time()
        max(batch.submissions, key=lambda submission: len(submission.vectors)).record.own_call = True
        for submission in batch.submissions:
            submission.record.waited = max(submission.record.waited, batch.record.waited)
        for entry, vector, share in zip(batch.let_go(), vectors.packed, shares, strict=True):
            self.queue.done(entry)
            if capacity and not self.spec.whole:
                self._cache.put(entry.digest, vector, capacity)
            for submission, index in entry.live():
                submission.tokens, share = submission.tokens + share, 0  # the first to ask pays
                submission.progressed, submission.served_by = now, attempt.target
                submission.deliver(index, vector)
        return True

    async def _let_paid_calls_land(self) -> None:
        """The quota ran out in the middle of a submission. What it has bought should reach the cache first."""
        queued = set(self.queue.submissions)
        if paid := [
            task for task, batch in self.tasks.items() if batch.holds_key and queued.intersection(batch.submissions)
        ]:
            await asyncio.wait(paid, timeout=LONGEST_LANDING)

    def _patience(self, submission: Submission) -> float:
        """The wait limit applies to lack of progress, not to the whole submission."""
        stalled = 0 if submission.sending else self._loop.time() - submission.progressed
        return self.spec.settings.max_wait - stalled

    async def _isolate(self, batch: Batch, rejected: Rejected) -> bool:
        """Send a rejected batch's halves, until what is at fault stands alone."""
        verdict, caps, entries = rejected.verdict, self.spec.caps, batch.entries
        too_large = verdict.kind in (Kind.OVERFULL, Kind.TOO_BIG)
        if verdict.kind is Kind.OVERFULL and verdict.status != 413:
            caps.learn(verdict.message, len(entries), sum(entry.tokens for entry in entries))
        if len(entries) > caps.inputs or sum(entry.tokens for entry in entries) > caps.tokens:
            batch.give_back()
            return False

        groups: dict[Submission, list[Entry]] = {}
        for entry in entries:
            if live := entry.live():
                groups.setdefault(live[0][0], []).append(entry)
        parts = list(groups.values())
        if len(parts) == 1 or too_large:
            parts = [[entry] for part in parts for entry in part]
        middle = (len(parts) + 1) // 2
        halves = [[entry for part in side for entry in part] for side in (parts[:middle], parts[middle:])]
        if len(groups) > 1:
            outcomes = await asyncio.gather(*(self._retry(batch, half) for half in halves))
        else:  # in turn, so that the first bad input is the one named and nothing after it is paid for
            outcomes = [await self._retry(batch, half) for half in halves]
        if all(outcomes) and verdict.kind in CALLER_FAULTS:  # so it was the size, in words we do not know
            if too_large:
                caps.tokens = min(caps.tokens, max(sum(entry.tokens for entry in half) for half in halves))
            else:
                caps.inputs = min(caps.inputs, max(map(len, halves)))
        return False

    async def _retry(self, parent: Batch, entries: list[Entry]) -> bool:
        live = [entry for entry in entries if entry.live()]
        if not live:
            return False
        parent.hand_over(live)
        batch = Batch(self.spec, self.queue, self.poke, live)
        try:
            return await self._send(batch)
        except Rejected as rejected:
            return await self._isolate(batch, rejected)
        finally:
            batch.give_back()

    def _fail(self, batch: Batch, error: RotatorError, first: Entry) -> None:
        """A caller reads the provider's words only about a call that held nobody else's text."""
        if batch.width_changed:
            self.spec.caps.widths.clear()  # the model behind the name has changed
            self._cache.clear()
        held = batch.let_go()
        alone = len({submission for entry in held for submission, _ in entry.places}) == 1 or len(held) == 1
        places = [place for entry in held for place in entry.live()]
        if isinstance(error, RateLimitError) and error.code != "queue_full":
            submissions = {submission for submission, _ in places} or self.queue.submissions
            wait = error.retry_after or 0
            # Those with time to spare stay queued. One always goes, so that this cannot spin.
            ranked = sorted(submissions, key=self._patience)
            places = [
                (submission, -1)
                for submission in ranked
                if submission is ranked[0] or self._patience(submission) < wait
            ]
        elif not held:
            places = (
                first.live() if error.status == 413 else [(submission, -1) for submission in self.queue.submissions]
            )
        for submission, index in places:
            own = copy.copy(error)
            own.detail = error.detail if alone and not isinstance(error, RateLimitError) else ""
            blames_input = isinstance(error, BadRequestError) and len(held) <= 1 and error.status != 404
            if (
                blames_input
                and index >= 0
                and len(submission.vectors) > 1
                and error.param in (None, "input", "input[0]")
            ):
                own.param, own.message = f"input[{index}]", f"input[{index}] was refused. {error.message}".strip()
            own.message = own.message or ("" if own.detail else "The provider refused the batch.")
            submission.end(own)
        self.queue.put_back(held)
