"""Waiting for a key, in arrival order. Nothing polls, and nothing wakes everyone."""

import asyncio
import bisect
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from rotator.clock import Clock
from rotator.pool.lease import Lease
from rotator.pool.upstream import Candidate


@dataclass(slots=True, eq=False)
class Waiter:
    """A request that waits in the queues of all its candidates at once."""

    ticket: int  # its place in arrival order, which a retry keeps
    deadline: float
    candidates: list[Candidate]  # those that may still free in time
    future: "asyncio.Future[Lease | None]"

    def give_up_on(self, candidate: Candidate) -> None:
        self.candidates.remove(candidate)
        if not self.candidates:
            self.resolve(None)

    def resolve(self, lease: Lease | None) -> None:
        if not self.future.done():
            self.future.set_result(lease)


class _Place(NamedTuple):
    ticket: int
    waiter: Waiter
    candidate: Candidate


class Queue:
    """The requests that wait for one target."""

    def __init__(self, clock: Clock, offer: Callable[[Candidate, float], Lease | None]) -> None:
        self._clock, self._offer = clock, offer
        self._places: list[_Place] = []
        self._timer: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        return len(self._places)

    @property
    def oldest_ticket(self) -> float:
        return self._places[0].ticket if self._places else inf

    def join(self, waiter: Waiter, candidate: Candidate) -> None:
        bisect.insort(self._places, _Place(waiter.ticket, waiter, candidate), key=lambda place: place.ticket)

    def leave(self, waiter: Waiter, candidate: Candidate) -> None:
        position = bisect.bisect_left(self._places, waiter.ticket, key=lambda place: place.ticket)
        while position < len(self._places) and self._places[position].ticket == waiter.ticket:
            if self._places[position].candidate is candidate:
                del self._places[position]
                return
            position += 1

    def turn_away(self) -> None:
        for place in self._places:
            place.waiter.resolve(None)

    def dispatch(self) -> None:
        """Serve the oldest waiters that can be served, turn away the hopeless, and set one timer."""
        now, wake_at, position = self._clock.now(), inf, 0
        while position < len(self._places):
            _, waiter, candidate = self._places[position]
            if waiter.future.done():
                del self._places[position]
            elif lease := self._offer(candidate, now):
                waiter.resolve(lease)
            elif candidate.unavailable is None or candidate.unavailable.outlasts(waiter.deadline):
                del self._places[position]
                waiter.give_up_on(candidate)
            else:
                wake_at = min(wake_at, candidate.unavailable.until)
                if not candidate.unavailable.personal:
                    break
                position += 1
        if self._timer:
            self._timer.cancel()
        if wake_at < inf:
            self._timer = asyncio.get_running_loop().call_later(max(wake_at - now, 0.001), self.dispatch)
