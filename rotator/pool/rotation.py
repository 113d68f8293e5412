"""The one scheduling rule: for a provider and model, the key to use now, or when one frees.

Keys that may be usable sit in a ring for each priority. One that is found blocked is parked in a
heap until its time, so the cost of a choice does not grow with the pool.
"""

import heapq
import itertools
from collections import Counter, deque
from math import inf

from rotator.failures.rules import SET_ASIDE, Kind
from rotator.limits.windows import Limit, limits_of
from rotator.model.key import Key
from rotator.pool.demand import Demand, Unavailable
from rotator.pool.pace import Pace
from rotator.pool.state import State
from rotator.routing.provider import Provider

# Token counting has limits of its own, so it is scheduled as a model of its own.
UNMETERED = "#count"


class Rotation:
    """The keys of one target, in the order in which they take calls."""

    def __init__(self, provider: Provider, model: str, state: State) -> None:
        self.model, self._state = model, state
        self.paces: dict[str, Pace] = {}
        self._order = itertools.count()
        self.provider = provider
        self.load(provider)

    def load(self, provider: Provider | None) -> None:
        """Start again from this provider's keys, or from none. Those that are blocked get parked as they come up."""
        self.provider = provider or self.provider
        self._keys = provider.by_fingerprint if provider else {}
        self._rings = {priority: deque(keys) for priority, keys in provider.tiers.items()} if provider else {}
        self._heap: list[tuple[float, int, Key]] = []
        self._parked: dict[Key, tuple[float, Kind]] = {}
        self._reasons: Counter[Kind] = Counter()
        self._limits: dict[Key, list[Limit]] = {}
        self._limited = not self.model.endswith(UNMETERED) and self.provider.may_limit(self.model)
        # By group: parked keys that the end of another call may free before their time.
        self.stalled: dict[str, set[Key]] = {}

    def limits(self, key: Key) -> list[Limit]:
        if not self._limited:
            return []  # in a large pool, each table by key costs CPU cache misses
        if (limits := self._limits.get(key)) is None:
            amounts = self.provider.limits(key, self.model)
            limits = self._limits[key] = limits_of(key.group, self.model, amounts, self.provider.profile.day_zone)
        return limits

    def has(self, key: Key) -> bool:
        return key.fingerprint in self._keys

    def choose(self, demand: Demand, now: float) -> Key | Unavailable:
        self._unpark_due(now)
        if demand.required:
            return self._required(demand.required, demand, now)
        if demand.preferred and (key := self._preferred(demand.preferred, demand, now)):
            return key
        return self._next_in_turn(demand, now)

    def wake(self, group: str) -> None:
        for key in self.stalled.pop(group, ()):
            if key in self._parked:
                self._unpark(key)

    def _required(self, fingerprint: str, demand: Demand, now: float) -> Key | Unavailable:
        key = self._keys.get(fingerprint)
        if key is None or fingerprint in demand.excluded:
            return Unavailable(inf, Counter([Kind.BAD_KEY]), personal=True)
        until, kind = self._blocking(key, demand.requests, demand.tokens, now)
        if kind is None:
            return key
        return Unavailable(inf if kind in SET_ASIDE else until, Counter([kind]), personal=True)

    def _preferred(self, fingerprint: str, demand: Demand, now: float) -> Key | None:
        key = self._keys.get(fingerprint)
        if key is None or fingerprint in demand.excluded or fingerprint in demand.avoided:
            return None
        _, kind = self._blocking(key, demand.requests, demand.tokens, now)
        return None if kind else key

    def _next_in_turn(self, demand: Demand, now: float) -> Key | Unavailable:
        soonest, too_small, avoided = inf, list[Kind](), None
        for ring in self._rings.values():
            for _ in range(len(ring)):
                key = ring[0]
                until, kind = self._blocking(key, demand.requests, demand.tokens, now)
                if kind is None and key.fingerprint not in demand.excluded:
                    if key.fingerprint not in demand.avoided:
                        if not self.provider.sequential:
                            ring.rotate(-1)
                        return key
                    avoided = key
                elif kind is not None:
                    least_until, least_kind = self._blocking(key, 1, 1, now)
                    if least_kind is not None:
                        self._park(ring.popleft(), least_until, least_kind)
                        continue
                    soonest = min(soonest, until)  # it has room, but not for this much
                    too_small.append(kind)
                ring.rotate(-1)
        if avoided:
            return avoided
        until = min(soonest, self._next_free(now))
        return Unavailable(until, self._reasons + Counter(too_small), personal=bool(demand.excluded))

    def _unpark_due(self, now: float) -> None:
        while self._heap and self._heap[0][0] <= now:
            until, _, key = heapq.heappop(self._heap)
            if key in self._parked and self._parked[key][0] == until:
                self._unpark(key)

    def _blocking(self, key: Key, requests: int, tokens: int, now: float) -> tuple[float, Kind | None]:
        until, kind = self._state.cooldowns.blocking(key, self.model, now)
        if kind in SET_ASIDE:
            return until, kind
        if limits := self.limits(key):
            at, limit = self._state.windows.free_at(limits, requests, tokens, now)
            if limit and at > until:
                until, kind = at, Kind.TOO_BIG if at == inf else Kind.QUOTA if limit.zone else Kind.RATE
        if pace := self.paces.get(key.group):
            at, learned = pace.blocking(requests, tokens, now)
            if at > until:
                until, kind = at, learned
        if kind is None and 0 < key.concurrency <= self._state.in_flight[key.fingerprint]:
            return inf, Kind.BUSY
        return until, kind

    def _park(self, key: Key, until: float, kind: Kind) -> None:
        self._parked[key] = until, kind
        self._reasons[kind] += 1
        if kind not in SET_ASIDE:
            self.stalled.setdefault(key.group, set()).add(key)
        if until < inf:
            heapq.heappush(self._heap, (until, next(self._order), key))
        if len(self._heap) > 2 * len(self._parked) + 64:  # keys woken early leave their entries behind
            self._heap = [(at, next(self._order), key) for key, (at, _) in self._parked.items() if at < inf]
            heapq.heapify(self._heap)

    def _unpark(self, key: Key) -> None:
        self._reasons[self._parked.pop(key)[1]] -= 1
        self._rings[key.priority].append(key)

    def _next_free(self, now: float) -> float:
        """When the first parked key frees, unless all are set aside."""
        while self._heap and any(count and kind not in SET_ASIDE for kind, count in self._reasons.items()):
            at, _, key = self._heap[0]
            if key in self._parked and self._parked[key][0] == at:
                until, kind = self._blocking(key, 1, 1, now)
                if kind is None or until <= at:
                    return at
                # Its rest grew while it was parked.
                self._reasons[self._parked[key][1]] -= 1
                heapq.heappop(self._heap)
                self._park(key, until, kind)
            else:
                heapq.heappop(self._heap)
        return inf
