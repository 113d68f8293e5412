"""Handing out keys: at once if one is free, and otherwise through the target's queue."""

import asyncio
import itertools
from collections import OrderedDict

from rotator.errors import RateLimitError, shutting_down
from rotator.model.key import Key
from rotator.pool.lease import Lease
from rotator.pool.queue import Queue, Waiter
from rotator.pool.state import State
from rotator.pool.upstream import Candidate, Upstream
from rotator.routing.provider import Provider
from rotator.routing.snapshot import Snapshot

MOST_UPSTREAMS = 1024  # model names come from callers


class Pool:
    """Leases the keys of the newest configuration, whichever one a request began with."""

    def __init__(self, state: State, snapshot: Snapshot) -> None:
        self.state, self.snapshot = state, snapshot
        self.upstreams: OrderedDict[tuple[str, str], Upstream] = OrderedDict()  # by provider and model
        self.tickets = itertools.count()
        self.waiting = 0
        self.closed = False
        self._queues: dict[Upstream, Queue] = {}  # only where somebody waits
        self._stalled: set[Upstream] = set()  # where the end of a call may free a parked key

    def configure(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.restart()

    def restart(self) -> None:
        """Look again at every key: one may have been added, removed, resumed or reset."""
        for (provider, _), upstream in self.upstreams.items():
            upstream.rotation.load(self.snapshot.providers.get(provider))
        for queue in self._queues.values():
            queue.dispatch()

    def close(self) -> None:
        """Every waiting caller gets an error, and so does any that comes later."""
        self.closed = True
        for queue in self._queues.values():
            queue.turn_away()

    def upstream(self, provider: Provider, model: str) -> Upstream:
        name = provider.name, model
        if upstream := self.upstreams.get(name):
            self.upstreams.move_to_end(name)
            return upstream
        if len(self.upstreams) >= MOST_UPSTREAMS:
            self._forget_one()
        upstream = self.upstreams[name] = Upstream(provider, model, self.state)
        return upstream

    def take(self, candidates: list[Candidate], now: float) -> Lease | None:
        """A lease for the first candidate that has a free key and nobody waiting."""
        if self.closed:
            raise shutting_down()
        for candidate in candidates:
            if not self._queues.get(candidate.upstream) and (lease := self._offer(candidate, now)):
                return lease
        return None

    async def wait(self, candidates: list[Candidate], ticket: int, deadline: float) -> Lease | None:
        """Queue for all of the candidates. None, as soon as it is plain that no key frees in time."""
        if self.waiting >= self.snapshot.settings.max_waiting:
            message = f"{self.waiting} requests are already waiting for a key (ROTATOR_MAX_WAITING)."
            raise RateLimitError(message, code="queue_full", retry_after=1)
        loop = asyncio.get_running_loop()
        waiter = Waiter(ticket, deadline, list(candidates), loop.create_future())
        timer = loop.call_later(deadline - self.state.now(), waiter.resolve, None)
        self.waiting += 1
        try:
            self._join(waiter, candidates)
            lease = await waiter.future
            if lease is None and self.closed:
                raise shutting_down()
            return lease
        except asyncio.CancelledError:
            if not waiter.future.cancelled() and (lease := waiter.future.result()):
                lease.cancel()
            raise
        finally:
            self.waiting -= 1
            timer.cancel()
            self._leave(waiter, candidates)

    def _join(self, waiter: Waiter, candidates: list[Candidate]) -> None:
        for candidate in candidates:
            if candidate.upstream not in self._queues:
                self._queues[candidate.upstream] = Queue(self.state.clock, self._offer)
            self._queues[candidate.upstream].join(waiter, candidate)
        for candidate in candidates:
            self._queues[candidate.upstream].dispatch()

    def _leave(self, waiter: Waiter, candidates: list[Candidate]) -> None:
        for candidate in candidates:
            if (queue := self._queues.get(candidate.upstream)) is not None:
                queue.leave(waiter, candidate)
                queue.dispatch()
                if not queue:
                    del self._queues[candidate.upstream]

    def _offer(self, candidate: Candidate, now: float) -> Lease | None:
        upstream = candidate.upstream
        # A request that began before a reload may bring a provider that has since changed or gone.
        if (current := self.snapshot.providers.get(candidate.target.provider.name)) is not upstream.rotation.provider:
            upstream.rotation.load(current)
        choice = upstream.rotation.choose(candidate.demand, now)
        if upstream.rotation.stalled:
            self._stalled.add(upstream)
        if isinstance(choice, Key):
            return Lease(self.state, candidate, choice, now, self._wake)
        candidate.unavailable = choice
        return None

    def _wake(self, key: Key) -> None:
        """A call on `key` was answered or has ended, which may let others go."""
        if self._stalled:
            for upstream in self._stalled:
                upstream.rotation.wake(key.group)
            self._stalled = {upstream for upstream in self._stalled if upstream.rotation.stalled}
        if self._queues:
            for queue in sorted(self._queues.values(), key=lambda queue: queue.oldest_ticket):
                queue.dispatch()

    def _forget_one(self) -> None:
        """The least recently used goes, but a name that never answered before any that has."""
        idle = [name for name, upstream in self.upstreams.items() if upstream not in self._queues]
        if idle:
            name = min(idle, key=lambda name: bool(self.upstreams[name].served))
            self._stalled.discard(self.upstreams.pop(name))
