"""Taking a batch through the retry loop, and sharing out its vectors."""

import asyncio

from rotator.cache.vectors import Cache, Purchase
from rotator.dialects.vectors import Vectors
from rotator.embeddings.batch import Batch, BatchSpec
from rotator.embeddings.queue import TextQueue
from rotator.pipeline.retry import retry
from rotator.routing.provider import Target


class Sender:
    """Sends the batches of one lane."""

    def __init__(self, spec: BatchSpec, queue: TextQueue, cache: Cache) -> None:
        self._spec, self._queue, self._cache = spec, queue, cache

    async def send(self, batch: Batch) -> bool:
        """Whether its callers got their vectors. If no key would answer, it raises the error."""
        services, learned = self._spec.services, self._spec.learned
        waiting = batch.submissions or self._queue.submissions
        if not waiting:
            return False
        # The wait limit applies to lack of progress, and not to a submission as a whole.
        max_wait = self._spec.settings.max_wait - max(submission.stalled_for() for submission in waiting)
        width_before = learned.width.known
        try:
            won = await retry(services, batch, max(max_wait, 0))
        finally:
            batch.landed.set_result(None)
        if won is None:
            return False
        vectors, attempt = won
        attempt.close()
        learned.answered(len(batch.entries), batch.tokens, batch.sent_at, services.clock.now())
        self._keep(batch, vectors, attempt.target, new_width=width_before not in (None, learned.width.known))
        self._record(batch, attempt.target)
        self._deliver(batch, vectors)
        return True

    def _keep(self, batch: Batch, vectors: Vectors, target: Target, *, new_width: bool) -> None:
        if new_width:
            self._cache.forget(self._spec.space, batch.sent_at)
        if not self._spec.whole:
            by_digest = {entry.digest: vector for entry, vector in zip(batch.entries, vectors.packed, strict=True)}
            self._cache.put(self._spec.space, Purchase(by_digest, batch.sent_at, str(target), vectors.model_name))

    def _record(self, batch: Batch, target: Target) -> None:
        largest = max(batch.submissions, key=lambda submission: len(submission.texts))
        largest.record.own_call = True
        name = str(target)
        for submission in batch.submissions:
            submission.record.target = name
            submission.record.waited = max(submission.record.waited, batch.record.waited)

    def _deliver(self, batch: Batch, vectors: Vectors) -> None:
        now = asyncio.get_running_loop().time()
        for entry, vector in zip(batch.let_go(), vectors.packed, strict=True):
            for submission in entry.waiters:
                submission.deliver(entry.digest, vector, now)
            self._queue.finish(entry)
