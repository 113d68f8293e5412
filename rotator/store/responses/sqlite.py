"""Keeps responses in a file that processes share or, with no state folder, in this process's memory."""

import asyncio
import contextlib
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from rotator.sqlite_file import FileThread, open_sqlite, version_of
from rotator.store.base import StoreError, within
from rotator.store.responses.base import KEPT_SECONDS, EncryptedResponse, ResponseStore

T = TypeVar("T")

FILE_NAME = "responses.db"
VERSION = 1
LOCK_WAIT, DISK_WAIT = 2.0, 5.0  # seconds
ROW_OVERHEAD = 150  # bytes, with its indexes

# The time of last use is in a different table from the content, since SQLite rewrites a whole row to change a column.
_SCHEMA = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS uses (name BLOB PRIMARY KEY, owner TEXT NOT NULL, size INTEGER, used REAL);
    CREATE TABLE IF NOT EXISTS contents (name BLOB PRIMARY KEY, content BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS owners (owner TEXT PRIMARY KEY, size INTEGER NOT NULL);
    CREATE INDEX IF NOT EXISTS by_use ON uses (used);
    CREATE INDEX IF NOT EXISTS by_owner ON uses (owner, used);
    CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON uses BEGIN
        INSERT INTO owners VALUES (new.owner, new.size) ON CONFLICT DO UPDATE SET size = size + new.size;
    END;
    CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON uses BEGIN
        DELETE FROM contents WHERE name = old.name;
        UPDATE owners SET size = size - old.size WHERE owner = old.owner;
        DELETE FROM owners WHERE owner = old.owner AND size <= 0;
    END;
    PRAGMA user_version = {VERSION};
    COMMIT;
"""
_LEAST_USED_OF_THE_LARGEST = """
    SELECT name FROM uses WHERE owner = (SELECT owner FROM owners ORDER BY size DESC LIMIT 1) ORDER BY used LIMIT 1
"""


class SqliteResponses(ResponseStore):
    """Runs each operation as one transaction, on a thread of its own."""

    def __init__(self, folder: Path | None) -> None:
        self._path = folder / FILE_NAME if folder else None
        self.default_mb = 512 if folder else 32
        self._thread = FileThread("rotator-responses")
        self._connection: sqlite3.Connection | None = None

    async def put(self, encrypted: EncryptedResponse, capacity: float, now: float) -> None:
        def put(db: sqlite3.Connection) -> None:
            name, owner, content = encrypted
            db.execute("BEGIN IMMEDIATE")
            db.execute("DELETE FROM uses WHERE used <= ? OR name = ?", [now - KEPT_SECONDS, name])
            db.execute("INSERT INTO uses VALUES (?, ?, ?, ?)", [name, owner, len(content) + ROW_OVERHEAD, now])
            db.execute("INSERT INTO contents VALUES (?, ?)", [name, content])
            while db.execute("SELECT total(size) FROM owners").fetchone()[0] > capacity:
                db.execute(f"DELETE FROM uses WHERE name = ({_LEAST_USED_OF_THE_LARGEST})")

        await self._run(put)

    async def get(self, owner: str, names: list[bytes], now: float) -> dict[bytes, bytes]:
        query = "SELECT name, content FROM uses JOIN contents USING (name) WHERE name = ? AND used > ?"
        return await self._run(
            lambda db: dict(row for name in names for row in db.execute(query, [name, now - KEPT_SECONDS]))
        )

    async def renew(self, owner: str, names: list[bytes], now: float) -> None:
        def renew(db: sqlite3.Connection) -> None:
            db.execute("BEGIN IMMEDIATE")
            db.executemany("UPDATE uses SET used = ? WHERE name = ?", [(now, name) for name in names])

        await self._run(renew)

    async def delete(self, owner: str, name: bytes) -> None:
        await self._run(lambda db: db.execute("DELETE FROM uses WHERE name = ?", [name]).rowcount)

    async def aclose(self) -> None:
        with contextlib.suppress(StoreError):
            await within(DISK_WAIT, asyncio.wrap_future(self._thread.submit(self._disconnect)))
        self._thread.shutdown()

    async def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await within(LOCK_WAIT + DISK_WAIT, asyncio.wrap_future(self._thread.submit(self._on_thread, work)))

    def _on_thread(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            with self._connection or self._connect() as db:  # commits, or rolls back
                return work(db)
        except (sqlite3.Error, OSError) as error:
            if self._path:
                self._disconnect()
            raise StoreError(f"{self._path}: {error}") from error

    def _connect(self) -> sqlite3.Connection:
        db = (
            open_sqlite(self._path, VERSION, LOCK_WAIT)
            if self._path
            else sqlite3.connect(":memory:", isolation_level=None)
        )
        self._connection = db
        db.execute(f"PRAGMA busy_timeout = {LOCK_WAIT * 1000:.0f}")
        db.execute("PRAGMA secure_delete = ON")  # whoever holds a deleted response's id could otherwise still read it
        if version_of(db) < VERSION:
            db.executescript(_SCHEMA)
        return db

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None
