"""Handing out keys. Callers wait in arrival order; nothing polls, and nothing wakes everyone."""

import asyncio
import bisect
import itertools
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

from rotator.config.settings import Settings
from rotator.errors import RateLimitError, shutting_down
from rotator.failures.rules import KEY_FAULTS, PROVIDER_FAULTS, SET_ASIDE, Kind
from rotator.failures.verdicts import Verdict
from rotator.model.key import Key
from rotator.pool.health import Health
from rotator.pool.pace import Pace
from rotator.pool.rotation import Need, NoKey, Rotation
from rotator.pool.state import State
from rotator.routing.snapshot import Provider, Snapshot, Target

MOST_LANES = 1024  # model names come from callers


class Lane:
    """One provider and model."""

    def __init__(self, provider: Provider, model: str, state: State) -> None:
        self.rotation = Rotation(provider, model, state)
        self.health = Health()
        self.served: set[str] = set()  # the routes on which the model has answered
        self.queue: list[tuple[int, _Waiter, Want]] = []
        self.timer: asyncio.TimerHandle | None = None


@dataclass(slots=True, eq=False)
class Want:
    """One way to serve a request, and how it has gone so far."""

    target: Target
    lane: Lane
    need: Need
    outlook: NoKey | None = None
    not_before: float = 0.0
    failures: int = 0
    misses: int = 0


@dataclass(slots=True, eq=False)
class _Waiter:
    ticket: int
    deadline: float
    wants: list[Want]
    future: "asyncio.Future[Lease | None]"


class Lease:
    """The right to make one call with one key. Releasing it twice is harmless."""

    __slots__ = ("_pace", "_pool", "_released", "_serial", "debits", "key", "provider", "started", "want")

    def __init__(self, pool: "Pool", want: Want, key: Key, now: float) -> None:
        state, rotation, need = pool.state, want.lane.rotation, want.need
        self._pool, self.want, self.key, self.started, self._released = pool, want, key, now, False
        self.provider = rotation.provider  # as configured now, so that a key goes only to its own base URL
        self._pace = rotation.paces.get(key.group) or rotation.paces.setdefault(key.group, Pace())
        self._serial = self._pace.admit(need.requests, need.tokens, now)
        limits = rotation.limits(key)
        self.debits = state.windows.debit(limits, need.requests, need.tokens, now) if limits else []
        state.cooldowns.admit(key, rotation.model, now)
        state.in_flight[key.fingerprint] += 1

    def room(self) -> tuple[float, float]:
        """The most requests and tokens that this call could grow to."""
        state, need, room = self._pool.state, self.want.need, [inf, inf]
        now = state.now()
        for debit in self.debits:
            left = state.windows.left(debit.limit, now) + debit.amount
            room[debit.limit.tokens] = min(room[debit.limit.tokens], left)
        for allowance in self._pace.allowances.values():
            fresh = now < allowance.seen + allowance.reset
            left = allowance.left + (need.tokens if allowance.tokens else need.requests)
            if (most := left if fresh else allowance.limit) > 0:
                room[allowance.tokens] = min(room[allowance.tokens], most)
        return room[0], room[1]

    def resize(self, requests: int, tokens: int) -> None:
        """Change the size of a call that the store has not yet confirmed."""
        self._pace.charge(requests - self.want.need.requests, tokens - self.want.need.tokens)
        for debit in self.debits:
            amount = tokens if debit.limit.tokens else requests
            self._pool.state.windows.get(debit.limit.window).add(debit.expiry, amount - debit.amount)
            debit.amount = amount

    def succeed(self, route: str, headers: Mapping[str, str]) -> None:
        state, lane = self._pool.state, self.want.lane
        state.cooldowns.succeed(self.key, lane.rotation.model, self.started)
        self._pace.answered(self._serial, headers, state.now())
        lane.health.succeed()
        lane.served.add(route)
        self._pool.wake(self.key)

    def fail(self, verdict: Verdict, tokens: int | None = 0) -> None:
        pool, lane, kind = self._pool, self.want.lane, verdict.kind
        now = pool.state.now()
        if kind in KEY_FAULTS:
            cooldowns, model = pool.state.cooldowns, lane.rotation.model
            cooldown = cooldowns.strike(self.key, model, verdict, self.started, now, pool.settings.set_aside)
            if kind not in SET_ASIDE:
                self._pace.refused(cooldown.until, now)
        elif kind in PROVIDER_FAULTS:
            lane.health.fail(now)
        # A call that timed out may have been billed, so its estimate stands.
        self.release(None if kind is Kind.TIMEOUT else tokens, sent=kind is not Kind.UNREACHABLE)

    def release(self, tokens: int | None = None, *, sent: bool = True) -> None:
        if self._released:
            return
        self._released = True
        state = self._pool.state
        if self.debits and tokens is not None:
            state.settle(self.debits, tokens, sent=sent)
        self._pace.abandoned(self._serial)
        if others := state.in_flight.pop(self.key.fingerprint) - 1:
            state.in_flight[self.key.fingerprint] = others
        self._pool.wake(self.key)

    def cancel(self) -> None:
        """Release a lease that was never confirmed or used."""
        if not self._released:
            self._pool.state.refund(self.debits)
            self._pace.charge(-self.want.need.requests, -self.want.need.tokens)
            self.release()


