"""State in Redis, shared by replicas on any number of machines, those of the first release among them."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Iterable
from importlib.resources import files
from typing import Any, TypeVar

import orjson
from redis import RedisError, ResponseError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from rotator.clock import SLEW, carried_on, uptime
from rotator.errors import ConfigError
from rotator.replication.journal import Bucket, Fact
from rotator.store.base import (
    MAX_FEED_ENTRIES,
    OWNER_SECONDS,
    RECEIPT_SECONDS,
    REPORT_AFTERLIFE,
    USAGE_DAYS,
    Commit,
    CommitResult,
    Counts,
    Decision,
    Level,
    Position,
    Posted,
    Store,
    StoreError,
    has_missed_news,
    within,
)
from rotator.store.redis_usage import rows_of_day
from rotator.usage.totals import MAX_USAGE_ROWS, OTHER, Totals, UsageRow

log = logging.getLogger("rotator")
T = TypeVar("T")

PREFIX = "rotator:v1:"
MAX_CONNECTIONS = 64
CONNECT_WAIT = 6.0  # seconds for a first connection, before the distance is known
ROUND_TRIPS = 6  # that one command may take, since it may have to connect, shake hands and log in again
SECONDS_PER_CHANGE = 0.0002  # a batch after a long outage is large
SECONDS_PER_RECORD = 0.001  # of the history, which may have to cross a slow link
BACKGROUND_PATIENCE = 3  # times the timeout, when no request has asked for the command
# A report is stored as [time, report], and stands until this long after that time.
REPORT_GRACE = 6

_HISTORY = PREFIX + "history:v1"
_SCRIPT_PARTS = ("clock", "windows", "usage", "commit")


def connect(url: str, timeout: float) -> "RedisStore":
    try:
        pool = BlockingConnectionPool.from_url(
            url,
            max_connections=MAX_CONNECTIONS,
            protocol=2,  # its handshake is the shorter
            retry=Retry(NoBackoff(), 0),
            socket_timeout=None,
            socket_connect_timeout=CONNECT_WAIT,
        )
    except ValueError:
        raise ConfigError("REDIS_URL: is not a valid Redis URL.") from None
    return RedisStore(Redis.from_pool(pool), timeout)


class RedisStore(Store):
    """A batch is one run of the script in lua/. Every other operation is a plain command.

    The wait for a command is the configured timeout plus a few round trips, as lately measured. So a
    distant Redis is given the time that it needs, while a near one that freezes is soon given up on.
    """

    kind = "redis"
    remote = True
    # Rented Redis is paid for by the command. With these, an idle process sends one every 12 to 15 s.
    poll_every = 15
    report_life = 56

    def __init__(self, client: Redis, timeout: float) -> None:
        self._redis: Any = client
        options = client.connection_pool.connection_kwargs
        address = options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
        self.place = f"Redis at {address}"
        # Channels ignore the database number, and two databases are two deployments.
        self._channel = f"{PREFIX}facts:{options.get('db', 0)}"
        self._timeout = timeout
        self._round_trips: deque[float] = deque([0.0], maxlen=16)
        self._last_time: tuple[float, float] | None = None  # Redis's, and our uptime when we heard it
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
        size = len(changes.facts) + len(changes.spent) + len(changes.usage) + len(changes.owners)
        size += len(batch.floors) + len(batch.calls)
        extra = size * SECONDS_PER_CHANGE + sum(segment.size for segment in changes.history) * SECONDS_PER_RECORD
        running = self._script(args=[PREFIX, self._encode(batch), *(segment.text for segment in changes.history)])
        answer = await self._ask(running, urgent=bool(batch.calls), extra=extra)
        now, epoch, told, unread, rulings = answer
        self._last_time = float(now), uptime()
        position, since = Position(epoch.decode(), told), batch.since
        complete = since and not has_missed_news(since, position) and len(unread) == told - since.told
        return CommitResult(
            now=float(now),
            position=position,
            news=_facts(unread) if complete else None,
            rulings=[Decision(bool(granted), [Level(*level) for level in levels]) for granted, levels in rulings],
        )

    async def position(self) -> Position:
        epoch, told = await self._ask(self._redis.mget(PREFIX + "epoch", PREFIX + "news:count"))
        return Position((epoch or b"").decode(), int(told or 0))

    async def facts(self) -> list[Fact]:
        facts, cursor = [], 0
        while True:
            cursor, page = await self._ask(self._redis.hscan(PREFIX + "facts", cursor, count=2000))
            facts += _facts(page.values())
            if cursor == 0:
                return facts

    async def listen(self) -> AsyncIterator[list[Fact]]:
        try:
            async with self._redis.pubsub() as feed:
                await self._within(CONNECT_WAIT, feed.subscribe(self._channel))
                async for message in feed.listen():
                    if message["type"] == "subscribe":
                        yield []
                    elif message["type"] == "message" and (facts := _facts([message["data"]])):
                        yield facts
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
        for day in days:  # in this order, a commit that lands between the two is not counted twice
            reading.hgetall(f"{PREFIX}usage:{day}").hgetall(f"{PREFIX}totals:v1:{day}")
        hashes = await self._ask(reading.execute(), extra=len(days) * 0.04)
        rows: dict[UsageRow, Totals] = {}
        for day, by_model, by_key in zip(days, hashes[::2], hashes[1::2], strict=True):
            rows |= rows_of_day(day, by_model, by_key)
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
        text = orjson.dumps([posted.until - REPORT_GRACE, posted.report])
        await self._ask(self._redis.hset(PREFIX + "reports", writer, text))

    async def reports(self, now: float) -> dict[str, Posted]:
        posts, kept = await self._ask(self._redis.hgetall(PREFIX + "reports")), {}
        for writer, text in posts.items():
            with contextlib.suppress(ValueError, TypeError):
                time, report = orjson.loads(text)
                if time + REPORT_GRACE + REPORT_AFTERLIFE > now:
                    kept[writer.decode()] = Posted(report, time + REPORT_GRACE)
        if expired := [writer for writer in posts if writer.decode() not in kept]:
            await self._ask(self._redis.hdel(PREFIX + "reports", *expired))
        return kept

    def _encode(self, batch: Commit) -> bytes:
        changes, since = batch.changes, batch.since or Position("", 0)
        message = {
            "writer": batch.writer,
            "serial": batch.serial,
            "not_before": self._earliest_time(),
            "epoch": since.epoch,
            "told": since.told,
            "dropped": changes.dropped,
            "facts": [_fact_for_lua(fact) for fact in changes.facts.values()],
            "usage": [row._asdict() | {"totals": list(totals)} for row, totals in changes.usage.items()],
            "history": [{"size": segment.size, "ended": segment.ended} for segment in changes.history],
            "owners": changes.owners,
            "spent": _buckets_for_lua(changes.spent),
            "floors": _buckets_for_lua(batch.floors),
            "calls": [[claim._asdict() for claim in claims] for claims in batch.calls],
            "channel": self._channel,
            "slew": SLEW,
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

    def _earliest_time(self) -> float:
        """What Redis's time must have reached, whatever has been done to its clock or ours."""
        if self._last_time is None:
            return 0
        time, heard_at = self._last_time
        return carried_on(time, uptime() - heard_at)

    async def _ask(self, command: Awaitable[T], *, urgent: bool = False, extra: float = 0) -> T:
        timeout = self._timeout if urgent else BACKGROUND_PATIENCE * self._timeout
        began = uptime()
        # The least of the recent times is the distance. The others include our own loop's delays.
        answer = await self._within(timeout + ROUND_TRIPS * min(self._round_trips) + extra, command)
        self._round_trips.append(uptime() - began)
        return answer

    @staticmethod
    async def _within(seconds: float, command: Awaitable[T]) -> T:
        try:
            return await within(seconds, command)
        except (RedisError, OSError) as error:
            raise StoreError(str(error).rstrip(".") or type(error).__name__) from error


def _fact_for_lua(fact: Fact) -> dict[str, Any]:
    """The script stores the text as it is, since Lua's JSON would round the times in it."""
    return {"name": fact["name"], "rank": fact["rank"], "expires": fact["expires"], "text": orjson.dumps(fact).decode()}


def _buckets_for_lua(amounts: dict[Bucket, int]) -> list[dict[str, Any]]:
    return [bucket._asdict() | {"amount": amount} for bucket, amount in amounts.items()]


def _facts(texts: Iterable[bytes]) -> list[Fact]:
    """Anyone may publish on a channel, so what is not JSON is passed over."""
    facts = []
    for text in texts:
        with contextlib.suppress(ValueError):
            facts.append(orjson.loads(text))
    return facts
