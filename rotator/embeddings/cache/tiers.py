"""The two tiers as one cache, whose answers have passed their spot checks."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable

from rotator.config.settings import Settings
from rotator.embeddings.cache.disk import DiskCache
from rotator.embeddings.cache.entry import Cached
from rotator.embeddings.cache.memory import MemoryCache
from rotator.embeddings.cache.spot_check import CHECK_WAIT, SpotCheck, alike, sample_of
from rotator.errors import RotatorError

log = logging.getLogger("rotator")

DEFAULT_DISK_MB = 1024
MOST_SPACES = 4096  # whose checks are remembered
_TURN = 4096  # vectors handled in one turn of the event loop

Buy = Callable[[list[bytes]], Awaitable[dict[bytes, bytes]]]  # new vectors for some of a request's digests


def disk_capacity(settings: Settings) -> float:
    """In bytes. Turning the cache in memory off turns this off too, unless it has a size of its own."""
    if settings.disk_cache_mb is not None:
        return settings.disk_cache_mb * 2**20
    return DEFAULT_DISK_MB * 2**20 if settings.cache_mb else 0


class Cache:
    """Packed vectors by their digests. The texts of a spot check are those of the request that it falls on."""

    def __init__(self) -> None:
        self._memory = MemoryCache()
        self._disk: DiskCache | None = None
        self._checks: OrderedDict[bytes, SpotCheck] = OrderedDict()  # by space
        self._run = time.time_ns() // 1000
        self._closed = False

    def configure(self, settings: Settings) -> None:
        self._memory.capacity, capacity = settings.cache_mb * 2**20, disk_capacity(settings)
        if self._disk:
            self._disk.capacity = capacity
        elif capacity and settings.state_dir and not self._closed:
            self._disk = DiskCache(settings.state_dir, capacity)

    async def find(self, space: bytes, digests: list[bytes], buy: Buy, model: str) -> dict[bytes, bytes]:
        """The vectors that it has. `model` is the name for the log, should the space have to be dropped."""
        check = self._check_of(space)
        while True:
            drops = check.drops
            hits = await self._look_up(digests, check)
            if check.due(hits, _now()):
                async with check.lock:
                    if check.drops == drops and check.due(hits, _now()):
                        await self._spot_check(space, check, sample_of(hits), buy, model)
            if check.drops == drops:
                return {digest: cached.vector for digest, cached in hits.items()}

    def recent(self, digest: bytes) -> bytes | None:
        """A vector in memory that this process bought."""
        cached = self._memory.get(digest, _now())
        return cached.vector if cached and cached.run == self._run else None

    def put(self, digest: bytes, vector: bytes) -> None:
        cached = Cached(vector, self._run)
        self._memory.put(digest, cached, _now())
        if self._disk:
            self._disk.put(digest, cached)

    def forget(self, space: bytes) -> None:
        self._check_of(space).dropped(_now())
        self._memory.forget(space)
        if self._disk:
            self._disk.forget(space)

    async def aclose(self) -> None:
        """Returns when every vector is on disk."""
        disk, self._disk, self._closed = self._disk, None, True
        if disk:
            await disk.aclose()

    async def _look_up(self, digests: list[bytes], check: SpotCheck) -> dict[bytes, Cached]:
        hits, now, drops = {}, _now(), check.drops
        for count, digest in enumerate(digests, 1):
            if cached := self._memory.get(digest, now):
                hits[digest] = cached
            if count % _TURN == 0:
                await asyncio.sleep(0)
        if len(hits) == len(digests) or not self._disk or not self._disk.capacity:
            return hits
        on_disk = await self._disk.get([digest for digest in digests if digest not in hits])
        for count, (digest, cached) in enumerate(on_disk.items(), 1):
            if check.drops == drops:
                self._memory.put(digest, cached, now)
            if count % _TURN == 0:
                await asyncio.sleep(0)
        return hits | on_disk

    async def _spot_check(
        self, space: bytes, check: SpotCheck, sample: dict[bytes, Cached], buy: Buy, model: str
    ) -> None:
        try:
            async with asyncio.timeout(CHECK_WAIT):
                fresh = await buy(list(sample))
        except (RotatorError, TimeoutError):
            check.unanswered(_now())  # a spent quota or an outage is when the cache is needed most
            return
        if all(alike(cached.vector, fresh[digest]) for digest, cached in sample.items()):
            check.passed(sample, _now())
            return
        log.warning("%r now gives other vectors for the same texts, so its cached ones are dropped.", model)
        self.forget(space)
        for digest, vector in fresh.items():
            self.put(digest, vector)

    def _check_of(self, space: bytes) -> SpotCheck:
        if space not in self._checks:
            self._checks[space] = SpotCheck(self._run, _now())
        self._checks.move_to_end(space)
        if len(self._checks) > MOST_SPACES:
            self._checks.popitem(last=False)
        return self._checks[space]


def _now() -> float:
    return asyncio.get_running_loop().time()
