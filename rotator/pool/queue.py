"""Waiting for a key: clients take turns, and each client's requests keep their order.

Nothing polls, and nothing wakes everyone. Requests that would get the same answer from the pool stand in one
line, and only the head of each line is ever offered a key.
"""

import asyncio
import bisect
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from math import inf

from rotator.clock import Clock
from rotator.pool.demand import Barred, Demand
from rotator.pool.lease import Lease
from rotator.pool.upstream import Candidate


@dataclass(slots=True, eq=False)
class Waiter:
    """A request that waits in the queues of all its candidates at once."""

    deadline: float
    future: "asyncio.Future[Lease | None]"
    hopes: int  # the queues in which a key may still free in time
    displaced: bool = False  # by the request of a client that held fewer places

    def give_up_one(self) -> None:
        self.hopes -= 1
        if not self.hopes:
            self.resolve(None)

    def resolve(self, lease: Lease | None) -> None:
        if not self.future.done():
            self.future.set_result(lease)


@dataclass(slots=True, eq=False)
class Place:
    """A waiter's place in one queue."""

    waiter: Waiter
    candidate: Candidate
    overtaken: int = 0  # the tokens that other clients have sent while room was filling up for it

    @property
    def ticket(self) -> int:
        return self.candidate.demand.ticket


def _line_of(demand: Demand) -> Hashable:
    return demand.required, demand.excluded, demand.last_resort, demand.tokens.bit_length()


class WaitQueue:
    """The requests that wait for one target."""

    def __init__(self, clock: Clock, offer: Callable[[Candidate, float], Lease | None]) -> None:
        self._clock, self._offer = clock, offer
        self._clients: OrderedDict[str, dict[Hashable, list[Place]]] = OrderedDict()  # whose turn is next first
        self._timer: asyncio.TimerHandle | None = None

    def __bool__(self) -> bool:
        return bool(self._clients)

    def first(self) -> Place | None:
        return next(self._heads(), None)

    def finds_every_key_parked(self) -> bool:
        """Then only its timer, or a key that is unparked, can move it."""
        last_answer = first.candidate.unavailable if (first := self.first()) else None
        return last_answer is not None and last_answer.barred is Barred.EVERYONE

    def join(self, place: Place) -> None:
        demand = place.candidate.demand
        line = self._clients.setdefault(demand.client, {}).setdefault(_line_of(demand), [])
        bisect.insort(line, place, key=lambda place: place.ticket)

    def leave(self, place: Place) -> None:
        """Leaving twice is harmless."""
        demand = place.candidate.demand
        lines = self._clients.get(demand.client, {})
        line = lines.get(_line_of(demand), [])
        position = bisect.bisect_left(line, place.ticket, key=lambda place: place.ticket)
        if position < len(line) and line[position] is place:
            del line[position]
            if not line:
                del lines[_line_of(demand)]
            if not lines:
                del self._clients[demand.client]

    def dispatch(self) -> None:
        """Serve whoever can be served, turn away the hopeless, and set one timer."""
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
        """Take one waiter out of the queue, or else return when to look again."""
        wake_at = inf
        too_large: dict[str, Place] = {}  # by client
        for place in self._heads():
            waiter, candidate, demand = place.waiter, place.candidate, place.candidate.demand
            if waiter.future.done():
                self.leave(place)
                return None
            if demand.client in too_large:
                continue
            if lease := self._offer(candidate, now):
                self._clients.move_to_end(demand.client)
                for passed in too_large.values():
                    passed.overtaken += demand.tokens
                waiter.resolve(lease)
                self.leave(place)
                return None
            assert candidate.unavailable
            if candidate.unavailable.outlasts(waiter.deadline):
                waiter.give_up_one()
                self.leave(place)
                return None
            wake_at = min(wake_at, candidate.unavailable.until)
            if candidate.unavailable.barred is Barred.AS_LARGE and place.overtaken < demand.tokens:
                too_large[demand.client] = place  # other clients may pass it, until they have had as much
            elif candidate.unavailable.barred is not Barred.ONLY_THIS:
                break
        return wake_at
