"""The two tiers that vectors and replies share."""

from typing import Protocol
from weakref import WeakSet

from rotator.cache.disk import DiskCache
from rotator.cache.entry import Cached
from rotator.cache.memory import MemoryCache
from rotator.config.settings import Settings

DEFAULT_DISK_MB = 1024


class Follower(Protocol):
    """An object with state about the cached entries, which must be told when another process drops some."""

    def on_dropped(self, prefix: bytes) -> None: ...


def disk_capacity(settings: Settings) -> float:
    """Returns the disk tier's size in bytes. Unless it is set, turning off the memory tier turns off this too."""
    if settings.disk_cache_mb is not None:
        return settings.disk_cache_mb * 2**20
    return DEFAULT_DISK_MB * 2**20 if settings.cache_mb else 0


class Tiers:
    """Entries by their digests, in memory and, behind that, in a file that processes share."""

    def __init__(self) -> None:
        self.memory = MemoryCache()
        self.followers: WeakSet[Follower] = WeakSet()
        self._disk: DiskCache | None = None
        self._closed = False

    @property
    def disk(self) -> DiskCache | None:
        return self._disk if self._disk and self._disk.capacity else None

    def configure(self, settings: Settings) -> None:
        self.memory.capacity, capacity = settings.cache_mb * 2**20, disk_capacity(settings)
        if self._disk:
            self._disk.capacity = capacity
        elif capacity and settings.state_dir and not self._closed:
            self._disk = DiskCache(settings.state_dir, capacity)

    def put(self, digest: bytes, cached: Cached, now: float) -> None:
        self.memory.put(digest, cached, now)
        if disk := self.disk:
            disk.put(digest, cached)

    async def follow_other_processes(self) -> None:
        """Drops from memory what another process has dropped, or `rotator cache clear` has cleared."""
        for prefix in await self.disk.take_drops() if self.disk else ():
            self.memory.forget(prefix)
            for follower in self.followers:
                follower.on_dropped(prefix)

    async def aclose(self) -> None:
        """Closes the disk tier, once its pending writes are done."""
        disk, self._disk, self._closed = self._disk, None, True
        if disk:
            await disk.aclose()
