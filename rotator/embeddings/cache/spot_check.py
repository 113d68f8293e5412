"""A provider may change the model behind a name, so cached vectors are now and then compared with new ones."""

import asyncio
from math import inf

import numpy as np

from rotator.embeddings.cache.entry import Cached

CHECK_EVERY = 3600.0  # seconds
RETRY_AFTER = 300.0  # when the provider gave no answer
CHECK_WAIT = 10.0  # that a request which the cache could answer waits for one
TOLERANCE = 0.05  # of a vector's length. One model's answers differ a little from call to call.


class SpotCheck:
    """When one space's vectors are due for a check.

    They are due every hour, and whenever a request finds one from an earlier run than any that this process
    has checked: the model may have changed between two runs, so that only the older vectors are wrong.
    """

    def __init__(self, own_run: int, now: float) -> None:
        self.lock = asyncio.Lock()  # other requests wait for the outcome
        self.drops = 0  # how often the space has been dropped; what was read before a drop is not to be used
        self._own_run = own_run
        self._oldest_checked: float = inf
        self._next_at = now + CHECK_EVERY
        self._not_before = -inf

    def due(self, hits: dict[bytes, Cached], now: float) -> bool:
        if not hits or now < self._not_before:
            return False
        return now >= self._next_at or any(
            run != self._own_run and run < self._oldest_checked for _, run in hits.values()
        )

    def passed(self, sample: dict[bytes, Cached], now: float) -> None:
        self._oldest_checked = min(self._oldest_checked, *(run for _, run in sample.values()))
        self._next_at = now + CHECK_EVERY

    def unanswered(self, now: float) -> None:
        self._not_before = now + RETRY_AFTER

    def dropped(self, now: float) -> None:
        self.drops += 1
        self._oldest_checked, self._next_at = inf, now + CHECK_EVERY


def sample_of(hits: dict[bytes, Cached]) -> dict[bytes, Cached]:
    """The oldest, the newest and one between."""
    by_age = sorted(hits, key=lambda digest: hits[digest].run)
    return {digest: hits[digest] for digest in (by_age[0], by_age[len(by_age) // 2], by_age[-1])}


def alike(cached: bytes, fresh: bytes) -> bool:
    if len(cached) != len(fresh):
        return False
    old, new = (np.frombuffer(vector, "<f4").astype(float) for vector in (cached, fresh))
    return bool(np.linalg.norm(new - old) <= TOLERANCE * np.linalg.norm(old))
