"""The cache's SQLite file. Everything here blocks, and raises sqlite3.Error or OSError."""

import contextlib
import os
import sqlite3
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rotator.cache.entry import EVERY_SPACE, KEPT_SHARE, Cached
from rotator.sqlite_file import LaterVersionError, open_sqlite, version_of

FILE_NAME = "vectors.db"
LOCK_WAIT = 2.0  # seconds for another process's write
DAY = 86_400
SAFE_WHEN_NEW = DAY  # after it is written, a kept vector is not replaced as idle for this long
SAFE_WHEN_USED = 7 * DAY  # and for this long after it is read
LOG_SHARE = 1 / 16  # of the capacity, for SQLite's write-ahead log
MAX_LOG = 16 * 2**20
PAGE = 4096
MAX_NOTICES = 256  # drop notices; older ones are deleted

_ROW_OVERHEAD = 120  # bytes, with its indexes
_DROPPED_AT_ONCE = 2000  # rows, so that other processes can write in between
# Each step leads from one version to the next. A new file takes them all.
_MIGRATIONS = [
    [
        """CREATE TABLE vectors (
            id INTEGER PRIMARY KEY,
            digest BLOB NOT NULL UNIQUE,
            run INTEGER NOT NULL,
            checksum INTEGER NOT NULL,
            kept INTEGER NOT NULL,
            safe_until INTEGER NOT NULL,
            vector BLOB NOT NULL
        )""",
        "CREATE INDEX by_age ON vectors (kept, safe_until)",
    ],
    [
        "ALTER TABLE vectors ADD COLUMN sent REAL",
        "CREATE TABLE notices (id INTEGER PRIMARY KEY, space BLOB NOT NULL, author BLOB NOT NULL)",
    ],
]
VERSION = len(_MIGRATIONS)


class Found(NamedTuple):
    """What a lookup found."""

    vectors: dict[bytes, Cached]
    to_renew: list[bytes]  # hits that are on probation, or whose `safe_until` is a day or more out of date


class DropNotice(NamedTuple):
    """A record that some process has dropped a space."""

    id: int
    space: bytes
    author: bytes  # random, so that a process can tell its own


