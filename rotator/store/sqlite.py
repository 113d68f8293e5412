"""Keeps state in a SQLite file, which the processes of one machine share."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import orjson

from rotator.sqlite_file import (
    FileThread,
    LaterVersionError,
    open_read_only,
    open_sqlite,
    primary_code,
    version_of,
    when_unlocked,
)
from rotator.store.base import (
    Commit,
    CommitResult,
    Counts,
    Position,
    Posted,
    Salvage,
    Store,
    StoreError,
    UnusableStoreError,
    within,
)
from rotator.store.changes import Entry
from rotator.store.legacy import read_state_json
from rotator.store.tables import VERSION, Tables
from rotator.usage.totals import Totals, UsageRow

T = TypeVar("T")

FILE_NAME = "state.db"
LOCK_WAIT = 1.5  # seconds for another process's lock, which is ordinarily held for under a millisecond
OPENING_LOCK_WAIT = 3.0  # another process may be importing state.json
DROP_CACHE_EVERY = 1.0  # seconds between drops of the page cache, so that damage to the file is noticed
DISK_WAIT = 5.0  # seconds for the operation itself, in case the disk hangs

# The primary result codes that mean a damaged file. ERROR is what a missing table or column gives.
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT)
_DAMAGED = "it is damaged; move it away to begin a new one"


class SqliteStore(Store):
    """Runs each operation as one transaction, on a thread of its own."""

    kind = "sqlite"
    poll_every = 0.01  # shorter than any tick in replication/link.py, so every tick polls
    report_life = 15

    def __init__(self, folder: Path) -> None:
        self._file = _File(folder / FILE_NAME)
        self._thread = FileThread("rotator-store")
        self.place = str(self._file.path)

    async def open(self) -> Counts:
        return await self._on_thread(self._file.open, OPENING_LOCK_WAIT)

    async def may_hold_state(self) -> bool:
        try:
            return await self._on_thread(lambda deadline: self._file.has_content())
        except StoreError:
            return True

    async def salvage(self) -> Salvage | None:
        with contextlib.suppress(StoreError):
            return await self._on_thread(lambda deadline: self._file.salvage())
        return None

    async def aclose(self) -> None:
        with contextlib.suppress(StoreError):
            await self._on_thread(lambda deadline: self._file.close())
        self._thread.shutdown()

    async def commit(self, batch: Commit) -> CommitResult:
        return await self._write(lambda tables: tables.commit(batch))

    async def position(self) -> Position:
        return await self._read(Tables.position)

    async def entries(self) -> list[Entry]:
        return await self._read(Tables.entries)

    async def owners(self, references: list[str]) -> dict[str, str]:
        return await self._read(lambda tables: tables.owners(references))

    async def usage(self, days: range) -> dict[UsageRow, Totals]:
        return await self._read(lambda tables: tables.usage(days))

    async def last_segment(self) -> int:
        return await self._read(Tables.last_segment)

    async def segments(self, numbers: range) -> dict[int, bytes]:
        return await self._read(lambda tables: tables.segments(numbers))

    async def post_report(self, writer: str, posted: Posted) -> None:
        text = orjson.dumps(posted.report)
        await self._write(lambda tables: tables.post_report(writer, text, posted.until))

    async def reports(self, now: float) -> dict[str, Posted]:
        return await self._read(lambda tables: tables.reports(now))

    async def _read(self, work: Callable[[Tables], T]) -> T:
        return await self._on_thread(lambda deadline: self._file.read(work, deadline))

    async def _write(self, work: Callable[[Tables], T]) -> T:
        return await self._on_thread(lambda deadline: self._file.write(work, deadline))

    async def _on_thread(self, work: Callable[[float], T], lock_wait: float = LOCK_WAIT) -> T:
        # The deadline is set here, so that operations that queue behind a lock do not each wait in turn.
        running = self._thread.submit(work, time.monotonic() + lock_wait)
        with _as_store_errors():
            return await within(lock_wait + DISK_WAIT, asyncio.wrap_future(running))


class _File:
    """The database file and the one connection to it. It is used only on the store's thread."""

    _connection: sqlite3.Connection
    _tables: Tables

    def __init__(self, path: Path) -> None:
        self.path = path
        self._inode: int | None = None  # None while the file is closed
        self._has_looked_for_json = False
        self._inspect_at = 0.0

    def open(self, deadline: float) -> Counts:
        self._connect(deadline)
        return self.read(Tables.counts, deadline)

    def has_content(self) -> bool:
        try:
            return self.path.stat().st_size > 0
        except (FileNotFoundError, NotADirectoryError):
            return False

    def salvage(self) -> Salvage | None:
        with contextlib.closing(open_read_only(self.path)) as connection:
            version = version_of(connection)
            return None if version > VERSION else Tables(connection).salvage(version) if version else Salvage()

    def close(self) -> None:
        if self._inode is not None:
            self._inode = None
            self._connection.close()

    def read(self, work: Callable[[Tables], T], deadline: float) -> T:
        self._reopen_if_replaced(deadline)
        self._drop_page_cache()
        return when_unlocked(lambda: work(self._tables), deadline)

    def write(self, work: Callable[[Tables], T], deadline: float) -> T:
        self._reopen_if_replaced(deadline)
        with self._transaction(deadline):
            return work(self._tables)

    def _reopen_if_replaced(self, deadline: float) -> None:
        """Reopens the path if the file was deleted or replaced. Otherwise new processes would not share our file."""
        try:
            replaced = self.path.stat().st_ino != self._inode
        except FileNotFoundError:
            replaced = True
        if replaced:
            self._connect(deadline)
            with self._transaction(deadline):
                self._tables.begin_epoch()  # the new file may be an older copy

    def _drop_page_cache(self) -> None:
        """Empties SQLite's page cache, at most once a second.

        A small file is cached whole, so damage to it would otherwise go unnoticed until the next start.
        """
        if time.monotonic() > self._inspect_at:
            self._inspect_at = time.monotonic() + DROP_CACHE_EVERY
            self._connection.execute("PRAGMA shrink_memory")

    def _connect(self, deadline: float) -> None:
        self.close()
        self._connection = open_sqlite(self.path, VERSION, lock_wait=deadline - time.monotonic())
        self._tables, self._inode = Tables(self._connection), self.path.stat().st_ino
        try:
            self._prepare(deadline)
        except Exception:
            self.close()
            raise

    def _prepare(self, deadline: float) -> None:
        with self._transaction(deadline):
            if (version := version_of(self._connection)) < VERSION:
                self._tables.upgrade(version)
            if not (self._has_looked_for_json or self._tables.has_imported()):
                self._import_json()
        self._has_looked_for_json = True

    def _import_json(self) -> None:
        changes = read_state_json(self.path.with_name("state.json"))
        if changes is not None:
            self._tables.take_import(changes)

    @contextlib.contextmanager
    def _transaction(self, deadline: float) -> Iterator[None]:
        when_unlocked(lambda: self._connection.execute("BEGIN IMMEDIATE"), deadline)
        with self._connection:  # commits, or rolls back
            yield


@contextlib.contextmanager
def _as_store_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(error.strerror or str(error)) from error
    except LaterVersionError as error:
        raise UnusableStoreError(str(error)) from error
    except sqlite3.Error as error:
        if primary_code(error) == sqlite3.SQLITE_BUSY:
            raise StoreError("another process keeps it locked") from error
        if primary_code(error) in _DAMAGE:
            raise UnusableStoreError(_DAMAGED) from error
        raise StoreError(str(error)) from error
    except orjson.JSONDecodeError as error:
        raise UnusableStoreError(_DAMAGED) from error
