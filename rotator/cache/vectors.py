"""The vector cache. It spot-checks its hits against the provider, in case the model has changed."""

import asyncio
import logging
import secrets
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

from rotator.cache.entry import SPACE_BYTES, Cached
from rotator.cache.spot_check import SAMPLE_SIZE, SpotCheck, alike, sample_of
from rotator.cache.tiers import Tiers
from rotator.clock import Clock
from rotator.dialects.vectors import is_zero
from rotator.errors import BadRequestError, RotatorError

log = logging.getLogger("rotator")

MAX_SPACES = 4096  # spaces whose spot checks are remembered
_YIELD_EVERY = 4096  # vectors to handle before yielding to the event loop


@dataclass(frozen=True, slots=True)
class CacheQuery:
    """One request's lookup. The cache holds no texts, so the request supplies callbacks for what needs them."""

    space: bytes
    digests: list[bytes]
    model: str  # the name for the log
    embed_again: Callable[[list[bytes]], Awaitable[dict[bytes, bytes]]]  # fetches new vectors for some of the digests
    maybe_cut: Callable[[list[bytes]], Awaitable[list[bytes]]]  # picks the legacy vectors of truncated texts


class FetchedVectors(NamedTuple):
    """What one upstream call returned."""

    vectors: dict[bytes, bytes]
    sent: float
    target: str
    model_name: str  # as the reply gives it


