"""Picks the key for a call to one target, or says when one will be free.

Keys that may be usable sit in a ring for each priority, and take turns. One that is found to be held for every call
is parked. When a ring has no key to give, one of its held keys may be probed before the next priority is tried.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from itertools import chain
from math import inf

from rotator.failures.demand import Barred, Demand, KeyChoice, Unavailable
from rotator.failures.rules import SET_ASIDE, Kind
from rotator.model.key import Key
from rotator.pool.health.evidence import Evidence, Rank
from rotator.pool.hold import Hold, LastResort, strongest
from rotator.pool.key_limits import KeyLimits
from rotator.pool.parking import Parking
from rotator.pool.ratelimit.rate_limits import RateLimits
from rotator.pool.state import State
from rotator.routing.provider import Provider

SMALLEST_CALL = Demand(client="")  # a hold that blocks this call blocks every call


class Rotation:
    """The keys of one target, in the order in which they take calls."""

    def __init__(self, provider: Provider, model: str, state: State, learned: RateLimits, evidence: Evidence) -> None:
        self.provider, self._model, self._state = provider, model, state
        self._learned, self._evidence = learned, evidence
        self.declared = KeyLimits(provider, model, state)
        self._parking = Parking((provider.name, model), state.parked, self._give_back)
        self.load(provider)

    def load(self, provider: Provider | None) -> None:
        """Rebuilds the rings from the provider's keys, or empties them. Held keys are parked again when next tried."""
        for key in list(self._parking.holds):
            self._parking.unpark(key)
        if provider and provider is not self.provider:
            self.provider, self.declared = provider, KeyLimits(provider, self._model, self._state)
        self.keys = provider.by_fingerprint if provider else {}
        self._rings = {priority: deque(keys) for priority, keys in provider.tiers.items()} if provider else {}

    def holds(self, key: Key, demand: Demand, now: float) -> list[Hold]:
        """Returns every hold that blocks the call on the key: cooldowns, declared and learned limits, concurrency."""
        holds = self._state.health.holds(key, self._model, demand, now)
        if self.declared.has_limits and (spent := self.declared.hold(key, demand, now)):
            holds.append(spent)
        if paced := self._learned.hold(key.group, demand, now):
            holds.append(paced)
        if 0 < key.concurrency <= self._state.in_flight[key.fingerprint]:
            holds.append(Hold(inf, Kind.BUSY, key.fingerprint))
        return holds

    def free_at(self, demand: Demand, now: float, is_large_enough: Callable[[Key], bool]) -> float:
        """Returns when a key could take the call, if only as a probe. Unlike `choose`, it changes nothing."""
        if self._parking.holds and self._parking.has_any_due(now):
            return now
        soonest = self._parking.next_free()
        for key in filter(is_large_enough, chain(*self._rings.values())):
            if not (holds := self.holds(key, demand, now)) or (hold := strongest(holds)).probe_at <= now:
                return now
            soonest = min(soonest, now + 1 if hold.kind is Kind.BUSY else _worth_waiting_until(hold))
        return soonest

    def choose(self, demand: Demand, choice: KeyChoice, now: float) -> Key | Unavailable:
        """Returns the key for the call, or why there is none.

        A required key is the only choice. Otherwise the preferred key comes first, then each priority's ring and its
        keys that are due for a probe, and then the last resorts if `choice` allows them.
        """
        if self._parking.holds:
            self._parking.advance(now)
        if demand.required:
            return self._required(demand.required, demand, choice, now)
        preferred = self.keys.get(choice.preferred or demand.preferred or "")
        if preferred and self._assess(preferred, demand, choice, now) is Rank.FIRST:
            return preferred
        held: dict[Key, Hold] = {}  # keys that another call could use
        for priority, ring in self._rings.items():
            if key := self._next_in_ring(ring, demand, choice, now, held):
                return key
            due = (key for key in chain(self._parking.due_for_probe, held) if key.priority == priority)
            if choice.may_probe and (key := self._first_usable(due, demand, choice._replace(last_resort=False), now)):
                return key
        if choice.last_resort:
            last_resorts = {key: self._parking.holds[key] for key in self._parking.last_resorts} | held
            in_order = sorted(last_resorts, key=lambda key: (key.priority, last_resorts[key].probe_at))
            if key := self._first_usable(in_order, demand, choice, now):
                return key
        return self._unavailable(list(held.values()), choice, now)

    def give_next_turn(self, key: Key) -> None:
        """Gives the next turn to a key that has just had one."""
        ring = self._rings.get(key.priority)
        if ring and ring[-1] is key:
            ring.rotate(1)

    def _next_in_ring(
        self, ring: deque[Key], demand: Demand, choice: KeyChoice, now: float, held: dict[Key, Hold]
    ) -> Key | None:
        """Returns the ring's next key of Rank.FIRST, or else of Rank.SECOND.

        It parks each key that it finds held for every call, and adds the other held keys to `held`.
        """
        position, chosen = 0, None
        while position < len(ring):
            key = ring[position]
            found = self._assess(key, demand, choice, now)
            if found is Rank.FIRST:
                chosen = position
                break
            if isinstance(found, Hold) and (for_every_call := self._for_every_call(key, found, now)):
                del ring[position]
                self._parking.park(key, for_every_call)
                continue
            if isinstance(found, Hold) and key.fingerprint not in choice.excluded:
                held[key] = found
            elif found is Rank.SECOND and chosen is None:
                chosen = position
            position += 1
        if chosen is None:
            return None
        key = ring[chosen]
        if not self.provider.sequential:
            ring.rotate(-chosen - 1)
        return key

    def _assess(self, key: Key, demand: Demand, choice: KeyChoice, now: float) -> Rank | Hold | None:
        """Returns the key's rank, or its strongest hold, or None if the request has ruled it out."""
        if holds := self.holds(key, demand, now):
            return strongest(holds)
        if key.fingerprint in choice.excluded or key.priority > choice.max_priority:
            return None
        rank = self._evidence.rank(key.fingerprint, demand, now)
        if rank is Rank.LAST:
            return Hold(inf, Kind.HANGING, key.fingerprint, last_resort=LastResort.IGNORE)
        return Rank.SECOND if key.fingerprint in choice.avoided else rank

    def _for_every_call(self, key: Key, found: Hold, now: float) -> Hold | None:
        """Returns the hold that blocks even the smallest call on the key, if there is one."""
        holds = [found] if found.is_for_every_call else self.holds(key, SMALLEST_CALL, now)
        return strongest(holds) if holds else None

    def _first_usable(self, keys: Iterable[Key], demand: Demand, choice: KeyChoice, now: float) -> Key | None:
        """Returns the first of these held keys that the call may use anyway, as a probe or as a last resort."""
        for key in keys:
            if key.fingerprint in choice.excluded:
                continue
            holds = self.holds(key, demand, now)
            hangs = self._evidence.rank(key.fingerprint, demand, now) is Rank.LAST
            if all(_may_bypass(hold, choice, now) for hold in holds) and (choice.last_resort or not hangs):
                return key
        return None

    def _required(self, fingerprint: str, demand: Demand, choice: KeyChoice, now: float) -> Key | Unavailable:
        key = self.keys.get(fingerprint)
        if key is None or fingerprint in choice.excluded:
            return Unavailable(inf, Counter([Kind.BAD_KEY]), Barred.ONLY_THIS)
        holds = self.holds(key, demand, now)
        if all(_may_bypass(hold, choice, now) for hold in holds):
            return key
        hold = strongest(holds)
        return Unavailable(_worth_waiting_until(hold), Counter([hold.kind]), Barred.ONLY_THIS)

    def _unavailable(self, held: list[Hold], choice: KeyChoice, now: float) -> Unavailable:
        until = min([self._parking.next_free(), *map(_worth_waiting_until, held)])
        probe_at = min([self._parking.next_probe(), *(hold.probe_at for hold in held if hold.probe_at > now)])
        reasons = self._parking.reasons + Counter(hold.kind for hold in held)
        if any(hold.kind in (Kind.RATE, Kind.QUOTA) and not hold.is_cooldown for hold in held):
            return Unavailable(until, reasons, Barred.AS_LARGE, probe_at)
        return Unavailable(until, reasons, Barred.ONLY_THIS if held or choice.excluded else Barred.EVERYONE, probe_at)

    def _give_back(self, key: Key, hold: Hold) -> None:
        if self.provider.sequential and hold.kind is Kind.BUSY:
            self._rings[key.priority].appendleft(key)  # its quota is not used up, so it stays first
        else:
            self._rings[key.priority].append(key)


def _may_bypass(hold: Hold, choice: KeyChoice, now: float) -> bool:
    if choice.last_resort and hold.last_resort is LastResort.IGNORE:
        return True
    is_due = hold.probe_at <= now or (choice.last_resort and hold.last_resort is LastResort.PROBE)
    return choice.may_probe and is_due


def _worth_waiting_until(hold: Hold) -> float:
    return inf if hold.kind in SET_ASIDE else hold.until
