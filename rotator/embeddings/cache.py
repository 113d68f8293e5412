"""Vectors already paid for. The least recently used go first."""

from collections import OrderedDict

_OVERHEAD = 200  # bytes that Python spends on an entry


class Cache:
    """Packed vectors by the digest of their text and scope, within a size in bytes."""

    def __init__(self) -> None:
        self._vectors: OrderedDict[bytes, bytes] = OrderedDict()
        self._size = 0

    def get(self, digest: bytes) -> bytes | None:
        if (vector := self._vectors.get(digest)) is not None:
            self._vectors.move_to_end(digest)
        return vector

    def put(self, digest: bytes, vector: bytes, capacity: float) -> None:
        if (old := self._vectors.pop(digest, None)) is not None:
            self._size -= len(old) + _OVERHEAD
        self._vectors[digest] = vector
        self._size += len(vector) + _OVERHEAD
        while self._size > capacity:
            self._size -= len(self._vectors.popitem(last=False)[1]) + _OVERHEAD

    def clear(self) -> None:
        self._vectors.clear()
        self._size = 0
