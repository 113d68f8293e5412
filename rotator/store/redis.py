"""Keeps state in Redis, where replicas on any number of machines share it."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable
from importlib.resources import files
from itertools import islice
from typing import Any, TypeVar

import orjson
from redis import RedisError, ResponseError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import OutOfMemoryError

from rotator.clock import uptime
from rotator.errors import ConfigError
from rotator.store.base import (
    EXPIRED_REPORT_SECONDS,
    MAX_FEED_ENTRIES,
    OWNER_SECONDS,
    RECEIPT_SECONDS,
    RESERVATION_SECONDS,
    USAGE_DAYS,
    Commit,
    CommitResult,
    Counts,
    Decision,
    Level,
    Position,
    Posted,
    Reservation,
    Store,
    StoreError,
    has_missed_entries,
    within,
)
from rotator.store.changes import Bucket, Entry, decode_entries
from rotator.store.redis_usage import HASHES, rows_of_day
from rotator.usage.totals import MAX_USAGE_ROWS, OTHER, Totals, UsageRow

log = logging.getLogger("rotator")
T = TypeVar("T")

PREFIX = "rotator:v1:"
MAX_CONNECTIONS = 64
CONNECT_WAIT = 6.0  # seconds for a first connection, before the round-trip time is known
ROUND_TRIPS = 6  # how many one command may take, since it may have to connect, shake hands and log in again
SECONDS_PER_CHANGE = 0.0002  # added to the timeout, since a batch after a long outage is large
SECONDS_PER_RECORD = 0.001  # added for each record of history, which may have to cross a slow link
BACKGROUND_TIMEOUT_FACTOR = 3  # multiplies the timeout of a command that is not sent for a request

_HISTORY = PREFIX + "history:v1"
_SCRIPT_PARTS = ("prelude", "windows", "usage", "commit")


def connect(url: str, timeout: float) -> "RedisStore":
    return RedisStore(new_client(url), timeout)


def new_client(url: str, reconnects: int = 0) -> Redis:
    try:
        pool = BlockingConnectionPool.from_url(
            url,
            max_connections=MAX_CONNECTIONS,
            protocol=2,  # RESP2 has a shorter handshake than RESP3
            retry=Retry(NoBackoff(), reconnects),
            socket_timeout=None,
            socket_connect_timeout=CONNECT_WAIT,
        )
    except ValueError:
        raise ConfigError("REDIS_URL: is not a valid Redis URL.") from None
    return Redis.from_pool(pool)


class RedisStore(Store):
    """A store in Redis. A commit is one run of the script in lua/, and every other operation uses plain commands.

    A command's timeout is the configured one plus a few round trips, as recently measured. So a distant Redis gets the
    time that it needs, while a nearby one that freezes is soon detected.
    """

    kind = "redis"
    remote = True
    # Hosted Redis is billed by the command. With these values, an idle process sends one every 12 to 15 s.
    poll_every = 15
    report_life = 56

    def __init__(self, client: Redis, timeout: float) -> None:
        self._redis: Any = client
        options = client.connection_pool.connection_kwargs
        address = options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
        self.place = f"Redis at {address}"
        # Redis shares channels between databases. The number in the name keeps separate deployments apart.
        self._channel = f"{PREFIX}facts:{options.get('db', 0)}"
        self._timeout = timeout
        self._round_trips: deque[float] = deque([0.0], maxlen=16)
        parts = [(files(__package__) / "lua" / f"{name}.lua").read_text() for name in _SCRIPT_PARTS]
        self._script = self._redis.register_script("".join(parts))

    async def open(self) -> Counts:
        wait = max(CONNECT_WAIT, self._timeout)
        await self._within(wait, self._redis.connection_pool.disconnect(inuse_connections=False))
        await self._within(wait, self._redis.script_load(self._script.script))
        began = uptime()
        await self._within(wait, self._redis.exists(PREFIX + "epoch"))
        self._round_trips.clear()
        self._round_trips.append(uptime() - began)
        return Counts()

    async def aclose(self) -> None:
        with contextlib.suppress(StoreError):
            await self._ask(self._redis.aclose())

    async def commit(self, batch: Commit) -> CommitResult:
        changes = batch.changes
        size = len(changes.entries) + len(changes.spent) + len(changes.usage) + len(changes.owners)
        size += len(changes.floors) + len(changes.reserved) + len(batch.floors) + len(batch.calls)
        extra = size * SECONDS_PER_CHANGE + sum(segment.size for segment in changes.history) * SECONDS_PER_RECORD
        running = self._script(args=[PREFIX, self._encode(batch), *(segment.text for segment in changes.history)])
        answer = await self._ask(running, urgent=bool(batch.calls), extra=extra)
        now, epoch, told, unread, decisions, restored, is_full = answer
        position, since = Position(epoch.decode(), told), batch.since
        complete = since and not has_missed_entries(since, position) and len(unread) == told - since.told
        return CommitResult(
            now=float(now),
            position=position,
            feed=decode_entries(unread) if complete else None,
            decisions=[Decision(bool(granted), [Level(*level) for level in levels]) for granted, levels in decisions],
            restored=restored,
            is_full=bool(is_full),
        )

    async def position(self) -> Position:
        epoch, told = await self._ask(self._redis.mget(PREFIX + "epoch", PREFIX + "news:count"))
        return Position((epoch or b"").decode(), int(told or 0))

    async def entries(self) -> list[Entry]:
        entries, cursor = [], 0
        while True:
            cursor, page = await self._ask(self._redis.hscan(PREFIX + "facts", cursor, count=2000))
            entries += decode_entries(page.values())
            if cursor == 0:
                return entries

    async def listen(self) -> AsyncIterator[list[Entry]]:
        try:
            async with self._redis.pubsub() as feed:
                await self._within(CONNECT_WAIT, feed.subscribe(self._channel))
                async for message in feed.listen():
                    if message["type"] == "subscribe":
                        yield []
                    elif message["type"] == "message" and (entries := decode_entries([message["data"]])):
                        yield entries
        except ResponseError as error:
            log.warning(
                "%s refuses the channel %s (%s). Limits hold, but cooldowns spread more slowly. "
                "Give this user the rights &rotator:v1:* +subscribe +publish, then restart.",
                self.place,
                self._channel,
                error,
            )
        except (RedisError, OSError) as error:
            raise StoreError(str(error)) from error

    async def owners(self, references: list[str]) -> dict[str, str]:
        texts = await self._ask(self._redis.mget([f"{PREFIX}owner:{name}" for name in references]), urgent=True)
        return {name: text.decode() for name, text in zip(references, texts, strict=True) if text}

    async def usage(self, days: range) -> dict[UsageRow, Totals]:
        reading = self._redis.pipeline(transaction=False)
        for day in days:
            for name in HASHES:
                reading.hgetall(f"{PREFIX}{name}:{day}")
        hashes = iter(await self._ask(reading.execute(), extra=len(days) * 0.04))
        rows: dict[UsageRow, Totals] = {}
        for day in days:
            rows |= rows_of_day(day, *islice(hashes, len(HASHES)))
            await asyncio.sleep(0)
        return rows

    async def last_segment(self) -> int:
        return max(map(int, await self._ask(self._redis.zrevrange(_HISTORY, 0, 0))), default=0)

    async def segments(self, numbers: range) -> dict[int, bytes]:
        kept = list(map(int, await self._ask(self._redis.zrangebyscore(_HISTORY, numbers.start, numbers.stop - 1))))
        if not kept:
            return {}
        reading = self._redis.mget([f"{_HISTORY}:{number}" for number in kept])
        texts = await self._ask(reading, extra=len(numbers) * SECONDS_PER_RECORD)
        return {number: text for number, text in zip(kept, texts, strict=True) if text}

    async def post_report(self, writer: str, posted: Posted) -> None:
        async def post() -> None:
            with contextlib.suppress(OutOfMemoryError):  # limits still hold, and the next commit makes room
                await self._redis.hset(PREFIX + "reports", writer, orjson.dumps([posted.until, posted.report]))

        await self._ask(post())

    async def reports(self, now: float) -> dict[str, Posted]:
        posts, kept = await self._ask(self._redis.hgetall(PREFIX + "reports")), {}
        for writer, text in posts.items():
            with contextlib.suppress(ValueError, TypeError):
                until, report = orjson.loads(text)
                if until + EXPIRED_REPORT_SECONDS > now:
                    kept[writer.decode()] = Posted(report, until)
        if expired := [writer for writer in posts if writer.decode() not in kept]:
            await self._ask(self._redis.hdel(PREFIX + "reports", *expired))
        return kept

    def _encode(self, batch: Commit) -> bytes:
        changes, since = batch.changes, batch.since or Position("", 0)
        message = {
            "writer": batch.writer,
            "serial": batch.serial,
            "now": batch.now,
            "not_before": batch.earliest_time,
            "epoch": since.epoch,
            "told": since.told,
            "entries": [_entry_for_lua(entry) for entry in changes.entries.values()],
            "usage": [row._asdict() | {"totals": list(totals)} for row, totals in changes.usage.items()],
            "history": [{"size": segment.size, "ended": segment.ended} for segment in changes.history],
            "owners": changes.owners,
            "spent": _buckets_for_lua(changes.spent),
            "earlier": _buckets_for_lua(changes.floors),
            "reserved": [reserved._asdict() | {"window": name} for name, reserved in changes.reserved.items()],
            "reservation_seconds": RESERVATION_SECONDS,
            "floors": _buckets_for_lua(batch.floors),
            "calls": [[*map(_reservation_for_lua, reservations)] for reservations in batch.calls],
            "channel": self._channel,
            "most_news": MAX_FEED_ENTRIES,
            "most_rows": MAX_USAGE_ROWS,
            "other": OTHER,
            "history_requests": batch.retention.requests,
            "history_seconds": batch.retention.seconds,
            "usage_days": USAGE_DAYS,
            "owner_seconds": OWNER_SECONDS,
            "receipt_seconds": RECEIPT_SECONDS,
        }
        return orjson.dumps(message)

    async def _ask(self, command: Awaitable[T], *, urgent: bool = False, extra: float = 0) -> T:
        timeout = self._timeout if urgent else BACKGROUND_TIMEOUT_FACTOR * self._timeout
        began = uptime()
        # The shortest recent time is the network's round trip. Longer ones include our own event loop's delays.
        answer = await self._within(timeout + ROUND_TRIPS * min(self._round_trips) + extra, command)
        self._round_trips.append(uptime() - began)
        return answer

    @staticmethod
    async def _within(seconds: float, command: Awaitable[T]) -> T:
        try:
            return await within(seconds, command)
        except (RedisError, OSError) as error:
            raise StoreError(str(error).rstrip(".") or type(error).__name__) from error


def _entry_for_lua(entry: Entry) -> dict[str, Any]:
    """Returns the entry with its text, which the script stores as it is: Lua's JSON would round the times in it."""
    return {"name": entry.name, "rank": entry.version, "expires": entry.expires, "text": entry.encode().decode()}


def _reservation_for_lua(reservation: Reservation) -> dict[str, Any]:
    """Returns the reservation's fields, without any that is None: Lua decodes JSON null as a true value."""
    return {name: value for name, value in reservation._asdict().items() if value is not None}


def _buckets_for_lua(amounts: dict[Bucket, int]) -> list[dict[str, Any]]:
    return [bucket._asdict() | {"amount": amount} for bucket, amount in amounts.items()]
