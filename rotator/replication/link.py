"""Keeps the shared state and the store in step. When the store fails, requests go on from local state."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterator
from math import inf

from rotator.backoff import backoff
from rotator.replication.committer import Committer
from rotator.replication.presence import Presence
from rotator.replication.shared_state import SharedState
from rotator.store.base import RESERVATION_SECONDS, Store, StoreError, UnusableStoreError, within
from rotator.tasks import Supervisor

log = logging.getLogger("rotator")

# All in seconds.
TICK = 0.25
QUICK_TICK = 0.02  # used while processes share a learned limit, since each then waits for the others' messages
GATHER = 0.01  # an urgent change that no call waits for is delayed this long, so that several share a commit
FLUSH_EVERY = 0.5  # for changes that are not urgent, such as usage
SNAPSHOT_EVERY = 120  # all entries are reloaded this often, since a pushed one can be lost
RENEW_EVERY = RESERVATION_SECONDS / 3
INITIAL_RETRY, MAX_RETRY_SECONDS = 0.25, 4.0
WARN_EVERY = 60  # the least time between warnings, in case the store keeps failing and recovering
LAST_TRY = 4.0  # the timeout of the final attempt, at shutdown, to save to a store that was unreachable


class Link:
    """Manages the connection to the store: it decides when to commit, when to poll, and when to reconnect.

    While connected, one task commits: at once for a call that awaits confirmation or an urgent change, and twice a
    second for other changes. Each result brings the change feed. With nothing to commit, the task only polls, at the
    store's `poll_every`. A second task receives the entries that the store pushes.

    Any failure disconnects. Calls are then confirmed against this process's own counts, within its share of each
    budget. The journal keeps the changes, and the first task tries to reopen the store, unless it is unusable.
    """

    def __init__(self, store: Store, state: SharedState, committer: Committer) -> None:
        self.store, self.committer, self._state = store, committer, state
        self.connected = False
        self.problem: str | None = None  # why the store is not in use
        # True if the store may hold state that we cannot see. A file that could never be created holds none.
        self.is_unreachable = False
        self.is_salvaged = False  # the store failed to open at the start, but its contents could be read
        self._presence = Presence(state)
        self.fresh_starts = 0  # counts openings and new epochs, at each of which the store may have lost data
        self._tasks = Supervisor()
        self._commit_lock = asyncio.Lock()  # the committer's methods must not run concurrently
        self._first_try_ended = asyncio.Event()
        self._flush_at = self._poll_at = self._snapshot_at = self._renew_at = 0.0
        self._warned, self._warned_at = False, -inf

    async def start(self) -> None:
        """Returns once the store has opened, or has failed to."""
        self._tasks.keep_running("store sync", self._stay_connected)
        await self._first_try_ended.wait()
        self._tasks.keep_running("store feed", self._listen)

    async def stop(self) -> bool:
        """Stops the tasks and commits what is unsaved. Returns True if that commit succeeded. The store stays open."""
        was_connected = self.connected
        self.committer.reservations.close()
        if was_connected:
            self._presence.leave()
        await self._tasks.aclose()
        self.connected = False
        async with self._commit_lock:
            with contextlib.suppress(StoreError):
                if was_connected or self.committer.unsaved():
                    await (self.committer.commit() if was_connected else within(LAST_TRY, self.committer.open()))
                    return True
        return False

    async def commit(self, *, usage: bool) -> None:
        if usage:
            self._flush_at = loop_time() + FLUSH_EVERY
        before = self.committer.position
        await self.committer.commit(usage=usage)
        if before and self.committer.position and before.epoch != self.committer.position.epoch:
            self.fresh_starts += 1

    async def poll(self) -> None:
        """Commits if the change feed has moved, to fetch its entries, or if the store was full, to check it again."""
        if self.connected and (self.committer.is_full or await self.store.position() != self.committer.position):
            await self.commit(usage=True)

    def put_off_poll(self) -> None:
        self._poll_at = loop_time() + self.store.poll_every

    @contextlib.asynccontextmanager
    async def turn_if_connected(self) -> AsyncIterator[None]:
        """Holds the commit lock if the store is connected, and turns a StoreError into a disconnection.

        While the store is unreachable the lock is held by attempts to reconnect, which nobody should wait for.
        """
        async with self._commit_lock if self.connected else contextlib.nullcontext():
            with self.disconnecting_on_failure():
                yield

    @contextlib.contextmanager
    def disconnecting_on_failure(self) -> Iterator[None]:
        """Swallows a StoreError, and marks the store as disconnected."""
        try:
            yield
        except StoreError as error:
            self._disconnect(error)

    async def _stay_connected(self) -> None:
        failures = 0
        while True:
            try:
                await self._connect()
                failures = 0
                await self._keep_in_step()
            except StoreError as error:
                if not self._first_try_ended.is_set():
                    self.is_unreachable = await self.store.may_hold_state()
                    self.is_salvaged = self.is_unreachable and await self.committer.salvage()
                self._disconnect(error)
                if isinstance(error, UnusableStoreError):
                    return
            finally:
                self.connected = False
                self.committer.do_without_store()
                self._first_try_ended.set()
            failures += 1
            await asyncio.sleep(backoff(failures, INITIAL_RETRY, MAX_RETRY_SECONDS))

    async def _connect(self) -> None:
        async with self._commit_lock:
            await self.committer.open()
            self._presence.renew()
            await self.committer.commit()
        if self._warned:
            log.warning("%s is back.", self.store.place)
        self.connected, self.is_unreachable, self.problem, self._warned = True, False, None, False
        self._state.windows.divide_among(0)
        self._state.on_room_freed([*self._state.windows.by_name, *self._state.windows.unread])
        self.fresh_starts += 1
        self._poll_at, self._snapshot_at = loop_time() + self.store.poll_every, loop_time() + SNAPSHOT_EVERY
        self._first_try_ended.set()

    async def _keep_in_step(self) -> None:
        journal, reservations = self._state.journal, self.committer.reservations
        while self.connected:
            tick = QUICK_TICK if self._state.now() < self._state.quick_feed_until else TICK
            if await _is_set_within(journal.urgent, tick):
                await _is_set_within(reservations.wanted, GATHER)
            async with self._commit_lock:
                if self.connected:
                    await self._step()

    async def _step(self) -> None:
        journal, now = self._state.journal, loop_time()
        if now >= self._renew_at:
            self._renew_at = now + RENEW_EVERY
            self._state.renew_reservations()
            self._presence.renew()
        flush_due = bool(journal.changes) and now >= self._flush_at
        if journal.urgent.is_set() or flush_due:
            await self.commit(usage=flush_due)
            if now >= self._snapshot_at:
                await self._load_snapshot()
        elif now < self._poll_at:
            return
        elif now >= self._snapshot_at:
            await self._load_snapshot()
        else:
            await self.poll()
        self.put_off_poll()

    async def _load_snapshot(self) -> None:
        self._snapshot_at = loop_time() + SNAPSHOT_EVERY
        await self.committer.load_snapshot()

    async def _listen(self) -> None:
        failures = 0
        while True:
            try:
                async for entries in self.store.listen():
                    if entries:
                        self._state.receive(entries)
                    else:  # the subscription has just begun, so a snapshot must fetch the earlier entries
                        failures = self._snapshot_at = 0
                        self._state.journal.hurry()
                return
            except StoreError:
                self.committer.may_have_lost_data = True
                if not failures:
                    self._state.journal.hurry()  # a commit will tell whether the store itself has gone
            failures += 1
            await asyncio.sleep(
                backoff(failures, INITIAL_RETRY, MAX_RETRY_SECONDS if self.is_unreachable else SNAPSHOT_EVERY)
            )

    def _disconnect(self, error: StoreError) -> None:
        is_new = self.problem is None
        self.problem = f"{self.store.place} cannot be used ({error})"
        self.connected = False
        self.is_unreachable |= self.committer.position is not None
        if self.is_unreachable:
            self._state.windows.divide_among(self._presence.count())
        self.committer.do_without_store()
        if is_new and loop_time() > self._warned_at + WARN_EVERY:
            self._warned, self._warned_at = True, loop_time()
            if self.store.remote:
                log.warning("%s is unavailable (%s). Serving from local state.", self.store.place, error)
            else:
                log.warning("%s. State is kept in memory: it is not shared, and is lost at exit.", self.problem)


def loop_time() -> float:
    return asyncio.get_running_loop().time()


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    if not event.is_set():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await event.wait()
    return event.is_set()
