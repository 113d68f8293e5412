"""The tier in memory."""

from collections import OrderedDict
from math import inf
from typing import NamedTuple

from rotator.cache.entry import KEPT_SHARE, Cached

IDLE_AFTER = 3600.0  # seconds without use, after which a new vector may replace a kept one
_OVERHEAD = 350  # bytes that Python spends on an entry


class _Slot(NamedTuple):
    """A vector, and when it was last used."""

    cached: Cached
    used: float

    @property
    def size(self) -> int:
        return len(self.cached.vector) + _OVERHEAD


class _Segment:
    """Slots in the order of their use, and their size in bytes."""

    def __init__(self) -> None:
        self.slots: OrderedDict[bytes, _Slot] = OrderedDict()
        self.size = 0

    def add(self, digest: bytes, slot: _Slot) -> None:
        self.slots[digest] = slot
        self.size += slot.size

    def remove(self, digest: bytes) -> _Slot | None:
        if slot := self.slots.pop(digest, None):
            self.size -= slot.size
        return slot

    def oldest_use(self) -> float:
        return next(iter(self.slots.values())).used if self.slots else inf

    def remove_oldest(self) -> tuple[bytes, _Slot]:
        digest, slot = self.slots.popitem(last=False)
        self.size -= slot.size
        return digest, slot


class MemoryCache:
    """A segmented LRU cache of vectors by their digests, within `capacity` bytes."""

    def __init__(self) -> None:
        self.capacity = 0.0
        self._kept, self._probation = _Segment(), _Segment()

    def get(self, digest: bytes, now: float) -> Cached | None:
        slot = self._kept.remove(digest) or self._probation.remove(digest)
        if slot is None:
            return None
        self._kept.add(digest, _Slot(slot.cached, now))
        self._trim()
        return slot.cached

    def peek(self, digest: bytes) -> Cached | None:
        """Like `get`, but it does not count as a use."""
        slot = self._kept.slots.get(digest) or self._probation.slots.get(digest)
        return slot.cached if slot else None

    def put(self, digest: bytes, cached: Cached, now: float) -> None:
        self._remove(digest)
        slot = _Slot(cached, now)
        room = KEPT_SHARE * self.capacity - slot.size
        while self._kept.size > room and now - self._kept.oldest_use() > IDLE_AFTER:
            self._probation.add(*self._kept.remove_oldest())
        segment = self._kept if self._kept.size <= room else self._probation
        segment.add(digest, slot)
        self._trim()

    def forget(self, space: bytes) -> None:
        for digest in [*self._kept.slots, *self._probation.slots]:
            if digest.startswith(space):
                self._remove(digest)

    def _remove(self, digest: bytes) -> None:
        self._kept.remove(digest)
        self._probation.remove(digest)

    def _trim(self) -> None:
        while self._kept.size > KEPT_SHARE * self.capacity:
            self._probation.add(*self._kept.remove_oldest())
        while self._kept.size + self._probation.size > self.capacity:
            self._probation.remove_oldest()