class Pool:
    def __init__(self, state: State, settings: Settings, routes: Snapshot) -> None:
        self.state, self.settings, self.routes = state, settings, routes
        self.lanes: OrderedDict[tuple[str, str], Lane] = OrderedDict()
        self.tickets = itertools.count()
        self.waiting = 0
        self._closed = False
        self._stalled: set[Lane] = set()
        state.on_freed = self.restart

    def configure(self, settings: Settings, routes: Snapshot) -> None:
        self.settings, self.routes = settings, routes
        self.restart()

    def close(self) -> None:
        """Every waiting caller gets an error, and so does any that comes later."""
        self._closed = True
        for lane in self.lanes.values():
            while lane.queue:
                self._resolve(lane.queue[0][1], None)

    def lane(self, provider: Provider, model: str) -> Lane:
        name = provider.name, model
        if lane := self.lanes.get(name):
            self.lanes.move_to_end(name)
            return lane
        if len(self.lanes) >= MOST_LANES and (
            idle := next((n for n, old in self.lanes.items() if not old.queue), None)
        ):
            self._stalled.discard(self.lanes.pop(idle))
        lane = self.lanes[name] = Lane(self.routes.providers.get(provider.name, provider), model, self.state)
        return lane

    def take(self, wants: list[Want], now: float) -> Lease | None:
        """A lease for the first of `wants` that has a free key and nobody waiting."""
        if self._closed:
            raise shutting_down()
        for want in wants:
            if not want.lane.queue and (lease := self._offer(want, now)):
                return lease
        return None

    async def wait(self, wants: list[Want], ticket: int, deadline: float) -> Lease | None:
        """Queue for all of `wants`. None, as soon as it is plain that no key frees in time."""
        if self.waiting >= self.settings.max_waiting:
            message = f"{self.waiting} requests are already waiting for a key (ROTATOR_MAX_WAITING)."
            raise RateLimitError(message, code="queue_full", retry_after=1)
        loop = asyncio.get_running_loop()
        waiter = _Waiter(ticket, deadline, list(wants), loop.create_future())
        timer = loop.call_later(deadline - self.state.now(), self._resolve, waiter, None)
        self.waiting += 1
        try:
            for want in wants:
                bisect.insort(want.lane.queue, (ticket, waiter, want), key=lambda place: place[0])
            for want in wants:
                self._dispatch(want.lane)
            lease = await waiter.future
            if lease is None and self._closed:
                raise shutting_down()
            return lease
        except asyncio.CancelledError:
            if not waiter.future.cancelled() and (lease := waiter.future.result()):
                lease.cancel()
            raise
        finally:
            self.waiting -= 1
            timer.cancel()
            self._resolve(waiter, None)
            for want in wants:
                if want.lane.queue:
                    self._dispatch(want.lane)

    def wake(self, key: Key) -> None:
        """A call on `key` was answered or has ended, which may let others go."""
        if not self._stalled:
            return
        lanes = [lane for lane in self._stalled if lane.queue or key.group in lane.rotation.stalled]
        for lane in sorted(lanes, key=lambda lane: lane.queue[0][0] if lane.queue else inf):
            lane.rotation.wake(key.group)
            if lane.queue:
                self._dispatch(lane)
            elif not lane.rotation.stalled:
                self._stalled.discard(lane)

    def _offer(self, want: Want, now: float) -> Lease | None:
        rotation = want.lane.rotation
        choice = rotation.choose(want.need, now)
        if rotation.stalled:
            self._stalled.add(want.lane)
        if isinstance(choice, Key):
            return Lease(self, want, choice, now)
        want.outlook = choice
        return None

    def _dispatch(self, lane: Lane) -> None:
        """Serve the oldest waiters that can be served, turn away the hopeless, and set one timer."""
        now, wake_at, position = self.state.now(), inf, 0
        while position < len(lane.queue):
            _, waiter, want = lane.queue[position]
            if waiter.future.done():
                self._resolve(waiter, None)
            elif lease := self._offer(want, now):
                self._resolve(waiter, lease)
            elif want.outlook is None or want.outlook.hopeless(waiter.deadline):
                del lane.queue[position]
                waiter.wants.remove(want)
                if not waiter.wants:
                    self._resolve(waiter, None)
            else:
                wake_at = min(wake_at, want.outlook.at)
                if not want.outlook.personal:
                    break
                position += 1
        if lane.timer:
            lane.timer.cancel()
        if lane.queue:
            self._stalled.add(lane)
        if wake_at < inf:
            lane.timer = asyncio.get_running_loop().call_later(max(wake_at - now, 0.001), self._dispatch, lane)

    def _resolve(self, waiter: _Waiter, lease: Lease | None) -> None:
        for want in waiter.wants:
            queue = want.lane.queue
            start = bisect.bisect_left(queue, waiter.ticket, key=lambda place: place[0])
            del queue[next(i for i in range(start, len(queue)) if queue[i][2] is want)]
        waiter.wants = []
        if not waiter.future.done():
            waiter.future.set_result(lease)

    def restart(self) -> None:
        for (name, _), lane in list(self.lanes.items()):
            lane.rotation.load(self.routes.providers.get(name, lane.rotation.provider))
            if lane.queue:
                self._dispatch(lane)
