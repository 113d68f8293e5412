"""A provider may change the model behind a name, so a cached vector is served only while there is evidence for it.

A run is what one process bought from one target, under one model name in the replies. The evidence is one of two
things, and it lasts for an hour:

- This process bought the vector, and the target's replies still give that name.
- A vector that the same run bought no later was embedded again, and came out the same.

A match says nothing about earlier vectors, since the model may have changed just before. It says nothing about
other runs either, since a model may have been tried in one of them and then replaced by the old one.
"""

import asyncio
import contextlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

import numpy as np

from rotator.cache.entry import Cached

MAX_PROOF_SECONDS = 3600.0
MAX_CHECK_SECONDS = 10.0  # that a request which the cache could answer waits for a check
MAX_RECHECK_SECONDS = 1.0  # the same, after a check went unanswered
OUTAGE_SECONDS = 300.0  # after which a check gets the whole wait again, in case the provider is only slow
SAMPLE_SIZE = 3  # texts, unless the vectors are from more runs than that
TOLERANCE = 0.05  # of a vector's length. One model's answers differ a little from call to call.


class _Proof(NamedTuple):
    """A run's vectors from `since` on may be served until `until`."""

    since: float
    until: float


@dataclass(slots=True)
class PendingCheck:
    """A check under way, which other requests may wait for."""

    oldest: dict[int, float]  # by run, when the oldest vector of its sample was bought
    done: asyncio.Event = field(default_factory=asyncio.Event)
    unanswered: bool = False


class SpotCheck:
    """What this process knows about the model behind one space."""

    def __init__(self, process_id: int) -> None:
        self.drops = 0  # how often the space has been dropped; what was read before a drop is not to be used
        self.dropped_at = -inf  # calls sent before this may have been answered by the model that was dropped
        self.latest_run = process_id  # of the last reply
        self._process_id = process_id
        self._own_runs: dict[str, int] = {}  # by target, that of its last reply
        self._proofs: dict[int, _Proof] = {}  # by run
        self._pending: dict[int, PendingCheck] = {}  # by run, the one that reaches furthest back
        self._outage_until = -inf

    def covers(self, cached: Cached, now: float) -> bool:
        """Whether the vector may be served without a check."""
        if cached.run in self._own_runs.values() and cached.sent >= max(self.dropped_at, now - MAX_PROOF_SECONDS):
            return True
        proof = self._proofs.get(cached.run)
        return proof is not None and cached.sent >= proof.since and now < proof.until

    def unproven(self, hits: dict[bytes, Cached], now: float) -> dict[bytes, Cached]:
        return {digest: cached for digest, cached in hits.items() if not self.covers(cached, now)}

    def pending_for(self, sample: dict[bytes, Cached]) -> PendingCheck | None:
        """Return a check under way that would prove all the vectors of one of the sample's runs."""
        for run, sent in _oldest_by_run(sample).items():
            if (pending := self._pending.get(run)) and pending.oldest[run] <= sent:
                return pending
        return None

    def patience(self, now: float) -> float:
        """How many seconds a check may take."""
        return MAX_RECHECK_SECONDS if now < self._outage_until else MAX_CHECK_SECONDS

    @contextlib.contextmanager
    def checking(self, sample: dict[bytes, Cached]) -> Iterator[PendingCheck]:
        """Let other requests wait for the check of this sample."""
        pending = PendingCheck(_oldest_by_run(sample))
        self._pending |= dict.fromkeys(pending.oldest, pending)
        try:
            yield pending
        finally:
            self._pending = {run: other for run, other in self._pending.items() if other is not pending}
            pending.done.set()

    def passed(self, check: PendingCheck, now: float) -> None:
        self._proofs = {run: proof for run, proof in self._proofs.items() if now < proof.until}
        for run, since in check.oldest.items():
            if run not in self._proofs or since <= self._proofs[run].since:
                self._proofs[run] = _Proof(since, now + MAX_PROOF_SECONDS)

    def unanswered(self, check: PendingCheck, now: float) -> None:
        check.unanswered = True
        if now >= self._outage_until:
            self._outage_until = now + OUTAGE_SECONDS

    def answered(self, target: str, model_name: str) -> None:
        """Record a reply. One that names another model than the target's last voids the earlier evidence."""
        self._outage_until = -inf
        self.latest_run = self._process_id ^ zlib.crc32(repr((target, model_name)).encode())
        if self._own_runs.get(target, self.latest_run) != self.latest_run:
            self._proofs.clear()
        self._own_runs[target] = self.latest_run

    def dropped(self, at: float) -> None:
        self.drops += 1
        self.dropped_at = max(self.dropped_at, at)
        self._proofs.clear()


def sample_of(hits: dict[bytes, Cached]) -> dict[bytes, Cached]:
    """Choose the oldest vector of each run. If those are few, add the newest of all and one between."""
    by_age = sorted(hits, key=lambda digest: hits[digest].sent)
    oldest = {hits[digest].run: digest for digest in reversed(by_age)}
    chosen = list(dict.fromkeys([*oldest.values(), by_age[-1], by_age[len(by_age) // 2]]))
    return {digest: hits[digest] for digest in chosen[: max(len(oldest), SAMPLE_SIZE)]}


def alike(cached: bytes, fresh: bytes) -> bool:
    if len(cached) != len(fresh):
        return False
    old, new = (np.frombuffer(vector, "<f4").astype(float) for vector in (cached, fresh))
    return bool(np.linalg.norm(new - old) <= TOLERANCE * np.linalg.norm(old))


def _oldest_by_run(sample: dict[bytes, Cached]) -> dict[int, float]:
    oldest: dict[int, float] = {}
    for cached in sample.values():
        oldest[cached.run] = min(cached.sent, oldest.get(cached.run, inf))
    return oldest
