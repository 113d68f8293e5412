"""Sends a batch through the retry loop, then caches its vectors and delivers them to their callers."""

import asyncio

from rotator.cache.vectors import Cache, FetchedVectors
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
        """Returns True once the vectors are delivered, or False if the batch was withdrawn or nobody is waiting.

        Raises the retry loop's error if no key answered.
        """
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
            batch.finished.set_result(None)
        if won is None:
            return False
        vectors, attempt = won
        attempt.close()
        learned.answered(len(batch.entries), batch.tokens, batch.sent_at, services.clock.now())
        self._add_to_cache(batch, vectors, attempt.target, new_width=width_before not in (None, learned.width.known))
        self._record(batch, attempt.target)
        self._deliver(batch, vectors)
        return True

    def _add_to_cache(self, batch: Batch, vectors: Vectors, target: Target, *, new_width: bool) -> None:
        if new_width:
            self._cache.forget(self._spec.space, batch.sent_at)
        if not self._spec.whole:
            by_digest = {entry.digest: vector for entry, vector in zip(batch.entries, vectors.packed, strict=True)}
            self._cache.put(self._spec.space, FetchedVectors(by_digest, batch.sent_at, str(target), vectors.model_name))

    def _record(self, batch: Batch, target: Target) -> None:
        """Updates each request's record. The call is credited to the largest, and counts as saved for the rest."""
        largest = max(batch.submissions, key=lambda submission: len(submission.texts))
        largest.record.own_call = True
        name = str(target)
        waiting = [submission for entry in batch.entries for submission in entry.waiters]  # some joined in flight
        for submission in {*batch.submissions, *waiting}:
            submission.record.target = name
            submission.record.waited = max(submission.record.waited, batch.record.waited)

    def _deliver(self, batch: Batch, vectors: Vectors) -> None:
        now = asyncio.get_running_loop().time()
        for entry, vector in zip(batch.release_texts(), vectors.packed, strict=True):
            for submission in entry.waiters:
                submission.deliver(entry.digest, vector, now)
            self._queue.finish(entry)
