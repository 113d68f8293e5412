"""The disk tier's async interface. The blocking work, in `file.py`, is done on threads."""

import asyncio
import logging
import os
import sqlite3
import time
from collections import deque
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

from rotator.cache.entry import SPACE_BYTES, Cached
from rotator.cache.file import FILE_NAME, DropNotice, Found, VectorFile, explain, is_busy
from rotator.sqlite_file import FileThread
from rotator.tasks import Supervisor

log = logging.getLogger("rotator")
T = TypeVar("T")

READ_AT_ONCE = 512  # digests
WRITTEN_AT_ONCE = 256  # vectors
WRITE_SHARE = 0.02  # a write also stops growing once it passes this share of the capacity
GATHER = 0.05  # seconds that a vector waits for others to share its write
DISK_WAIT = 10.0  # seconds, after which the disk is assumed to hang
RETRY_AFTER = 30.0  # seconds after a failure before the file is tried again
NOTICE_INTERVAL = 0.05  # seconds between two readings of other processes' drop notices
MAX_NOTICE_SECONDS = 2.0  # how long a request waits for this process's drops to be written
MAX_UNWRITTEN = 256 * 2**20  # bytes
MAX_PENDING_RENEWALS = 2**17  # digests


class _Lookup(NamedTuple):
    """Some digests to read, and the future that gets their vectors."""

    digests: list[bytes]
    found: "asyncio.Future[dict[bytes, Cached]]"


class _Thread:
    """A thread with its own connection to the file. After a failure it pauses, and then reconnects."""

    def __init__(self, folder: Path, failed: Callable[[str], None]) -> None:
        self._file, self._failed = VectorFile(folder), failed
        self._executor = FileThread("rotator-cache")
        self._paused_until = 0.0

    @property
    def is_paused(self) -> bool:
        return time.monotonic() < self._paused_until

    async def run(self, work: Callable[[VectorFile], T]) -> T | None:
        """Returns the result of `work`, or None if it failed or the thread is paused. It waits out a locked file."""
        if self.is_paused:
            return None
        try:
            async with asyncio.timeout(DISK_WAIT):
                return await self._when_unlocked(work)
        except (sqlite3.Error, OSError) as error:
            self._paused_until = time.monotonic() + RETRY_AFTER
            self._executor.submit(self._file.close)
            self._failed("it is locked, or its disk hangs" if isinstance(error, TimeoutError) else explain(error))
            return None

    async def aclose(self) -> None:
        closed = asyncio.wrap_future(self._executor.submit(self._file.close))
        self._executor.shutdown()
        await asyncio.wait([closed], timeout=DISK_WAIT)

    async def _when_unlocked(self, work: Callable[[VectorFile], T]) -> T:
        while True:
            try:
                return await asyncio.wrap_future(self._executor.submit(work, self._file))
            except sqlite3.Error as error:
                if not is_busy(error):
                    raise
            await asyncio.sleep(GATHER)


