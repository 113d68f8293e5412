"""Keeps the pool's state and the store in step. When the store fails, requests go on from local state."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from math import inf
from typing import TypeVar

from rotator.config.settings import Settings
from rotator.errors import shutting_down
from rotator.limits.windows import Debit
from rotator.pool.accounts import Totals, UsageRow
from rotator.pool.pool import Pool
from rotator.store.base import Archive, Report, Retention, Store, StoreError, UnusableStoreError, within
from rotator.store.memory import MemoryArchive, MemoryStore
from rotator.store.replica import NAME_MARK, Replica
from rotator.store.sqlite import SqliteStore
from rotator.tasks import Supervisor

log = logging.getLogger("rotator")
T = TypeVar("T")

# All in seconds.
TICK = 0.25
GATHER = 0.01  # urgent changes that no call waits for go out together
FLUSH_EVERY = 0.5  # the others, such as usage
SNAPSHOT_EVERY = 120  # a pushed fact can be lost, and the first release's replicas add nothing to the news
FIRST_RETRY, LONGEST_RETRY = 0.25, 4.0
WARN_EVERY = 60  # at most, should the store come and go
BUSY_REPORT_LIFE = 6  # calls under way must leave the dashboard soon after their process dies
RENEW_REPORT_AFTER = 0.75  # of its life
LAST_TRY = 4.0  # at shutdown, for a store that was away


def make_sync(settings: Settings, pool: Pool) -> "Sync":
    if settings.redis_url:
        from rotator.store.redis import connect  # importing redis is a tenth of start-up

        return Sync(connect(settings.redis_url.get_secret_value(), settings.redis_timeout), pool)
    return Sync(SqliteStore(settings.state_dir) if settings.state_dir else MemoryStore(), pool)


class Sync:
    """The rest of the program's only way to the store.

    While connected, one task commits: at once for a call that awaits confirmation or an urgent change,
    and twice a second for other changes. Each receipt brings the news. With nothing to commit, it only
    polls, as seldom as the store asks. A second task takes in the facts that the store pushes.

    Any failure disconnects. Calls are then confirmed on this process's own count, the journal keeps
    what happens, and the first task tries to open the store again, unless that cannot help.
    """

    def __init__(self, store: Store, pool: Pool) -> None:
        self._store, self._state = store, pool.state
        self._replica = Replica(store, pool)
        self._tasks = Supervisor()
        self._turn = asyncio.Lock()  # for the replica
        self._tried = asyncio.Event()
        self._connected = self._closed = self._warned = False
        self._flush_at = self._poll_at = self._snapshot_at = self._renew_report_at = 0.0
        self._warned_at = -inf
        self._report: Report | None = None  # as last posted
        self.problem: str | None = None  # why the store is not in use
        # What was shared no longer is. A file that never opened shared nothing: `kind` is then "memory".
        self.degraded = False

    @property
    def kind(self) -> str:
        return "memory" if self._fell_back else self._store.kind

    @property
    def place(self) -> str:
        return f"memory, since {self.problem}" if self._fell_back else self._store.place

    @property
    def _fell_back(self) -> bool:
        return self.problem is not None and not self._store.remote

    async def start(self) -> None:
        """Returns once the store has opened, or has failed to."""
        self._tasks.keep_running("store sync", self._stay_connected)
        await self._tried.wait()
        self._tasks.keep_running("store feed", self._listen)

    async def aclose(self) -> None:
        if self._closed:
            return
        self._closed, was_connected = True, self._connected
        self._replica.confirmations.close()
        await self._tasks.aclose()
        self._connected = False
        async with self._turn:
            with contextlib.suppress(StoreError):
                await self._save_the_rest(was_connected=was_connected)
            await self._store.aclose()
        # A file that failed has been warned of, in words that cover this.
        if (lost := self._replica.unsaved()) and not self._fell_back:
            requests = sum(totals.requests for changes in lost for totals in changes.usage.values())
            log.warning(
                "%s is unavailable at shutdown. The usage of %d requests is lost, with any unsaved counts and rests.",
                self._store.place,
                requests,
            )

    async def confirm(self, debits: list[Debit]) -> bool:
        """Record all of the debits or, if other processes have taken the room, refund them all."""
        if self._closed:
            self._state.refund(debits)
            raise shutting_down()
        if self._connected and self._store.shared:
            return await self._replica.confirmations.ask(debits)
        for debit in debits:
            self._state.journal.spend(debit.limit.window, debit.expiry, debit.amount)
        return True

    async def owner(self, references: list[str]) -> str | None:
        """The fingerprint of the key that issued one of these, if it is known."""
        key = await self._find_owner(references)
        if key is None and self._connected and self._store.shared:
            await asyncio.sleep(0.05)  # a follow-up can overtake the issuing process's commit
            key = await self._find_owner(references)
        return key

    async def usage(self, days: range) -> list[tuple[UsageRow, Totals]]:
        """A row may come more than once. While the store is away, this is as much as this process knows."""
        async with self._turn_if_connected():
            if self._connected:
                await self._replica.read_usage(days)
        return [(row, totals) for row, totals in self._replica.usage() if row.day in days]

    async def read_history(self, read: Callable[[Archive, Retention], Awaitable[T]]) -> T:
        """`read` gets the store or, while that is away, what this process has yet to save."""
        async with self._turn_if_connected():
            if self._connected and self._replica.unsaved():
                await self._commit(usage=True)
        if self._connected:
            with self._disconnecting_on_failure():
                return await read(self._store, self._replica.retention)
        unsaved = MemoryArchive()
        unsaved.add(chunk for changes in self._replica.unsaved() for chunk in changes.history)
        return await read(unsaved, self._replica.retention)

    async def elders(self) -> int | None:
        """How many of the processes that post reports began before this one. None while the store is away."""
        if self._connected:
            with self._disconnecting_on_failure():
                return sum(
                    NAME_MARK < name < self._replica.name for name in await self._store.reports(self._state.now())
                )
        return None

    async def publish(self, report: Report) -> None:
        """Post this process's report for others' dashboards, if it has changed or is about to lapse."""
        if not self._connected or (report == self._report and _time() < self._renew_report_at):
            return
        busy = report.get("in_flight") or report.get("waiting")
        life = BUSY_REPORT_LIFE if busy else self._store.report_life
        with self._disconnecting_on_failure():
            await self._store.post_report(self._replica.name, report, self._state.now() + life)
            self._report, self._renew_report_at = report, _time() + RENEW_REPORT_AFTER * life
            if self._store.remote:
                self._poll_at = _time() + self._store.poll_every

    async def exchange(self, report: Report) -> list[Report]:
        """Post this process's report, catch up with the news, and return every live process's report."""
        reports: dict[str, Report] = {}
        await self.publish(report)
        async with self._turn_if_connected():
            await self._poll()
        if self._connected:
            with self._disconnecting_on_failure():
                reports = await self._store.reports(self._state.now())
        return list((reports | {self._replica.name: report}).values())

    async def _find_owner(self, references: list[str]) -> str | None:
        for reference in references:
            if key := self._state.pins.get(reference):
                return key
        if self._connected and references:
            with self._disconnecting_on_failure():
                return await self._store.owner(references)
        return None

    async def _stay_connected(self) -> None:
        pause = FIRST_RETRY
        while True:
            try:
                await self._connect()
                pause = FIRST_RETRY
                await self._keep_in_step()
            except StoreError as error:
                self._disconnect(error)
                if isinstance(error, UnusableStoreError):
                    return
            finally:
                self._connected = False
                self._replica.do_without_store()
                self._tried.set()
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_RETRY)

    async def _connect(self) -> None:
        async with self._turn:
            await self._replica.open()
        if self._warned:
            log.warning("%s is back.", self._store.place)
        self._connected, self.degraded, self.problem, self._warned = True, False, None, False
        self._report = None
        self._poll_at, self._snapshot_at = _time() + self._store.poll_every, _time() + SNAPSHOT_EVERY
        self._tried.set()

    async def _keep_in_step(self) -> None:
        journal, confirmations = self._state.journal, self._replica.confirmations
        while self._connected:
            if await _is_set_within(journal.urgent, TICK):
                await _is_set_within(confirmations.wanted, GATHER)
            async with self._turn:
                if self._connected:
                    await self._step()

    async def _step(self) -> None:
        journal, now = self._state.journal, _time()
        if now >= self._flush_at:
            journal.gather()
        flush_due = bool(journal.changes) and now >= self._flush_at
        if journal.urgent.is_set() or flush_due:
            await self._commit(usage=flush_due)
            if now >= self._snapshot_at:
                await self._load_snapshot()
        elif now < self._poll_at:
            return
        elif now >= self._snapshot_at:
            await self._load_snapshot()
        else:
            await self._poll()
        self._poll_at = _time() + self._store.poll_every

    async def _commit(self, *, usage: bool) -> None:
        if usage:
            self._flush_at = _time() + FLUSH_EVERY
        before = self._replica.position
        await self._replica.commit(usage=usage)
        if before and self._replica.position and before.epoch != self._replica.position.epoch:
            self._report = None  # it was lost with the rest

    async def _poll(self) -> None:
        if self._connected and await self._store.position() != self._replica.position:
            await self._commit(usage=True)

    async def _load_snapshot(self) -> None:
        self._snapshot_at = _time() + SNAPSHOT_EVERY
        await self._replica.load_snapshot()

    async def _listen(self) -> None:
        pause = FIRST_RETRY
        while True:
            try:
                async for facts in self._store.listen():
                    if facts:
                        self._replica.take_in(facts)
                    else:  # it has begun, and what was announced before must be fetched
                        pause, self._snapshot_at = FIRST_RETRY, 0
                        self._state.journal.hurry()
                return
            except StoreError:
                if pause == FIRST_RETRY:
                    self._state.journal.hurry()  # a commit will tell whether the store itself has gone
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_RETRY if self.degraded else SNAPSHOT_EVERY)

    async def _save_the_rest(self, *, was_connected: bool) -> None:
        if was_connected:
            await self._replica.commit()
        elif self._replica.unsaved():
            await within(LAST_TRY, self._replica.open())
        else:
            return
        if self._report is not None:
            await self._store.withdraw_report(self._replica.name)

    @contextlib.asynccontextmanager
    async def _turn_if_connected(self) -> AsyncIterator[None]:
        """While the store is away the turn is taken by tries to open it, which nobody should wait for."""
        async with self._turn if self._connected else contextlib.nullcontext():
            with self._disconnecting_on_failure():
                yield

    @contextlib.contextmanager
    def _disconnecting_on_failure(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            self._disconnect(error)

    def _disconnect(self, error: StoreError) -> None:
        is_news = self.problem is None
        self.problem = f"{self._store.place} cannot be used ({error})"
        self._connected = False
        self.degraded = self._store.remote or self._replica.position is not None
        self._replica.do_without_store()
        if is_news and _time() > self._warned_at + WARN_EVERY:
            self._warned, self._warned_at = True, _time()
            if self._store.remote:
                log.warning("%s is unavailable (%s). Serving from local state.", self._store.place, error)
            else:
                log.warning("%s. State is kept in memory: it is not shared, and is lost at exit.", self.problem)


def _time() -> float:
    return asyncio.get_running_loop().time()


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    if not event.is_set():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await event.wait()
    return event.is_set()
