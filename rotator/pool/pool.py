"""Hands out keys: at once if one is free, and otherwise through the target's wait queue."""

import asyncio
import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable
from math import inf

from rotator.errors import RateLimitError, RotatorError, shutting_down
from rotator.failures.demand import Unavailable
from rotator.failures.policy import Option
from rotator.failures.rules import Kind
from rotator.limits.declared import Unit, caller_limits
from rotator.model.caller import Caller
from rotator.model.key import Key
from rotator.pool.lease import UNSENT, Lease
from rotator.pool.queue import Place, Waiter, WaitQueue
from rotator.pool.ratelimit.reviewer import Reviewer
from rotator.pool.state import State
from rotator.pool.upstream import Candidate, Upstream
from rotator.routing.provider import Provider
from rotator.routing.snapshot import Snapshot
from rotator.store.changes import Entry

MAX_UPSTREAMS = 1024  # bounded because callers can send any model name
SWEEP_EVERY = 60  # seconds

_STILL_IN_LINE = Unavailable(inf, Counter([Kind.BUSY]))  # for a waiter that never reached the head of its line


class Pool:
    """Leases keys to calls, and queues the requests that must wait for one.

    It always uses the keys of the newest configuration, even for a request that began before a reload.
    """

    def __init__(self, state: State, snapshot: Snapshot) -> None:
        self.state, self.snapshot = state, snapshot
        self.upstreams: OrderedDict[tuple[str, str], Upstream] = OrderedDict()  # by provider and model
        self.reviewer = Reviewer(state.clock, self._wake_soon)
        self.closed = False
        self.waiting = 0
        self.arrivals = itertools.count()
        self._queues: dict[Hashable, WaitQueue] = {}  # by upstream name; only for targets that have waiters
        self._waiters: dict[str, dict[Waiter, None]] = {}  # by client, oldest first
        self._served_at: dict[str, float] = {}  # when each client last got a key after waiting
        self._to_dispatch: dict[Hashable, None] = {}
        self.on_budgets_changed: Callable[[str | None], None] = lambda issued_client: None
        self._apply_snapshot(snapshot)
        state.subscribe("pace", self._receive_pacing)
        state.on_room_freed = self._wake_soon
        state.health.on_change = lambda owner: self._wake_soon([owner])
        state.health.on_reset = self._forget
        state.clients.on_change = self._client_changed

    def configure(self, snapshot: Snapshot) -> None:
        """Switches to a reloaded configuration, and offers its keys to the waiting requests."""
        self._apply_snapshot(snapshot)
        self._served_at.clear()
        self._dismiss_revoked()
        for (provider, _), upstream in self.upstreams.items():
            upstream.load(snapshot.providers.get(provider))
        self._dispatch(list(self._queues))

    def close(self) -> None:
        """Fails every waiting request, and any that comes later."""
        self.closed = True
        for waiters in self._waiters.values():
            for waiter in waiters:
                waiter.resolve(None)

    async def keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_EVERY)
            self.sweep()

    def sweep(self) -> None:
        """Forgets what has expired."""
        self.state.sweep()
        for upstream in self.upstreams.values():
            upstream.learned.sweep(self.state.now())

    def check_open_to(self, client: str) -> None:
        """Raises the caller's error if no call may begin for this client any more."""
        if self.closed:
            raise shutting_down()
        if not self._knows(client):
            raise RotatorError("This client key was revoked.", status=401, code="invalid_api_key")

    def upstream(self, provider: Provider, model: str) -> Upstream:
        """Returns the state of a target that is about to be used, and creates it if necessary."""
        name = provider.name, provider.model_id(model)
        if upstream := self.upstreams.get(name):
            self.upstreams.move_to_end(name)
            return upstream
        if len(self.upstreams) >= MAX_UPSTREAMS:
            self._evict_one()
        upstream = self.upstreams[name] = self.peek(provider, model)
        return upstream

    def peek(self, provider: Provider, model: str) -> Upstream:
        """Returns the state of a target for inspection. It neither marks it as used nor keeps a new one."""
        model = provider.model_id(model)
        return self.upstreams.get((provider.name, model)) or Upstream(provider, model, self.state, self.reviewer)

    def take(self, options: list[Option[Candidate]], now: float) -> Lease | None:
        """Returns a lease for the first option that has a free key and nobody waiting."""
        self.check_open_to(options[0].view.demand.client)
        for option in options:
            if not self._queues.get(option.view.upstream.name) and isinstance(found := self._offer(option, now), Lease):
                return found
        return None

    async def wait(
        self, options: list[Option[Candidate]], ticket: tuple[float, int], deadline: float
    ) -> Lease | dict[Hashable, Unavailable]:
        """Queues for all the options, and returns the first lease that any grants. The lowest `ticket` goes first.

        As soon as it is clear that no key will be free by the deadline, it returns the reason for each target instead.
        """
        loop, client = asyncio.get_running_loop(), options[0].view.demand.client
        waiter = Waiter(ticket, deadline, loop.create_future(), len(options))
        places = [Place(waiter, option) for option in options]
        timer = loop.call_later(deadline - self.state.now(), waiter.resolve, None)
        try:
            self._join(client, waiter, places)
            lease = await waiter.future
        except asyncio.CancelledError:
            if not waiter.future.cancelled() and (lease := waiter.future.result()):
                lease.finish(UNSENT)
            raise
        finally:
            timer.cancel()
            self._leave(client, waiter, places)
        if lease:
            return lease
        self.check_open_to(client)
        if waiter.displaced:
            message = f"{self.snapshot.settings.max_waiting} requests are already waiting (ROTATOR_MAX_WAITING)."
            raise RateLimitError(message, code="queue_full", retry_after=1)
        return {place.option.view.target: place.unavailable or _STILL_IN_LINE for place in places}

    def _offer(self, option: Option[Candidate], now: float) -> Lease | Unavailable:
        candidate, choice = option
        upstream = candidate.upstream
        # A request that began before a reload may bring a provider that has since changed or gone.
        if (current := self.snapshot.providers.get(candidate.target.provider.name)) is not upstream.rotation.provider:
            upstream.load(current)
        found = upstream.choose(candidate.demand, choice, now)
        return Lease(self.state, candidate, choice, found, self._wake_after, now) if isinstance(found, Key) else found

    def _offer_to_waiter(self, option: Option[Candidate], now: float) -> Lease | Unavailable:
        found = self._offer(option, now)
        if isinstance(found, Lease):
            self._served_at[option.view.demand.client] = now
        return found

    # Waking

    def _wake_after(self, lease: Lease) -> None:
        """Offers keys to waiting requests after a call has given its first output or has ended."""
        if self.state.parked or self._queues:
            upstream, key = lease.candidate.upstream, lease.key
            windows = [debit.limit.window for debit in lease.debits]
            causes = [key.fingerprint, key.group, *windows, *upstream.learned.causes_of(key.group)]
            woken = self.state.parked.wake(causes)
            if self._queues:
                self._dispatch(dict.fromkeys([upstream.name, *woken]))
            if any(debit.limit.reserves for debit in lease.debits):
                self._wake_soon([])  # calls to other targets may wait for the same budget

    def _wake_soon(self, causes: Iterable[Hashable]) -> None:
        """Unparks the keys that wait on these causes, and serves their queues on the event loop's next turn.

        The delay lets the changes that arrive together all be applied first.
        """
        causes = list(causes)
        woken = self.state.parked.wake(causes)
        # A key that is held only for some calls is not parked, so `woken` misses it. Any queue with one is served too.
        names = [name for name, queue in self._queues.items() if name in woken or queue.has_unparked_keys]
        if names and not self._to_dispatch:
            asyncio.get_running_loop().call_soon(self._dispatch_woken)
        self._to_dispatch |= dict.fromkeys(names)

    def _dispatch_woken(self) -> None:
        names, self._to_dispatch = self._to_dispatch, {}
        self._dispatch(names)

    def _dispatch(self, names: Iterable[Hashable]) -> None:
        """Serves these queues, starting with the one whose next client was served longest ago.

        A provider's models share each key's concurrency limit, so clients must take turns across queues too.
        """
        queues = [queue for name in names if (queue := self._queues.get(name))]
        for queue in sorted(queues, key=self._precedence) if len(queues) > 1 else queues:
            queue.dispatch()

    def _precedence(self, queue: WaitQueue) -> tuple[float, tuple[float, int]]:
        first = queue.first()
        return self._served_at.get(first.demand.client, 0), first.ticket

    # Waiters

    def _join(self, client: str, waiter: Waiter, places: list[Place]) -> None:
        self._waiters.setdefault(client, {})[waiter] = None
        self.waiting += 1
        for place in places:
            name = place.option.view.upstream.name
            if name not in self._queues:
                self._queues[name] = WaitQueue(self.state.clock, self._offer_to_waiter)
            self._queues[name].join(place)
        for place in places:
            self._queues[place.option.view.upstream.name].dispatch()
        if not waiter.future.done() and self.waiting > self.snapshot.settings.max_waiting:
            self._displace_one(client)

    def _displace_one(self, newcomer: str) -> None:
        """Rejects the newest waiting request of the client that has the most, to keep within `max_waiting`."""
        client = max(self._waiters, key=lambda client: (len(self._waiters[client]), client == newcomer))
        waiter, _ = self._waiters[client].popitem()
        self.waiting -= 1
        if not waiter.future.done():
            waiter.displaced = True
            waiter.resolve(None)

    def _leave(self, client: str, waiter: Waiter, places: list[Place]) -> None:
        if waiter in self._waiters.get(client, ()):
            del self._waiters[client][waiter]
            self.waiting -= 1
        if not self._waiters.get(client):
            self._waiters.pop(client, None)
        for place in places:
            name = place.option.view.upstream.name
            if (queue := self._queues.get(name)) is not None:
                queue.leave(place)
                queue.dispatch()
                if not queue:
                    del self._queues[name]

    # Clients

    def _apply_snapshot(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.state.configure(snapshot.settings)
        self.state.call_limits.clear()
        for caller in [*(client.caller for client in self.state.clients.by_name.values()), *snapshot.callers.values()]:
            self._note_limits(caller)
        self.on_budgets_changed(None)

    def _client_changed(self, name: str) -> None:
        if (client := self.state.clients.by_name.get(name)) and name not in self.snapshot.callers:
            self._note_limits(client.caller)
        self.on_budgets_changed(name)
        self._dismiss_revoked()

    def _note_limits(self, caller: Caller) -> None:
        self.state.call_limits[caller.identity] = [
            one for one in caller_limits(caller) if one.unit is not Unit.REQUESTS
        ]

    def _knows(self, client: str) -> bool:
        return client in self.snapshot.callers or self.state.clients.has(client)

    def _dismiss_revoked(self) -> None:
        """Ends the waits of clients that have been revoked or removed."""
        for client, waiters in self._waiters.items():
            if not self._knows(client):
                for waiter in waiters:
                    waiter.resolve(None)

    # Learned state

    def _receive_pacing(self, entry: Entry) -> None:
        if entry.fields["replica"] != self.state.process_id:
            provider = self.snapshot.providers[entry.fields["provider"]]
            self.upstream(provider, entry.fields["model"]).learned.receive(entry)

    def _forget(self, fingerprint: str, group: str) -> None:
        """Drops what has been learned about a key."""
        for upstream in self.upstreams.values():
            self._wake_soon(upstream.learned.causes_of(group))
            upstream.learned.reset(group)
            upstream.health.evidence.forget(fingerprint)

    def _evict_one(self) -> None:
        """Drops the least recently used target with no waiters, preferring one that has never answered."""
        if idle := [name for name in self.upstreams if name not in self._queues]:
            evicted = self.upstreams.pop(min(idle, key=lambda name: bool(self.upstreams[name].served)))
            evicted.load(evicted.rotation.provider)  # this removes its keys from the shared wake index
