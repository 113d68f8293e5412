"""The one scheduling rule: for a provider and model, the key to use now, or when one frees.

Keys that may be usable sit in a ring for each priority. One that is found blocked for everyone is parked in a
heap until its time, so the cost of a choice does not grow with the pool.
"""

import heapq
import itertools
from collections import Counter, deque
from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from rotator.failures.rules import SET_ASIDE, Kind
from rotator.limits.declared import Limit, Unit, limits_of
from rotator.limits.estimate import CostEstimate, estimate_cost
from rotator.limits.windows import RECHECK_RESERVED
from rotator.model.key import Key
from rotator.model.usage import Size
from rotator.pool.demand import Barred, Demand, Unavailable
from rotator.pool.health import Health, Standing
from rotator.pool.ratelimit import Pacer
from rotator.pool.state import State
from rotator.routing.provider import Provider
from rotator.routing.tariffs import budgets_of, has_budget, tariff_of

# Token counting has limits of its own, so it is scheduled as a model of its own.
UNMETERED = "#count"
_LEAST = Demand(requests=1, tokens=1, client="")  # what holds this back holds back every call
RECHECK_TRIAL = 1.0  # seconds; the call of a key on trial may turn out to hang


class Hold(NamedTuple):
    """Why a key cannot take a call, and until when."""

    until: float
    kind: Kind
    barred: Barred = Barred.EVERYONE
    limit: Limit | None = None  # the declared one that is spent


