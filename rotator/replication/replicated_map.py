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
    """A map whose values are replicated as entries. Of two entries for one key, the higher version wins.

    Replicated state has no other merge rule. A removal is an entry too, a tombstone, so the processes that received a
    value also learn of its removal.
    """

    def __init__(self, sort: str, journal: Journal, codec: Codec[T], on_change: OnChange[T]) -> None:
        self._prefix, self._journal, self._codec, self._on_change = f"{sort}|", journal, codec, on_change
        self._entries: dict[str, Entry] = {}  # tombstones included
        self._unshared: set[str] = set()
        self.values: dict[str, T] = {}

    def version(self, key: str) -> float:
        return self._entries[key].version if key in self._entries else 0.0

    def put(self, key: str, value: T, version: float, expires: float, *, shared: bool = True) -> None:
        """Sets a value. With `shared` false, it stays in this process.

        The version is raised if necessary, so that the value wins over every one that this process has seen.
        """
        self._write(key, self._codec.encode(value), version, expires, shared)
        self._set(key, value)

    def remove(self, key: str) -> None:
        """Removes a key from every process that has it, by writing a tombstone."""
        if key in self.values:
            self._write(key, _TOMBSTONE, 0, self._entries[key].expires, key not in self._unshared)
            self._set(key, None)

    def forget(self, key: str) -> None:
        """Drops a key from this process alone."""
        del self._entries[key]
        self._unshared.discard(key)
        self._set(key, None)

    def merge(self, entry: Entry) -> None:
        """Applies an entry from the store, unless this process has one with the same or a higher version."""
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
        # Versions are times, and the entry is kept at least until its own. If it were forgotten sooner, the next value
        # could get a lower version, which the store would ignore.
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
