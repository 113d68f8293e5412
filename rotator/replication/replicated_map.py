"""A last-writer-wins map that is the same in every process on a store."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

from rotator.replication.journal import Journal
from rotator.store.changes import Entry

T = TypeVar("T")

OnChange = Callable[[str, T | None, T | None], None]  # gets the key, the old value and the new

VERSION_STEP = 0.001
_TOMBSTONE = {"removed": True}


class Codec(NamedTuple, Generic[T]):
    """Converts a map's values to and from the fields of an entry."""

    encode: Callable[[T], dict[str, Any]]
    decode: Callable[[dict[str, Any]], T]


class ReplicatedMap(Generic[T]):
    """Of two entries for one key, the higher version wins. This is the only merge that replicated state has.

    A removal is an entry too, a tombstone, so the processes that were told of a value are also told of its end.
    """

    def __init__(self, sort: str, journal: Journal, codec: Codec[T], on_change: OnChange[T]) -> None:
        self._prefix, self._journal, self._codec, self._on_change = f"{sort}|", journal, codec, on_change
        self._entries: dict[str, Entry] = {}  # tombstones included
        self._unshared: set[str] = set()
        self.values: dict[str, T] = {}

    def version(self, key: str) -> float:
        return self._entries[key].version if key in self._entries else 0.0

    def put(self, key: str, value: T, version: float, expires: float, *, shared: bool = True) -> None:
        """Sets a value, with at least the given version, so that it wins over all that this process has seen."""
        self._write(key, self._codec.encode(value), version, expires, shared)
        self._set(key, value)

    def remove(self, key: str) -> None:
        if key in self.values:
            self._write(key, _TOMBSTONE, 0, self._entries[key].expires, key not in self._unshared)
            self._set(key, None)

    def forget(self, key: str) -> None:
        """Drops a key from this process alone."""
        del self._entries[key]
        self._unshared.discard(key)
        self._set(key, None)

    def merge(self, entry: Entry) -> None:
        """Takes in an entry from the store, unless one as new is known."""
        key = entry.name.removeprefix(self._prefix)
        if key not in self._entries or entry.version > self.version(key):
            value = None if entry.fields == _TOMBSTONE else self._codec.decode(entry.fields)
            self._entries[key] = entry
            self._set(key, value)

    def entries(self) -> Iterable[Entry]:
        return [entry for key, entry in self._entries.items() if key not in self._unshared]

    def sweep(self, now: float) -> None:
        for key in [key for key, entry in self._entries.items() if entry.expires <= now]:
            self.forget(key)

    def _write(self, key: str, fields: dict[str, Any], version: float, expires: float, shared: bool) -> None:
        version = max(version, self.version(key) + VERSION_STEP)
        # Were it to expire here before its version's time, a later value could get a version that the store refuses.
        entry = self._entries[key] = Entry(self._prefix + key, version, max(expires, version), fields)
        if shared:
            self._journal.share(entry)
        else:
            self._unshared.add(key)

    def _set(self, key: str, value: T | None) -> None:
        old = self.values.pop(key, None)
        if value is not None:
            self.values[key] = value
        if old is not None or value is not None:
            self._on_change(key, old, value)