class Rotation:
    """The keys of one target, in the order in which they take calls."""

    def __init__(self, provider: Provider, model: str, state: State, pacer: Pacer, health: Health) -> None:
        self.provider, self._model, self._state, self._pacer, self._health = provider, model, state, pacer, health
        self._order = itertools.count()
        self.tariff = tariff_of(provider, model)
        self.load(provider)

    def load(self, provider: Provider | None) -> None:
        """Start again from this provider's keys, or from none. Those that are blocked get parked as they come up."""
        if provider and provider is not self.provider:
            self.provider, self.tariff = provider, tariff_of(provider, self._model)
        self._keys = provider.by_fingerprint if provider else {}
        self._rings = {priority: deque(keys) for priority, keys in provider.tiers.items()} if provider else {}
        self._heap: list[tuple[float, int, Key]] = []
        self._parked: dict[Key, Hold] = {}
        self._reasons: Counter[Kind] = Counter()
        self._limits: dict[Key, list[Limit]] = {}
        declared = self.provider.may_limit(self._model) or has_budget(self.provider)
        self.limited = declared and not self._model.endswith(UNMETERED)
        # Parked keys that the end of another call may free before their time, by the group or window that holds them.
        self.stalled: dict[str, set[Key]] = {}

    def has(self, key: Key) -> bool:
        return key.fingerprint in self._keys

    def limits(self, key: Key) -> list[Limit]:
        if not self.limited:
            return []  # in a large pool, each table by key costs CPU cache misses
        if (limits := self._limits.get(key)) is None:
            amounts = self.provider.limits(key, self._model)
            limits = self._limits[key] = limits_of(key.group, self._model, amounts, self.provider.profile.day_zone)
            for (owner, models), budgets in budgets_of(self.provider, key, self._model).items():
                limits += limits_of(owner, models, budgets, "UTC")
        return limits

    def estimate(self, demand: Demand) -> CostEstimate:
        return estimate_cost(demand.size or Size(demand.tokens, units=1), self.tariff)

    def minute_totals(self) -> dict[str, int]:
        """What all keys together may send in a minute, in each unit that every key has a limit in."""
        groups = {key.group: key for key in self._keys.values()} if self.limited else {}
        declared = [self.provider.limits(key, self._model) for key in groups.values()]
        names = [name for name in ("rpm", "tpm") if declared and all(name in limits for limits in declared)]
        return {name: sum(limits[name] for limits in declared) for name in names}

    def all_keys(self) -> Iterable[Key]:
        return self._keys.values()

    def choose(self, demand: Demand, now: float) -> Key | Unavailable:
        while self._pacer.stirred:
            for key in self.stalled.pop(self._pacer.stirred.pop(), ()):
                self.unpark(key)
        while self._heap and self._heap[0][0] <= now:
            until, _, key = heapq.heappop(self._heap)
            if key in self._parked and self._parked[key].until == until:
                self.unpark(key)
        if demand.required:
            return self._required(demand.required, demand, now)
        preferred = self._keys.get(demand.preferred) if demand.preferred else None
        if preferred and self._assess(preferred, demand, now) is Standing.GOOD:
            return preferred
        return self._next_in_turn(demand, now)

    def holds(self, key: Key, clients: Iterable[str], now: float) -> Hold | None:
        """What would keep the smallest call of one of these clients from the key. It changes nothing."""
        for client in clients:
            found = self._assess(key, Demand(client=client), now)
            if isinstance(found, Hold):
                return self._hold(key, Demand(client=client), now) or found
        return None

    def give_next_turn(self, key: Key) -> None:
        """To a key that has just had one."""
        ring = self._rings.get(key.priority)
        if ring and ring[-1] is key:
            ring.rotate(1)

    def wake(self, group: str, windows: Iterable[str], *, own: bool) -> bool:
        """A call of this group, which counted in these windows, was answered or has ended. True if that unparks a key.

        A call to another model is not its `own`: that frees a place on a key, but says nothing of this model's pace.
        """
        woken = [key for window in windows for key in self.stalled.pop(window, ())]
        if own:
            woken += [key for member in self._pacer.sharing_with(group) for key in self.stalled.pop(member, ())]
        else:
            woken += [key for key in self.stalled.get(group, ()) if self._is_busy(key)]
        for key in woken:
            self.unpark(key)
        return bool(woken)

    def unpark(self, key: Key) -> None:
        if hold := self._parked.pop(key, None):
            self._reasons[hold.kind] -= 1
            if self.provider.sequential and hold.kind is Kind.BUSY:
                self._rings[key.priority].appendleft(key)  # it was not drained, so it is still the one to use
            else:
                self._rings[key.priority].append(key)

    def _is_busy(self, key: Key) -> bool:
        return key in self._parked and self._parked[key].kind is Kind.BUSY

    def _required(self, fingerprint: str, demand: Demand, now: float) -> Key | Unavailable:
        key = self._keys.get(fingerprint)
        if key is None or fingerprint in demand.excluded:
            return Unavailable(inf, Counter([Kind.BAD_KEY]), Barred.ONLY_THIS)
        if hold := self._hold(key, demand, now):
            return Unavailable(inf if hold.kind in SET_ASIDE else hold.until, Counter([hold.kind]), Barred.ONLY_THIS)
        return key

    def _next_in_turn(self, demand: Demand, now: float) -> Key | Unavailable:
        holds: list[Hold] = []  # on keys that another call could use
        passed_over = False
        for ring in self._rings.values():
            second_choice, position = None, 0
            while position < len(ring):
                key = ring[position]
                found = self._assess(key, demand, now)
                if found is Standing.GOOD:
                    if not self.provider.sequential:
                        ring.rotate(-position - 1)
                    return key
                if isinstance(found, Hold) and found.barred is Barred.EVERYONE:
                    del ring[position]
                    self._park(key, found)
                    continue
                if isinstance(found, Hold):
                    holds.append(found)
                elif found is Standing.AVOIDED:
                    second_choice = second_choice or key
                else:
                    passed_over = True
                position += 1
            if second_choice:
                return second_choice
        return self._unavailable(holds, passed_over, now)

    def _unavailable(self, holds: list[Hold], passed_over: bool, now: float) -> Unavailable:
        until = min([self._next_free(now), *(hold.until for hold in holds)])
        reasons = self._reasons + Counter(hold.kind for hold in holds)
        if any(hold.barred is Barred.AS_LARGE for hold in holds):
            return Unavailable(until, reasons, Barred.AS_LARGE)
        return Unavailable(until, reasons, Barred.ONLY_THIS if holds or passed_over else Barred.EVERYONE)

    def _assess(self, key: Key, demand: Demand, now: float) -> Standing | Hold | None:
        """Good, avoided, held, or None if the request has ruled it out."""
        if hold := self._hold(key, demand, now):
            if for_everyone := self._hold(key, _LEAST, now):
                return for_everyone
            if key.fingerprint in demand.excluded:
                return None
            if hold.kind in SET_ASIDE:  # for this client alone
                return Hold(inf, hold.kind, Barred.ONLY_THIS)
            filling_up = hold.kind in (Kind.RATE, Kind.QUOTA) and not self._state.cooldowns.covering(key, self._model)
            return hold._replace(barred=Barred.AS_LARGE if filling_up else Barred.ONLY_THIS)
        if key.fingerprint in demand.excluded:
            return None
        standing = self._health.standing(key.fingerprint, demand.client, now)
        if standing is Standing.ON_TRIAL and not demand.last_resort:
            return Hold(now + RECHECK_TRIAL, Kind.BUSY, Barred.ONLY_THIS)
        if standing is Standing.SHUNNED and not demand.last_resort:
            return Hold(inf, Kind.HANGING, Barred.ONLY_THIS)
        return (
            Standing.GOOD if standing is Standing.GOOD and key.fingerprint not in demand.avoided else Standing.AVOIDED
        )

    def _hold(self, key: Key, demand: Demand, now: float) -> Hold | None:
        """The last to end of the key's rest, its declared limits and its learned pace; else its cap on calls."""
        requests, tokens = demand.requests, demand.tokens
        until, kind = self._state.cooldowns.blocking(key, self._model, now, demand.client)
        spent = None
        if kind not in SET_ASIDE:
            if limits := self.limits(key):
                free_at, limit = self._state.windows.free_at(limits, requests, tokens, now, self.estimate(demand))
                if limit and free_at > until:
                    until, kind, spent = free_at, self._limit_kind(limit, demand, free_at - now), limit
            paced_until, paced = self._pacer.blocking(key.group, requests, tokens, now)
            if paced and paced_until > until:
                until, kind, spent = paced_until, paced, None
        if kind:
            return Hold(until, kind, limit=spent)
        if 0 < key.concurrency <= self._state.in_flight[key.fingerprint]:
            return Hold(inf, Kind.BUSY)
        return None

    def _limit_kind(self, limit: Limit, demand: Demand, wait: float) -> Kind:
        if wait == inf and limit.unit is Unit.MONEY:
            return Kind.UNPRICED if self.estimate(demand).money.prompt == inf else Kind.UNAFFORDABLE
        if wait == inf:
            return Kind.TOO_BIG
        if not limit.zone:
            return Kind.RATE
        return Kind.BUSY if wait < 2 * RECHECK_RESERVED else Kind.QUOTA

    def _park(self, key: Key, hold: Hold) -> None:
        self._parked[key] = hold
        self._reasons[hold.kind] += 1
        if hold.kind not in SET_ASIDE:
            self.stalled.setdefault(hold.limit.window if hold.limit else key.group, set()).add(key)
        if hold.until < inf:
            heapq.heappush(self._heap, (hold.until, next(self._order), key))
        if len(self._heap) > 2 * len(self._parked) + 64:  # keys woken early leave their entries behind
            timed = [(key, hold) for key, hold in self._parked.items() if hold.until < inf]
            self._heap = [(hold.until, next(self._order), key) for key, hold in timed]
            heapq.heapify(self._heap)

    def _next_free(self, now: float) -> float:
        """When the first parked key frees, unless all are set aside."""
        while self._heap and any(count and kind not in SET_ASIDE for kind, count in self._reasons.items()):
            until, _, key = self._heap[0]
            if key not in self._parked or self._parked[key].until != until:
                heapq.heappop(self._heap)
                continue
            hold = self._hold(key, _LEAST, now)
            if hold is None or hold.until <= until:
                return until
            # Its rest grew while it was parked.
            self._reasons[self._parked[key].kind] -= 1
            heapq.heappop(self._heap)
            self._park(key, hold)
        return inf
