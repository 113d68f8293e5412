"""State in Redis, shared by replicas. When Redis fails, requests go on from local state."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Any, TypeVar

import orjson
from redis import RedisError
from redis.asyncio import Redis
from redis.asyncio.client import PubSub
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from yarl import URL

from rotator.errors import ConfigError
from rotator.limits.windows import Debit, is_daily
from rotator.pool.journal import MOST_USAGE_ROWS, Changes
from rotator.pool.state import State
from rotator.store.base import FORMAT_VERSION, USAGE_DAYS, Store, UsageRows, add_usage

log = logging.getLogger("rotator")
T = TypeVar("T")

PREFIX = f"rotator:v{FORMAT_VERSION}:"
SNAPSHOT_EVERY = 30  # seconds; pub/sub can lose a message
OWNER_SECONDS = 7 * 86400
REPORT_SECONDS = 6
MOST_CONFIRMATIONS = 256
FAULTS = (RedisError, OSError)  # TimeoutError is an OSError


class RedisStore(Store):
    kind = "redis"

    def __init__(self, state: State, freed: Callable[[], None], url: str, timeout: float) -> None:
        super().__init__(state)
        self._freed = freed
        try:
            self._redis: Any = Redis.from_url(url, retry=Retry(NoBackoff(), 0), socket_timeout=None, max_connections=16)
        except ValueError:
            raise ConfigError("REDIS_URL: is not a valid Redis URL.") from None
        self.place = f"Redis at {URL(url).host_port_subcomponent or URL(url).path}"
        # Channels ignore the database number, and two databases are two deployments.
        self._channel = f"{PREFIX}facts:{self._redis.connection_pool.connection_kwargs.get('db', 0)}"
        self._timeout, self._patience = timeout, max(5 * timeout, 1.0)
        lua = {name: (files(__package__) / f"{name}.lua").read_text() for name in ("windows", "confirm", "sync")}
        self._confirm = self._redis.register_script(lua["windows"] + lua["confirm"])
        self._sync = self._redis.register_script(lua["windows"] + lua["sync"])
        self._writer, self._serial, self._epoch = secrets.token_hex(8), 0, b""
        self._unacknowledged: Changes | None = None
        self._flushing = asyncio.Lock()
        self._asking: list[tuple[list[Debit], asyncio.Future[bool]]] = []
        self._asked = asyncio.Event()
        self._tried = asyncio.Event()

    async def start(self) -> None:
        self._tasks = [asyncio.create_task(self._stay_connected()), asyncio.create_task(self._keep_confirming())]
        await self._tried.wait()

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks, timeout=self._patience)
        with contextlib.suppress(*FAULTS):
            if not self.degraded:
                await self._flush()
                await self._flush()
                await self._within(self._redis.hdel(PREFIX + "reports", self._writer), self._timeout)
            await self._within(self._redis.aclose(), self._patience)

    async def confirm(self, debits: list[Debit]) -> bool:
        if self.degraded:
            return await super().confirm(debits)
        future = asyncio.get_running_loop().create_future()
        self._asking.append((debits, future))
        self._asked.set()
        return bool(await future)

    async def owner(self, references: list[str]) -> str | None:
        # The second look is for a follow-up that overtook the issuing replica's write.
        for delay in (0, 0.05):
            if (key := await super().owner(references)) or self.degraded:
                return key
            await asyncio.sleep(delay)
            names = [f"{PREFIX}owner:{name}" for name in references]
            if found := next(filter(None, await self._optional(self._redis.mget(names)) or []), None):
                return str(found.decode())
        return None

    async def usage(self, days: range) -> UsageRows:
        rows: UsageRows = {}
        async with self._flushing:
            reading = self._redis.pipeline(transaction=False)
            for day in days:
                reading.hgetall(f"{PREFIX}usage:{day}")
            for fields in [] if self.degraded else await self._optional(reading.execute()) or []:
                for field, amount in fields.items():
                    column, client, model = field.decode().split("|", 2)
                    rows.setdefault((client, model), [0, 0, 0, 0])[int(column) - 1] += int(amount)
            for (day, client, model), counts in self._state.journal.changes.usage.items():
                if day in days:
                    add_usage(rows, (client, model), counts)
        return rows

    async def exchange(self, report: dict[str, Any]) -> list[dict[str, Any]]:
        if self.degraded:
            return [report]
        name, now = PREFIX + "reports", self._state.now()
        posting = self._redis.pipeline(transaction=False)
        posting.hset(name, self._writer, orjson.dumps([now, report])).expire(name, 60).hgetall(name)
        if not (answers := await self._optional(posting.execute())):
            return [report]
        posts = {writer: orjson.loads(post) for writer, post in answers[-1].items()}
        if gone := [writer for writer, (at, _) in posts.items() if at < now - REPORT_SECONDS]:
            await self._optional(self._redis.hdel(name, *gone))
        return [post for writer, (_, post) in posts.items() if writer not in gone]

    async def _stay_connected(self) -> None:
        while True:
            try:
                async with self._redis.pubsub(ignore_subscribe_messages=True) as feed:
                    await self._within(feed.subscribe(self._channel), self._patience)
                    await self._catch_up()
                    if self.degraded:
                        log.warning("%s is back.", self.place)
                    self.degraded = False
                    self._tried.set()
                    async with asyncio.TaskGroup() as group:
                        group.create_task(self._listen(feed))
                        group.create_task(self._keep_flushing())
            except* Exception as errors:
                self._degrade(errors.exceptions[0])
            self._tried.set()
            await asyncio.sleep(0.5)

    async def _listen(self, feed: PubSub) -> None:
        async for message in feed.listen():
            self._take_in(message["data"])

    async def _keep_flushing(self) -> None:
        snapshot_at = time.monotonic() + SNAPSHOT_EVERY
        while not self.degraded:
            await self._pause(0.5)
            epoch = self._epoch
            await self._flush()
            if epoch != self._epoch:
                await self._catch_up()
            elif time.monotonic() > snapshot_at:
                await self._load_snapshot()
                snapshot_at = time.monotonic() + SNAPSHOT_EVERY
            await asyncio.sleep(0.01)
        raise ConnectionError

    async def _catch_up(self) -> None:
        """Learn what was missed, and only then give back what Redis may have lost: a reset must win."""
        await self._load_snapshot()
        for fact in self._state.cooldowns.facts(self._state.now()):
            self._state.journal.share(fact)
        for name, window in self._state.windows.by_name.items():
            if is_daily(name) and window.buckets:
                self._state.journal.spend(name, max(window.buckets), 0)  # goes out with the day's count
        await self._flush()
        await self._flush()

    async def _load_snapshot(self) -> None:
        cursor = None
        while cursor != 0:
            cursor, facts = await self._within(
                self._redis.hscan(PREFIX + "facts", cursor or 0, count=500), self._patience
            )
            for text in facts.values():
                self._take_in(text)

    def _take_in(self, text: bytes) -> None:
        # A fact from a later release, or someone else's message, must not take the link down.
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if self._state.apply(orjson.loads(text)):
                self._freed()

    async def _flush(self) -> None:
        async with self._flushing:
            if self._unacknowledged is None:
                self._unacknowledged = self._state.journal.take()
                self._serial += 1
            changes = self._unacknowledged
            message = {
                "writer": self._writer,
                "serial": self._serial,
                "channel": self._channel,
                "most_rows": MOST_USAGE_ROWS,
                "usage_days": USAGE_DAYS,
                "owner_seconds": OWNER_SECONDS,
                "dropped": changes.dropped,
                "facts": [orjson.dumps(fact).decode() for fact in changes.facts.values()],
                "spent": [[*name, amount, self._day_count(*name)] for name, amount in changes.spent.items()],
                "usage": [[*name, counts] for name, counts in changes.usage.items()],
                "owners": list(changes.owners.items()),
            }
            before = self._state.now()
            answer = await self._within(self._sync(args=[PREFIX, orjson.dumps(message)]), self._patience)
            self._unacknowledged, self._epoch = None, answer[2]
            # Redis read its clock between our two readings. If that cannot be, ours is off.
            theirs, after = int(answer[0]) + int(answer[1]) / 1e6, self._state.now()
            if not before - 0.05 < theirs < after + 0.05:
                self._state.clock.offset += theirs - (before + after) / 2

    def _day_count(self, window: str, expiry: int) -> int:
        """Sent along in case Redis has lost it."""
        held = self._state.windows.by_name.get(window)
        return held.buckets.get(expiry, 0) if held and is_daily(window) else 0

    def _question(self, debit: Debit) -> list[Any]:
        name = debit.limit.window
        confirmed = debit.limit.zone and min(self._day_count(name, debit.expiry), self._state.windows.get(name).shared)
        return [name, debit.limit.amount, debit.amount, debit.expiry, confirmed or 0]

    async def _keep_confirming(self) -> None:
        """Calls that ask while one round trip is under way share the next."""
        while await self._asked.wait():
            batch = [(debits, future) for debits, future in self._asking[:MOST_CONFIRMATIONS] if not future.done()]
            del self._asking[:MOST_CONFIRMATIONS]
            if not self._asking:
                self._asked.clear()
            answers: list[Any] = [None] * len(batch)
            if batch and not self.degraded:
                calls = orjson.dumps([list(map(self._question, debits)) for debits, _ in batch])
                if text := await self._optional(self._confirm(args=[PREFIX, calls])):
                    answers = orjson.loads(text)
            for (debits, future), answer in zip(batch, answers, strict=True):
                granted = self._note(debits, answer) if answer else await Store.confirm(self, debits)
                if not future.done():
                    future.set_result(granted)

    def _note(self, debits: list[Debit], answer: list[float]) -> bool:
        windows, granted = self._state.windows, answer[0] == 1
        if not granted:
            self._state.refund(debits)
        for debit, total, first in zip(debits, answer[1::2], answer[2::2], strict=True):
            window = windows.get(debit.limit.window)
            window.shared, window.shared_until = int(total), max(first, self._state.now() + 0.05)
            if debit.limit.zone and first in (0, debit.expiry):
                windows.raise_to(debit.limit.window, debit.expiry, int(total))
        return granted

    async def _optional(self, command: Awaitable[T]) -> T | None:
        try:
            return await self._within(command, self._timeout)
        except FAULTS as error:
            self._degrade(error)
            return None

    @staticmethod
    async def _within(command: Awaitable[T], seconds: float) -> T:
        """The time limit runs in parts, so that a stall of our own loop is not blamed on Redis."""
        task = asyncio.ensure_future(command)
        try:
            for _ in range(4):
                if (await asyncio.wait([task], timeout=seconds / 4))[0]:
                    return task.result()
            raise TimeoutError("no answer in time")
        finally:
            task.cancel()

    def _degrade(self, error: BaseException) -> None:
        if not self.degraded:
            log.warning("%s is unavailable (%s). Serving from local state.", self.place, error or type(error).__name__)
        self.degraded = True
        self._urgent.set()
