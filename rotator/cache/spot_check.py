"""Decides whether a cached vector may be served, or must first be checked against the provider.

A provider may change the model behind a name, so a cached vector is served only while there is evidence that it is
current. A run is the vectors that one process fetched from one target, while the replies gave one model name. The
evidence is either of these, and it lasts for an hour:

- This process fetched the vector, and the target's replies still give that name.
- A vector of the same run, fetched no later than this one, was embedded again and came out the same.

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
MAX_CHECK_SECONDS = 10.0  # the longest that a request with cache hits waits for a check
MAX_RECHECK_SECONDS = 1.0  # the shorter wait that applies after a check went unanswered
OUTAGE_SECONDS = 300.0  # after this, a check gets the full wait again, in case the provider is only slow
SAMPLE_SIZE = 3  # texts in a check; more if the vectors come from more runs than this
TOLERANCE = 0.05  # as a share of a vector's norm; one model's answers differ a little from call to call


class _Proof(NamedTuple):
    """The result of a passed check: a run's vectors fetched at or after `since` may be served until `until`."""

    since: float
    until: float


@dataclass(slots=True)
class PendingCheck:
    """A check under way, which other requests may wait for."""

    oldest: dict[int, float]  # for each run, when its oldest vector in the sample was fetched
    done: asyncio.Event = field(default_factory=asyncio.Event)
    unanswered: bool = False


class SpotCheck:
    """The evidence that this process has about the model behind one space of cached vectors."""

    def __init__(self, process_id: int) -> None:
        self.drops = 0  # how often the space has been dropped; vectors read before a drop must not be used
        self.dropped_at = -inf  # calls sent before this may have been answered by the model that was dropped
        self.latest_run = process_id  # the run of the last reply
        self._process_id = process_id
        self._own_runs: dict[str, int] = {}  # for each target, the run of its last reply
        self._proofs: dict[int, _Proof] = {}  # by run
        self._pending: dict[int, PendingCheck] = {}  # for each run, the pending check with the oldest vector
        self._outage_until = -inf

    def covers(self, cached: Cached, now: float) -> bool:
        """Whether the vector may be served without a check."""
        if cached.run in self._own_runs.values() and cached.sent >= max(self.dropped_at, now - MAX_PROOF_SECONDS):
            return True
        proof = self._proofs.get(cached.run)
        return proof is not None and cached.sent >= proof.since and now < proof.until

    def unproven(self, hits: dict[bytes, Cached], now: float) -> dict[bytes, Cached]:
        """Return the hits that need a check before they may be served."""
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
        """Register a check of this sample as pending, so that other requests can wait for it."""
        pending = PendingCheck(_oldest_by_run(sample))
        self._pending |= dict.fromkeys(pending.oldest, pending)
        try:
            yield pending
        finally:
            self._pending = {run: other for run, other in self._pending.items() if other is not pending}
            pending.done.set()

    def passed(self, check: PendingCheck, now: float) -> None:
        """Record that a check's sample came out the same, which proves its runs from those vectors on."""
        self._proofs = {run: proof for run, proof in self._proofs.items() if now < proof.until}
        for run, since in check.oldest.items():
            if run not in self._proofs or since <= self._proofs[run].since:
                self._proofs[run] = _Proof(since, now + MAX_PROOF_SECONDS)

    def unanswered(self, check: PendingCheck, now: float) -> None:
        """Record that the provider did not answer a check. Later checks get a shorter wait for a while."""
        check.unanswered = True
        if now >= self._outage_until:
            self._outage_until = now + OUTAGE_SECONDS

    def answered(self, target: str, model_name: str) -> None:
        """Record a reply. If it names a different model than the target's last reply, discard all proofs."""
        self._outage_until = -inf
        self.latest_run = self._process_id ^ zlib.crc32(repr((target, model_name)).encode())
        if self._own_runs.get(target, self.latest_run) != self.latest_run:
            self._proofs.clear()
        self._own_runs[target] = self.latest_run

    def dropped(self, at: float) -> None:
        """Record that the space's vectors were dropped at this time, and discard all proofs."""
        self.drops += 1
        self.dropped_at = max(self.dropped_at, at)
        self._proofs.clear()


def sample_of(hits: dict[bytes, Cached]) -> dict[bytes, Cached]:
    """Choose the hits to check: the oldest of each run, then the newest and the median, up to SAMPLE_SIZE."""
    by_age = sorted(hits, key=lambda digest: hits[digest].sent)
    oldest = {hits[digest].run: digest for digest in reversed(by_age)}
    chosen = list(dict.fromkeys([*oldest.values(), by_age[-1], by_age[len(by_age) // 2]]))
    return {digest: hits[digest] for digest in chosen[: max(len(oldest), SAMPLE_SIZE)]}


def alike(cached: bytes, fresh: bytes) -> bool:
    """Whether two packed vectors are equal within TOLERANCE."""
    if len(cached) != len(fresh):
        return False
    old, new = (np.frombuffer(vector, "<f4").astype(float) for vector in (cached, fresh))
    return bool(np.linalg.norm(new - old) <= TOLERANCE * np.linalg.norm(old))


def _oldest_by_run(sample: dict[bytes, Cached]) -> dict[int, float]:
    oldest: dict[int, float] = {}
    for cached in sample.values():
        oldest[cached.run] = min(cached.sent, oldest.get(cached.run, inf))
    return oldest
