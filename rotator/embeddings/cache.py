"""Vectors already paid for. The least recently used go first."""

from collections import OrderedDict

_OVERHEAD = 200  # bytes that Python spends on an entry


class Cache:
    """Packed vectors by their texts' digests, within a size in bytes."""

    def __init__(self) -> None:
        self.capacity = 0.0
        self._vectors: OrderedDict[bytes, bytes] = OrderedDict()
        self._size = 0

    def recent(self, digest: bytes) -> bytes | None:
        if (vector := self._vectors.get(digest)) is not None:
            self._vectors.move_to_end(digest)
        return vector

    def put(self, digest: bytes, vector: bytes) -> None:
        self._drop(digest)
        self._vectors[digest] = vector
        self._size += len(vector) + _OVERHEAD
        while self._size > self.capacity:
            self._drop(next(iter(self._vectors)))

    def forget(self, space: bytes) -> None:
        for digest in [digest for digest in self._vectors if digest.startswith(space)]:
            self._drop(digest)

    def _drop(self, digest: bytes) -> None:
        if (vector := self._vectors.pop(digest, None)) is not None:
            self._size -= len(vector) + _OVERHEAD
