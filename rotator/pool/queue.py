"""Queues the requests that wait for a key. Clients take turns, and each client's requests keep their order.

The queue never polls, and never wakes all its waiters. A client's requests that would get the same answer from the pool
form one line, and only the head of each line is offered a key.
"""

import asyncio
import bisect
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from math import inf

from rotator.clock import Clock
from rotator.failures.demand import Barred, Demand, Unavailable
from rotator.failures.policy import Option
from rotator.pool.lease import Lease
from rotator.pool.upstream import Candidate


@dataclass(slots=True, eq=False)
class Waiter:
    """A request that waits in the queues of all its candidates at once."""

    ticket: tuple[float, int]  # the lowest goes first
    deadline: float
    future: "asyncio.Future[Lease | None]"
    queues_left: int  # the number of queues in which a key may still become free in time
    displaced: bool = False  # rejected because too many requests wait, and its client had the most

    def give_up_one(self) -> None:
        self.queues_left -= 1
        if not self.queues_left:
            self.resolve(None)

    def resolve(self, lease: Lease | None) -> None:
        if not self.future.done():
            self.future.set_result(lease)


@dataclass(slots=True, eq=False)
class Place:
    """A waiter's place in one queue."""

    waiter: Waiter
    option: Option[Candidate]
    unavailable: Unavailable | None = None  # the pool's last answer
    overtaken: int = 0  # tokens that other clients have sent ahead of it while it waited for room

    @property
    def ticket(self) -> tuple[float, int]:
        return self.waiter.ticket

    @property
    def demand(self) -> Demand:
        return self.option.view.demand

    @property
    def line(self) -> Hashable:
        """The key of its line: what it shares with the requests that would get the same answer from the pool."""
        demand, keys = self.demand, self.option.keys
        kind = demand.tokens.bit_length(), demand.tier, demand.features
        return kind, demand.required, keys.excluded, keys.may_probe, keys.last_resort


class WaitQueue:
    """The requests that wait for one target."""

    def __init__(self, clock: Clock, offer: Callable[[Option[Candidate], float], Lease | Unavailable]) -> None:
        self._clock, self._offer = clock, offer
        self._clients: OrderedDict[str, dict[Hashable, list[Place]]] = OrderedDict()  # in order of turn
        self._timer: asyncio.TimerHandle | None = None
        self.has_unparked_keys = False  # a key blocks some waiters but not every call, so it is not parked

    def __bool__(self) -> bool:
        return bool(self._clients)

    def first(self) -> Place:
        return next(self._heads())

    def join(self, place: Place) -> None:
        line = self._clients.setdefault(place.demand.client, {}).setdefault(place.line, [])
        bisect.insort(line, place, key=lambda place: place.ticket)

    def leave(self, place: Place) -> None:
        """Takes a place out of the queue. Leaving twice is harmless."""
        lines = self._clients.get(place.demand.client, {})
        line = lines.get(place.line, [])
        position = bisect.bisect_left(line, place.ticket, key=lambda place: place.ticket)
        if position < len(line) and line[position] is place:
            del line[position]
            if not line:
                del lines[place.line]
            if not lines:
                del self._clients[place.demand.client]

    def dispatch(self) -> None:
        """Grants leases while it can, drops the waiters that cannot be served in time, and sets one timer."""
        now, wake_at = self._clock.now(), None
        while wake_at is None:
            wake_at = self._advance(now)
        if self._timer:
            self._timer.cancel()
        if wake_at < inf:
            self._timer = asyncio.get_running_loop().call_later(max(wake_at - now, 0.001), self.dispatch)

    def _heads(self) -> Iterator[Place]:
        for lines in self._clients.values():
            yield from sorted((line[0] for line in lines.values()), key=lambda place: place.ticket)

    def _advance(self, now: float) -> float | None:
        """Serves or drops one waiter and returns None. If it can do neither, it returns when to try again."""
        wake_at, self.has_unparked_keys = inf, False
        too_large: dict[str, Place] = {}  # by client
        for place in self._heads():
            waiter, demand = place.waiter, place.demand
            if waiter.future.done():
                self.leave(place)
                return None
            if demand.client in too_large:
                continue
            found = self._offer(place.option, now)
            if isinstance(found, Lease):
                self._clients.move_to_end(demand.client)
                for passed in too_large.values():
                    passed.overtaken += demand.tokens
                waiter.resolve(found)
                self.leave(place)
                return None
            place.unavailable = found
            if found.outlasts(waiter.deadline):
                waiter.give_up_one()
                self.leave(place)
                return None
            wake_at = min(wake_at, found.until, found.probe_at)
            self.has_unparked_keys |= found.barred is not Barred.EVERYONE
            # Other clients may overtake a request that is too large, until they have sent as many tokens as it needs.
            if found.barred is Barred.THIS_CLIENT or (
                found.barred is Barred.AS_LARGE and place.overtaken < demand.tokens
            ):
                too_large[demand.client] = place
            elif found.barred is not Barred.ONLY_THIS:
                break
        return wake_at