class DiskCache:
    """Stores vectors by their digests, in a file of at most `capacity` bytes.

    Reads and writes each have a thread, so a lookup never waits for a write. Lookups that arrive together share one
    query. Writes happen in the background. If anything goes wrong with the file, a lookup is just a miss.
    """

    def __init__(self, folder: Path, capacity: float) -> None:
        self.capacity, self._path = capacity, folder / FILE_NAME
        self._reader, self._writer = _Thread(folder, self._warn), _Thread(folder, self._warn)
        self._tasks = Supervisor()
        self._reading: asyncio.Task[None] | None = None
        self._writing: asyncio.Task[None] | None = None
        self._lookups: deque[_Lookup] = deque()
        self._unwritten: dict[bytes, Cached] = {}
        self._unwritten_size = 0
        self._pending_renewals: list[bytes] = []
        self._pending_drops: set[bytes] = set()  # dropped spaces whose rows are still in the file, and must not be read
        self._author = os.urandom(8)
        self._notices: set[DropNotice] = set()  # as last read
        self._dropped_elsewhere: set[bytes] = set()
        self._polling: asyncio.Task[None] | None = None
        self._next_poll = 0.0
        self._warned = False

    async def get(self, digests: list[bytes]) -> dict[bytes, Cached]:
        found: dict[bytes, Cached] = {}
        for start in range(0, len(digests), READ_AT_ONCE):
            some = digests[start : start + READ_AT_ONCE]
            unwritten = {digest: self._unwritten[digest] for digest in some if digest in self._unwritten}
            if self._pending_drops:
                some = [digest for digest in some if digest[:SPACE_BYTES] not in self._pending_drops]
            lookup = _Lookup(some, asyncio.get_running_loop().create_future())
            self._lookups.append(lookup)
            if self._reading is None or self._reading.done():
                self._reading = self._tasks.run_once("read the vector cache", self._read_all())
            found |= await lookup.found | unwritten
        return found

    def put(self, digest: bytes, cached: Cached) -> None:
        if self._unwritten_size > MAX_UNWRITTEN:
            self._warn("its disk is too slow to take every vector")
        elif len(cached.vector) < self.capacity:
            self._unqueue(digest)
            self._unwritten[digest] = cached
            self._unwritten_size += len(cached.vector)
            self._start_writing()

    def forget(self, space: bytes) -> None:
        """Drops a space. Lookups miss at once, while its rows are deleted in the background."""
        for digest in [digest for digest in self._unwritten if digest.startswith(space)]:
            self._unqueue(digest)
        self._pending_drops.add(space)
        self._start_writing()

    async def take_drops(self) -> set[bytes]:
        """Returns the spaces that other processes have dropped since the last call. Concurrent calls share a query."""
        if self._polling is None or (self._polling.done() and time.monotonic() >= self._next_poll):
            self._next_poll = time.monotonic() + NOTICE_INTERVAL
            self._polling = self._tasks.run_once("read the vector cache's notices", self._read_notices())
        if not self._polling.done():
            await asyncio.wait([self._polling])
        spaces, self._dropped_elsewhere = self._dropped_elsewhere, set()
        return spaces

    async def spread_drops(self) -> None:
        """Waits until other processes would see this one's drops, so that none serves an old vector after a new one."""
        if self._pending_drops:
            await asyncio.wait([self._start_writing()], timeout=MAX_NOTICE_SECONDS)
            await asyncio.sleep(NOTICE_INTERVAL)

    async def flush(self) -> None:
        """Waits until every pending write has succeeded or failed."""
        await asyncio.wait([self._start_writing()])

    async def aclose(self) -> None:
        await self.flush()
        if self._reading:
            await asyncio.wait([self._reading])
        await self._tasks.aclose()
        await self._reader.aclose()
        await self._writer.aclose()

    async def _read_notices(self) -> None:
        if (notices := await self._reader.run(VectorFile.notices)) is not None:
            new, self._notices = notices - self._notices, notices
            self._dropped_elsewhere |= {notice.space for notice in new if notice.author != self._author}

    async def _read_all(self) -> None:
        while self._lookups:
            lookups = [self._lookups.popleft()]
            digests = list(lookups[0].digests)
            while self._lookups and len(digests) + len(self._lookups[0].digests) <= READ_AT_ONCE:
                lookups.append(self._lookups.popleft())
                digests += lookups[-1].digests
            vectors: dict[bytes, Cached] = {}
            try:
                vectors = await self._read(digests)
            finally:
                for own, found in lookups:
                    if not found.done():
                        found.set_result({digest: vectors[digest] for digest in own if digest in vectors})

    async def _read(self, digests: list[bytes]) -> dict[bytes, Cached]:
        found = await self._reader.run(lambda file: file.read(digests, time.time())) or Found({}, [])
        if found.to_renew and len(self._pending_renewals) < MAX_PENDING_RENEWALS:
            self._pending_renewals += found.to_renew
            self._start_writing()
        return found.vectors

    def _start_writing(self) -> "asyncio.Task[None]":
        if self._writing is None or self._writing.done():
            self._writing = self._tasks.run_once("write the vector cache", self._write_all())
        return self._writing

    async def _write_all(self) -> None:
        while self._unwritten or self._pending_renewals or (self._pending_drops and not self._writer.is_paused):
            if len(self._unwritten) + len(self._pending_renewals) < WRITTEN_AT_ONCE:
                await asyncio.sleep(GATHER)
            if self._pending_drops:
                await self._forget(next(iter(self._pending_drops)))
            if self._writer.is_paused:
                self._unwritten, self._unwritten_size, self._pending_renewals = {}, 0, []
            elif not self._pending_drops:
                # Write first. After an await, a drop may be pending, which would delete the newer vectors too.
                await self._write_some()
                await self._renew_some()

    async def _forget(self, space: bytes) -> None:
        await self._writer.run(lambda file: file.announce(space, self._author))
        while await self._writer.run(lambda file: file.forget_some(space)):
            pass
        if not self._writer.is_paused:
            self._pending_drops.discard(space)

    async def _renew_some(self) -> None:
        if digests := self._pending_renewals[:READ_AT_ONCE]:
            del self._pending_renewals[:READ_AT_ONCE]
            await self._writer.run(lambda file: file.renew(digests, time.time()))

    async def _write_some(self) -> None:
        vectors, size = {}, 0
        for digest, cached in islice(self._unwritten.items(), WRITTEN_AT_ONCE):
            vectors[digest] = cached
            size += len(cached.vector)
            if size > WRITE_SHARE * self.capacity:
                break
        if vectors:
            await self._writer.run(lambda file: file.write(vectors, self.capacity, time.time()))
        for digest, cached in vectors.items():
            if self._unwritten.get(digest) is cached:
                self._unqueue(digest)

    def _unqueue(self, digest: bytes) -> None:
        if cached := self._unwritten.pop(digest, None):
            self._unwritten_size -= len(cached.vector)

    def _warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning("The vector cache %s is failing (%s). Embeddings go on without it.", self._path, problem)