class Cache:
    """Caches packed vectors by their digests. A spot check uses the texts of the request that triggers it."""

    def __init__(self) -> None:
        self._tiers = Tiers()  # until it is configured
        self._evidence: OrderedDict[bytes, SpotCheck] = OrderedDict()  # by space
        self._process_id = secrets.randbits(63)
        self._clock = Clock()

    def configure(self, tiers: Tiers, clock: Clock) -> None:
        if tiers is not self._tiers:
            self._tiers, self._clock = tiers, clock
            tiers.followers.add(self)

    async def find(self, query: CacheQuery) -> dict[bytes, Cached]:
        """Returns the cached vectors that may be served. They are unproven only if a spot check got no answer."""
        await self._tiers.follow_other_processes()
        evidence = self._evidence_of(query.space)
        while True:
            drops = evidence.drops
            hits = await self._look_up(query.digests, evidence)
            if legacy := [digest for digest, cached in hits.items() if cached.legacy]:
                for digest in await query.maybe_cut(legacy):
                    del hits[digest]
            hits = await self._checked(hits, query, evidence, drops)
            if evidence.drops == drops:
                return hits
            if self._tiers.disk:
                await self._tiers.disk.spread_drops()

    def proves(self, space: bytes, hits: dict[bytes, Cached]) -> bool:
        """Whether all these hits may be served now without a spot check."""
        evidence = self._evidence.get(space)
        return evidence is not None and not evidence.unproven(hits, self._clock.now())

    def recent(self, digest: bytes) -> bytes | None:
        """Return the vector if it is in memory and needs no check."""
        cached = self._tiers.memory.get(digest, self._clock.now())
        if cached and not cached.legacy and self.proves(digest[:SPACE_BYTES], {digest: cached}):
            return cached.vector
        return None

    def put(self, space: bytes, fetched: FetchedVectors) -> None:
        """Stores a call's vectors. If one differs from its copy in memory, the model has changed.

        The space is then dropped first. The vectors of a call that was sent before the last drop are ignored.
        """
        evidence = self._evidence_of(space)
        if fetched.sent < evidence.dropped_at:
            return
        evidence.answered(fetched.target, fetched.model_name)
        pairs = ((self._tiers.memory.peek(digest), vector) for digest, vector in fetched.vectors.items())
        if any(old and not old.legacy and not alike(old.vector, vector) for old, vector in pairs):
            self._model_changed(space, fetched.target, fetched.sent)
        for digest, vector in fetched.vectors.items():
            self._store(digest, Cached(vector, evidence.latest_run, fetched.sent))

    def forget(self, space: bytes, sent: float) -> None:
        """Drops the space in every process. `sent` is the send time of the call that showed it to be stale."""
        self._evidence_of(space).dropped(sent)
        self._tiers.memory.forget(space)
        if self._tiers.disk:
            self._tiers.disk.forget(space)

    async def flush(self) -> None:
        """Returns when every vector is on disk."""
        if self._tiers.disk:
            await self._tiers.disk.flush()

    def on_dropped(self, prefix: bytes) -> None:
        for space, evidence in self._evidence.items():
            if space.startswith(prefix):
                evidence.dropped(self._clock.now())

    def _store(self, digest: bytes, cached: Cached) -> None:
        self._tiers.put(digest, cached, self._clock.now())

    async def _look_up(self, digests: list[bytes], evidence: SpotCheck) -> dict[bytes, Cached]:
        hits, now, drops = {}, self._clock.now(), evidence.drops
        for count, digest in enumerate(digests, 1):
            if cached := self._tiers.memory.get(digest, now):
                hits[digest] = cached
            if count % _YIELD_EVERY == 0:
                await asyncio.sleep(0)
        if len(hits) == len(digests) or not self._tiers.disk:
            return hits
        on_disk = await self._tiers.disk.get([digest for digest in digests if digest not in hits])
        for count, (digest, cached) in enumerate(on_disk.items(), 1):
            if evidence.drops == drops and not is_zero(cached.vector):
                hits[digest] = cached
                self._tiers.memory.put(digest, cached, now)
            if count % _YIELD_EVERY == 0:
                await asyncio.sleep(0)
        return hits

    async def _checked(
        self, hits: dict[bytes, Cached], query: CacheQuery, evidence: SpotCheck, drops: int
    ) -> dict[bytes, Cached]:
        """Check the hits that need it, or wait for another request's check that covers them."""
        while evidence.drops == drops and (unproven := evidence.unproven(hits, self._clock.now())):
            sample = sample_of(unproven)
            if pending := evidence.pending_for(sample):
                await pending.done.wait()
                if pending.unanswered:
                    break
                continue
            try:
                if await self._spot_check(sample, query, evidence):
                    await self._store_proven(unproven, sample, evidence)
            # The model that embedded these texts would not refuse them, so count them as misses.
            except BadRequestError:
                return {digest: cached for digest, cached in hits.items() if digest not in unproven}
            break
        return hits

    async def _spot_check(self, sample: dict[bytes, Cached], query: CacheQuery, evidence: SpotCheck) -> bool:
        """Embed the sample again, and return whether it came out the same. If it differs, the space is dropped."""
        began, drops = self._clock.now(), evidence.drops
        with evidence.checking(sample) as check:
            try:
                async with asyncio.timeout(evidence.patience(began)):
                    fresh = await query.embed_again(list(sample))
            except BadRequestError:
                raise
            except (RotatorError, TimeoutError):
                # A spent quota or an outage is when the cache is needed most.
                evidence.unanswered(check, self._clock.now())
                return False
            if evidence.drops != drops:
                return False
            if all(alike(cached.vector, fresh[digest]) for digest, cached in sample.items()):
                evidence.passed(check, self._clock.now())
                return True
        self._model_changed(query.space, query.model, began)
        for digest, vector in fresh.items():
            self._store(digest, Cached(vector, evidence.latest_run, evidence.dropped_at))
        return False

    async def _store_proven(
        self, proven: dict[bytes, Cached], sample: dict[bytes, Cached], evidence: SpotCheck
    ) -> None:
        """Stores vectors again after a passed check, so that the check does not add to the number of runs.

        Each run costs later checks one text. So the sampled vectors are put back in the runs that they came from or,
        if those runs are many, all the proven vectors are moved to the check's own run.
        """
        if len({cached.run for cached in sample.values()}) < SAMPLE_SIZE:
            for digest, cached in sample.items():
                self._store(digest, cached._replace(legacy=False))
            return
        now, drops = self._clock.now(), evidence.drops
        for count, (digest, cached) in enumerate(proven.items(), 1):
            self._store(digest, Cached(cached.vector, evidence.latest_run, now))
            if count % _YIELD_EVERY == 0:
                await asyncio.sleep(0)
                if evidence.drops != drops:
                    return

    def _model_changed(self, space: bytes, model: str, sent: float) -> None:
        log.warning("%r now gives other vectors for the same texts, so its cached ones are dropped.", model)
        self.forget(space, sent)

    def _evidence_of(self, space: bytes) -> SpotCheck:
        if space not in self._evidence:
            self._evidence[space] = SpotCheck(self._process_id)
        self._evidence.move_to_end(space)
        if len(self._evidence) > MAX_SPACES:
            self._evidence.popitem(last=False)
        return self._evidence[space]
