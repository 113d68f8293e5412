"""Handing out keys: at once if one is free, and otherwise through the target's queue."""

import asyncio
import contextlib
import itertools
from collections import OrderedDict

from rotator.errors import RateLimitError, RotatorError, shutting_down
from rotator.model.key import Key
from rotator.pool.lease import Lease
from rotator.pool.queue import Place, Waiter, WaitQueue
from rotator.pool.state import State
from rotator.pool.upstream import Candidate, Upstream
from rotator.replication.journal import Fact
from rotator.routing.provider import Provider
from rotator.routing.snapshot import Snapshot

MAX_UPSTREAMS = 1024  # model names come from callers


class Pool:
    """Leases the keys of the newest configuration, whichever one a request began with."""

    def __init__(self, state: State, snapshot: Snapshot) -> None:
        self.state, self.snapshot = state, snapshot
        self.upstreams: OrderedDict[tuple[str, str], Upstream] = OrderedDict()  # by provider and model
        self._tickets = itertools.count()
        self.closed = False
        self._queues: dict[Upstream, WaitQueue] = {}  # only where somebody waits
        self._waiters: dict[str, dict[Waiter, None]] = {}  # by client, oldest first
        self._served_at: dict[str, float] = {}  # when each client last got a key after waiting
        self._stalled: set[Upstream] = set()  # where the end of a call may free a parked key

    @property
    def waiting(self) -> int:
        return sum(map(len, self._waiters.values()))

    @property
    def has_several_clients(self) -> bool:
        return bool(self.snapshot.settings.clients or self.state.clients.by_name)

    def configure(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._served_at.clear()
        self.dismiss_revoked()
        self.restart()

    def restart(self) -> None:
        """Look again at every key: one may have been added, removed, resumed or reset."""
        for (provider, _), upstream in self.upstreams.items():
            upstream.load(self.snapshot.providers.get(provider))
        for queue in self._queues.values():
            queue.dispatch()

    def take_in(self, facts: list[Fact]) -> None:
        """Act on what other processes have learned."""
        switched = False
        for fact in facts:
            # A fact from a later release, or someone else's message, must not take the store's link down.
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                switched = self.state.apply(fact) or switched
        self.dismiss_revoked()
        if switched:
            self.restart()
        elif facts:
            only_paces = all(str(fact.get("name")).startswith("pace|") for fact in facts if isinstance(fact, dict))
            for upstream, queue in self._queues.items():
                if upstream.pacer.stirred or not only_paces:
                    queue.dispatch()

    def check_open_to(self, client: str) -> None:
        """Raise the caller's error if no call may begin for this client any more."""
        if self.closed:
            raise shutting_down()
        if not self._knows(client):
            raise RotatorError("This client key was revoked.", status=401, code="invalid_api_key")

    def dismiss_revoked(self) -> None:
        """End the waits of clients that have been revoked or removed."""
        for client, waiters in self._waiters.items():
            if not self._knows(client):
                for waiter in waiters:
                    waiter.resolve(None)

    def forget(self, key: Key) -> None:
        """Drop what has been learned about a key."""
        self.state.pacing.reset(key.group)
        self.state.faults.clear(key, self.state.now())
        for upstream in self.upstreams.values():
            upstream.health.forget(key.fingerprint)

    def close(self) -> None:
        """Every waiting caller gets an error, and so does any that comes later."""
        self.closed = True
        for waiters in self._waiters.values():
            for waiter in waiters:
                waiter.resolve(None)

    def upstream(self, provider: Provider, model: str) -> Upstream:
        name = provider.name, model
        if upstream := self.upstreams.get(name):
            self.upstreams.move_to_end(name)
            return upstream
        if len(self.upstreams) >= MAX_UPSTREAMS:
            self._forget_one()
        upstream = self.upstreams[name] = Upstream(provider, model, self.state)
        return upstream

    def enter(self, candidates: list[Candidate], now: float) -> None:
        """Give a new request its place in arrival order."""
        self.to_the_back(candidates)
        if self.has_several_clients:
            candidates[0].upstream.expect(candidates[0].demand, now)

    def to_the_back(self, candidates: list[Candidate]) -> None:
        for candidate in candidates:
            candidate.demand.ticket = next(self._tickets)

    def take(self, candidates: list[Candidate], now: float) -> Lease | None:
        """A lease for the first candidate that has a free key and nobody waiting."""
        self.check_open_to(candidates[0].demand.client)
        for candidate in candidates:
            if not self._queues.get(candidate.upstream) and (lease := self._offer(candidate, now)):
                return lease
        return None

    async def wait(self, candidates: list[Candidate], deadline: float) -> Lease | None:
        """Queue for all of the candidates. None, as soon as it is plain that no key frees in time."""
        loop, client = asyncio.get_running_loop(), candidates[0].demand.client
        waiter = Waiter(deadline, loop.create_future(), len(candidates))
        places = [Place(waiter, candidate) for candidate in candidates]
        timer = loop.call_later(deadline - self.state.now(), waiter.resolve, None)
        try:
            self._join(client, waiter, places)
            lease = await waiter.future
        except asyncio.CancelledError:
            if not waiter.future.cancelled() and (lease := waiter.future.result()):
                lease.cancel()
            raise
        finally:
            timer.cancel()
            self._leave(client, waiter, places)
        if lease is None:
            self.check_open_to(client)
        if waiter.displaced:
            message = f"{self.snapshot.settings.max_waiting} requests are already waiting (ROTATOR_MAX_WAITING)."
            raise RateLimitError(message, code="queue_full", retry_after=1)
        return lease

    def wake(self, lease: Lease) -> None:
        """A call was answered or has ended, which may let others go."""
        own, windows = lease.candidate.upstream, [debit.limit.window for debit in lease.debits]
        woken = {own}
        for upstream in list(self._stalled):
            if upstream.rotation.wake(lease.key.group, windows, own=upstream is own):
                woken.add(upstream)
            if not upstream.rotation.stalled:
                self._stalled.remove(upstream)
        if self._queues:
            # The provider's models share its keys' places, so here too the clients take turns.
            queues = [
                queue
                for upstream, queue in self._queues.items()
                if upstream.rotation.provider.name == lease.target.provider.name
                and (upstream in woken or not queue.finds_every_key_parked())
            ]
            for queue in sorted(queues, key=self._precedence):
                queue.dispatch()

    def _knows(self, client: str) -> bool:
        return client in self.snapshot.callers or self.state.clients.has(client)

    def _precedence(self, queue: WaitQueue) -> tuple[float, int]:
        first = queue.first()
        return (self._served_at.get(first.candidate.demand.client, 0), first.ticket) if first else (0, 0)

    def _join(self, client: str, waiter: Waiter, places: list[Place]) -> None:
        self._waiters.setdefault(client, {})[waiter] = None
        for place in places:
            upstream = place.candidate.upstream
            if upstream not in self._queues:
                self._queues[upstream] = WaitQueue(self.state.clock, self._offer_to_waiter)
            self._queues[upstream].join(place)
        for place in places:
            self._queues[place.candidate.upstream].dispatch()
        if not waiter.future.done() and self.waiting > self.snapshot.settings.max_waiting:
            self._displace_one(client)

    def _displace_one(self, newcomer: str) -> None:
        """The client that holds the most places loses its newest."""
        client = max(self._waiters, key=lambda client: (len(self._waiters[client]), client == newcomer))
        waiter, _ = self._waiters[client].popitem()
        if not waiter.future.done():
            waiter.displaced = True
            waiter.resolve(None)

    def _leave(self, client: str, waiter: Waiter, places: list[Place]) -> None:
        self._waiters.get(client, {}).pop(waiter, None)
        if not self._waiters.get(client):
            self._waiters.pop(client, None)
        for place in places:
            upstream = place.candidate.upstream
            if (queue := self._queues.get(upstream)) is not None:
                queue.leave(place)
                queue.dispatch()
                if not queue:
                    del self._queues[upstream]

    def _offer_to_waiter(self, candidate: Candidate, now: float) -> Lease | None:
        if lease := self._offer(candidate, now):
            self._served_at[candidate.demand.client] = now
        return lease

    def _offer(self, candidate: Candidate, now: float) -> Lease | None:
        upstream = candidate.upstream
        # A request that began before a reload may bring a provider that has since changed or gone.
        if (current := self.snapshot.providers.get(candidate.target.provider.name)) is not upstream.rotation.provider:
            upstream.load(current)
        choice = upstream.choose(candidate.demand, now)
        if upstream.rotation.stalled:
            self._stalled.add(upstream)
        if isinstance(choice, Key):
            return Lease(self, candidate, choice, now)
        candidate.unavailable = choice
        return None

    def _forget_one(self) -> None:
        """The least recently used goes, but a name that never answered before any that has."""
        idle = [name for name, upstream in self.upstreams.items() if upstream not in self._queues]
        if idle:
            name = min(idle, key=lambda name: bool(self.upstreams[name].served))
            self._stalled.discard(self.upstreams.pop(name))
