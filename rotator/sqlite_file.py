"""Opens the SQLite files of the state store, the cache and the jobs, all in the same way. The functions here block."""

import contextlib
import sqlite3
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class LaterVersionError(sqlite3.DatabaseError):
    """The file was written by a later release, in a format that this one does not know."""


class FileThread:
    """A single worker thread that does all the blocking work on one file.

    Unlike a ThreadPoolExecutor, it still accepts work in an `atexit` handler.
    """

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def submit(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((future, partial(work, *arguments)))
        return future

    def shutdown(self) -> None:
        """Tells the thread to end once its queued work is done, and returns without waiting."""
        self._jobs.put(None)

    def _work(self) -> None:
        for future, work in iter(self._jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)


def open_sqlite(path: Path, version: int, lock_wait: float = 0, first: Sequence[str] = ()) -> sqlite3.Connection:
    """Returns a connection with a write-ahead log, on which the caller begins its own transactions.

    A new file is readable by its owner alone. One with a format later than `version` is left untouched, and raises
    LaterVersionError. The pragmas in `first` are run before anything is read or written.
    """
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with contextlib.suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)  # SQLite gives its other files the same mode
    connection = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
    deadline = time.monotonic() + lock_wait

    def prepare() -> None:
        for pragma in first:
            connection.execute(f"PRAGMA {pragma}").fetchall()
        if version_of(connection) > version:
            raise LaterVersionError("it is from a later release")
        connection.execute("PRAGMA journal_mode = WAL").fetchall()
        # A commit survives a crash of the process. A power cut may lose the last few, but cannot damage the file.
        connection.execute("PRAGMA synchronous = NORMAL")

    try:
        when_unlocked(prepare, deadline)
    except BaseException:
        connection.close()
        raise
    return connection


def open_read_only(path: Path) -> sqlite3.Connection:
    """Returns a connection that makes no file and takes no lock, so that it works on a full or read-only disk."""
    unlocked = "win32-none" if sys.platform == "win32" else "unix-none"
    has_log = path.with_name(f"{path.name}-wal").exists()  # `immutable` would ignore a write-ahead log
    connection = sqlite3.connect(
        f"{path.absolute().as_uri()}?mode=ro&{f'vfs={unlocked}' if has_log else 'immutable=1'}", uri=True
    )
    connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # the log's index is then kept in memory
    return connection


def version_of(connection: sqlite3.Connection) -> int:
    """Returns the version of the file's format, or 0 for a new file."""
    return int(connection.execute("PRAGMA user_version").fetchone()[0])


def when_unlocked(work: Callable[[], T], deadline: float) -> T:
    """Runs `work`, retrying every millisecond while another process holds the lock that it needs.

    `deadline` is a `time.monotonic` value. SQLite's own busy handler is not used because it backs off to 100 ms between
    tries, which lets busy processes starve a waiting one.
    """
    while True:
        try:
            return work()
        except sqlite3.OperationalError as error:
            if primary_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() >= deadline:
                raise
        time.sleep(0.001)


def primary_code(error: sqlite3.Error) -> int:
    """Returns the error's primary SQLite result code, without the extended part, or 0 if it has none."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