class VectorFile:
    """One connection to the file, for one thread. It opens on first use.

    Each statement handles many rows, because every SQLite call releases the GIL and must then get it back from a busy
    event loop.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE_NAME
        self._connection: sqlite3.Connection | None = None

    def read(self, digests: list[bytes], now: float) -> Found:
        found = Found({}, [])
        columns = "id, digest, run, sent, checksum, kept, safe_until, vector"
        rows = self._db.execute(f"SELECT {columns} FROM vectors WHERE digest IN ({_marks(len(digests))})", digests)
        for row_id, digest, run, sent, checksum, kept, safe_until, vector in rows:
            # SQLite notices damage to its own structure, but not to a value.
            if isinstance(vector, bytes) and checksum == _checksum(digest, vector):
                legacy = sent is None  # version 1 stored no time, so the row id gives the order instead
                found.vectors[digest] = Cached(vector, run, row_id if legacy else sent, legacy)
                if not kept or safe_until < now + SAFE_WHEN_USED - DAY:
                    found.to_renew.append(digest)
        return found

    def write(self, vectors: dict[bytes, Cached], capacity: float, now: float) -> None:
        """Adds vectors, and evicts others to make room. Together they must be a small part of the capacity."""
        size = sum(len(cached.vector) + _ROW_OVERHEAD for cached in vectors.values())
        log_size = int(min(LOG_SHARE * capacity, MAX_LOG))
        self._db.execute(f"PRAGMA wal_autocheckpoint = {log_size // PAGE + 1}")
        self._db.execute(f"PRAGMA journal_size_limit = {log_size}")
        room = capacity - log_size
        with _transaction(self._db):
            kept = self._used() + size <= KEPT_SHARE * room or self._drop_idle(len(vectors), now)
            # A new vector is spared until enough newer ones to fill half of the probation segment have been written,
            # however many vectors are promoted meanwhile.
            recent = int(len(vectors) * (1 - KEPT_SHARE) / 2 * room / size)
            while self._used() + size > room and self._evict(len(vectors), recent):
                pass
            self._insert(vectors, kept, int(now) + SAFE_WHEN_NEW)
        if self._pragma("page_count") * PAGE > capacity:  # the capacity has been lowered
            self._db.executescript("PRAGMA incremental_vacuum")

    def renew(self, digests: list[bytes], now: float) -> None:
        """Marks these vectors as kept and recently used."""
        statement = f"UPDATE vectors SET kept = 1, safe_until = ? WHERE digest IN ({_marks(len(digests))})"
        self._db.execute(statement, [int(now) + SAFE_WHEN_USED, *digests])

    def forget_some(self, space: bytes) -> bool:
        """Deletes some of a space's vectors. Returns False if there were none left."""
        some = "SELECT id FROM vectors WHERE digest BETWEEN ? AND ? LIMIT ?"
        return self._delete(some, space, space + b"\xff" * 32, _DROPPED_AT_ONCE)

    def announce(self, space: bytes, author: bytes) -> None:
        """Leave a notice that tells other processes to drop what they hold of a space."""
        with _transaction(self._db):
            self._db.execute("INSERT INTO notices (space, author) VALUES (?, ?)", [space, author])
            self._db.execute("DELETE FROM notices WHERE id <= (SELECT max(id) FROM notices) - ?", [MAX_NOTICES])

    def notices(self) -> set[DropNotice]:
        return set(map(DropNotice._make, self._db.execute("SELECT id, space, author FROM notices").fetchall()))

    def count(self, space: bytes = EVERY_SPACE) -> int:
        query = "SELECT count(*) FROM vectors WHERE digest BETWEEN ? AND ?"
        return int(self._db.execute(query, [space, space + b"\xff" * 64]).fetchone()[0])

    def size(self) -> int:
        return sum(path.stat().st_size for path in self._paths() if path.exists())

    def clear(self) -> None:
        """Empties the file in place, since other processes may have it open. An unreadable file is deleted."""
        try:
            self._db.execute("DELETE FROM vectors")
            self.announce(EVERY_SPACE, os.urandom(8))
            self._db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
        except sqlite3.Error as error:
            if not is_unreadable(error):
                raise
            self.close()
            for path in self._paths():
                path.unlink(missing_ok=True)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    @property
    def _db(self) -> sqlite3.Connection:
        self._connection = self._connection or _connect(self.path)
        return self._connection

    def _paths(self) -> list[Path]:
        return [self.path.with_name(FILE_NAME + suffix) for suffix in ("", "-wal", "-shm")]

    def _pragma(self, name: str) -> int:
        return int(self._db.execute(f"PRAGMA {name}").fetchone()[0])

    def _used(self) -> int:
        return (self._pragma("page_count") - self._pragma("freelist_count")) * PAGE

    def _insert(self, vectors: dict[bytes, Cached], kept: bool, safe_until: int) -> None:
        values: list[bytes | float] = []
        for digest, (vector, run, sent, _) in vectors.items():
            values += [digest, run, sent, _checksum(digest, vector), kept, safe_until, vector]
        rows = ",".join([f"({_marks(7)})"] * len(vectors))
        self._db.execute(
            f"REPLACE INTO vectors (digest, run, sent, checksum, kept, safe_until, vector) VALUES {rows}", values
        )

    def _drop_idle(self, count: int, now: float) -> bool:
        idle = "SELECT id FROM vectors WHERE kept = 1 AND safe_until < ? ORDER BY safe_until LIMIT ?"
        return self._delete(idle, now, count)

    def _evict(self, count: int, recent: int) -> bool:
        """Deletes up to `count` vectors, and returns False if there were none.

        The oldest on probation go first, except for the `recent` last written. Next go the kept ones, and then any.
        """
        oldest = "SELECT id FROM vectors WHERE kept = ? ORDER BY safe_until LIMIT ?"
        not_recent = f"SELECT id FROM ({oldest}) WHERE id <= (SELECT max(id) FROM vectors) - ?"
        return (
            self._delete(not_recent, False, count, recent)
            or self._delete(oldest, True, count)
            or self._delete(oldest, False, count)
        )

    def _delete(self, selection: str, *values: bytes | float) -> bool:
        """Deletes the rows whose ids the query selects, and returns whether there were any."""
        return self._db.execute(f"DELETE FROM vectors WHERE id IN ({selection})", values).rowcount > 0


def is_busy(error: Exception) -> bool:
    return _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)


def is_unreadable(error: Exception) -> bool:
    """Whether the file is damaged or from a later version. A missing table or column gives SQLITE_ERROR."""
    damaged = _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
    return damaged or isinstance(error, LaterVersionError)


def explain(error: Exception) -> str:
    return f"{error}; `rotator cache clear` begins a new one" if is_unreadable(error) else str(error)


def _code(error: Exception) -> int:
    """SQLite's primary result code, or 0."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _connect(path: Path) -> sqlite3.Connection:
    is_new = not path.exists() or not path.stat().st_size
    db = open_sqlite(path, VERSION, LOCK_WAIT, first=[f"page_size = {PAGE}", "auto_vacuum = INCREMENTAL"] * is_new)
    try:
        db.execute(f"PRAGMA busy_timeout = {LOCK_WAIT * 1000:.0f}")
        if version_of(db) < VERSION:
            _migrate(db)
    except sqlite3.Error:
        db.close()
        raise
    return db


def _migrate(db: sqlite3.Connection) -> None:
    with _transaction(db):
        for version in range(version_of(db), VERSION):  # another process may have come first
            for statement in _MIGRATIONS[version]:
                db.execute(statement)
            db.execute(f"PRAGMA user_version = {version + 1}")


@contextlib.contextmanager
def _transaction(db: sqlite3.Connection) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield


def _marks(count: int) -> str:
    return ",".join("?" * count)


def _checksum(digest: bytes, vector: bytes) -> int:
    return zlib.crc32(vector, zlib.crc32(digest))
