"""Caches replies, each encrypted with a key derived from its request. Concurrent identical requests share a call."""

import asyncio
from typing import NamedTuple

from rotator.cache.entry import REPLY_SPACE, Cached
from rotator.cache.tiers import Tiers
from rotator.clock import Clock
from rotator.encryption import Cipher
from rotator.errors import RotatorError
from rotator.tasks import Supervisor

MAX_REPLY_BYTES = 16 * 2**20
SAVE_WITHIN = 5.0  # seconds, at shutdown


class CachedReply(NamedTuple):
    """A whole reply, or all the events of a stream, in its caller's dialect."""

    target: str
    content: bytes
    made: float


class Flight:
    """A request in progress, whose result identical requests wait for."""

    def __init__(self, client: str) -> None:
        self.client, self.ended = client, asyncio.Event()
        self.reply: CachedReply | None = None
        # If both are None at the end, the caller left or the reply was incomplete.
        self.error: RotatorError | None = None


class ReplyCache:
    """Finds and keeps replies, and tracks the requests that are under way. No caller waits for a write."""

    def __init__(self, tiers: Tiers, clock: Clock) -> None:
        self._tiers, self._clock = tiers, clock
        self.flights: dict[bytes, Flight] = {}  # by the cipher's name, until the reply can be found in the tiers
        self._tasks = Supervisor()
        self._saving: set[asyncio.Task[None]] = set()

    async def find(self, cipher: Cipher, max_age: float) -> CachedReply | None:
        if (flight := self.flights.get(cipher.name)) and flight.reply:  # it is being saved
            return self.if_fresh(flight.reply, max_age)
        await self._tiers.follow_other_processes()
        digest, now = REPLY_SPACE + cipher.name, self._clock.now()
        cached = self._tiers.memory.get(digest, now)
        is_fresh = cached is not None and now - cached.sent <= max_age
        if not is_fresh and (disk := self._tiers.disk) and (cached := (await disk.get([digest])).get(digest)):
            self._tiers.memory.put(digest, cached, now)
        if (
            not cached
            or now - cached.sent > max_age
            or not (text := await asyncio.to_thread(cipher.decrypt, cached.vector))
        ):
            return None
        target, _, content = text.partition(b"\n")
        return CachedReply(target.decode(), content, cached.sent)

    def if_fresh(self, reply: CachedReply, max_age: float) -> CachedReply | None:
        """Returns the reply, or None if it is more than `max_age` seconds old."""
        return reply if self._clock.now() - reply.made <= max_age else None

    def begin_flight(self, cipher: Cipher, client: str) -> Flight:
        """Registers a request as in progress, so that identical ones can wait for it."""
        flight = self.flights[cipher.name] = Flight(client)
        return flight

    def end_flight(self, cipher: Cipher, flight: Flight) -> None:
        """Ends a flight, wakes its waiters, and caches its reply if it has one. A second call does nothing."""
        if flight.ended.is_set():
            return
        flight.ended.set()
        if flight.reply:
            task = self._tasks.run_once("cache a reply", self._save(cipher, flight, flight.reply))
            self._saving.add(task)
            task.add_done_callback(self._saving.discard)
        else:
            self._forget(cipher, flight)

    async def flush(self) -> None:
        """Waits, for up to SAVE_WITHIN, until every finished reply has been cached."""
        if self._saving:
            await asyncio.wait(self._saving, timeout=SAVE_WITHIN)

    async def aclose(self) -> None:
        await self.flush()
        await self._tasks.aclose()

    async def _save(self, cipher: Cipher, flight: Flight, reply: CachedReply) -> None:
        try:
            encrypted = await asyncio.to_thread(cipher.encrypt, b"%b\n%b" % (reply.target.encode(), reply.content))
            if self.flights.get(cipher.name) is flight:  # or else a later request has asked for a newer reply
                cached = Cached(encrypted, run=0, sent=reply.made)
                self._tiers.put(REPLY_SPACE + cipher.name, cached, self._clock.now())
        finally:
            self._forget(cipher, flight)

    def _forget(self, cipher: Cipher, flight: Flight) -> None:
        if self.flights.get(cipher.name) is flight:
            del self.flights[cipher.name]
