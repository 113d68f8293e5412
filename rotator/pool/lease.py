"""The right to make one call with one key, and what the pool learns from how the call ends."""

from collections.abc import Callable, Mapping
from math import inf
from typing import NamedTuple

from rotator.failures.rules import KEY_FAULTS, PROVIDER_FAULTS, SET_ASIDE, Kind
from rotator.failures.verdicts import Verdict
from rotator.model.key import Key
from rotator.pool.pace import Pace
from rotator.pool.state import State
from rotator.pool.upstream import Candidate
from rotator.routing.provider import Target


class Room(NamedTuple):
    """The most that a call could grow to."""

    requests: float
    tokens: float


class Lease:
    """Holds a call's place on its key and in the key's limits. Releasing it twice is harmless."""

    def __init__(self, state: State, candidate: Candidate, key: Key, now: float, wake: Callable[[Key], None]) -> None:
        """`wake` lets waiting calls look again at a key."""
        rotation, demand = candidate.upstream.rotation, candidate.demand
        self.candidate, self.key, self.started = candidate, key, now
        # The provider as it is configured now, so that a key goes only to its own base URL.
        self.target = Target(rotation.provider, candidate.target.model)
        self._state, self._wake, self._released = state, wake, False
        self._pace = rotation.paces.get(key.group) or rotation.paces.setdefault(key.group, Pace())
        self._serial = self._pace.admit(demand.requests, demand.tokens, now)
        limits = rotation.limits(key)
        self.debits = state.windows.debit(limits, demand.requests, demand.tokens, now) if limits else []
        state.cooldowns.admit(key, rotation.model, now)
        state.in_flight[key.fingerprint] += 1

    @property
    def revoked(self) -> bool:
        """Whether a reload has since removed the key."""
        return not self.candidate.upstream.rotation.has(self.key)

    def room(self) -> Room:
        demand, now = self.candidate.demand, self._state.now()
        requests, tokens = [inf], [inf]
        for debit in self.debits:
            left = self._state.windows.left(debit.limit, now) + debit.amount
            (tokens if debit.limit.tokens else requests).append(left)
        for allowance in self._pace.allowances.values():
            fresh = now < allowance.seen + allowance.reset
            left = allowance.left + (demand.tokens if allowance.tokens else demand.requests)
            if (most := left if fresh else allowance.limit) > 0:
                (tokens if allowance.tokens else requests).append(most)
        return Room(min(requests), min(tokens))

    def resize(self, requests: int, tokens: int) -> None:
        """Change the size of a call that the store has not yet confirmed."""
        demand = self.candidate.demand
        self._pace.charge(requests - demand.requests, tokens - demand.tokens)
        demand.requests, demand.tokens = requests, tokens
        for debit in self.debits:
            amount = tokens if debit.limit.tokens else requests
            self._state.windows.get(debit.limit.window).add(debit.expiry, amount - debit.amount)
            debit.amount = amount

    def succeed(self, route: str, headers: Mapping[str, str]) -> None:
        """The call has given its first output."""
        upstream = self.candidate.upstream
        self._state.cooldowns.succeed(self.key, upstream.rotation.model, self.started)
        self._pace.answered(self._serial, headers, self._state.now())
        upstream.health.succeed()
        upstream.served.add(route)
        self._wake(self.key)

    def fail(self, verdict: Verdict, set_aside: float, tokens: int = 0) -> None:
        upstream, kind, now = self.candidate.upstream, verdict.kind, self._state.now()
        if kind in KEY_FAULTS:
            model = upstream.rotation.model
            cooldown = self._state.cooldowns.strike(self.key, model, verdict, self.started, now, set_aside)
            if kind not in SET_ASIDE:
                self._pace.refused(cooldown.until, now)
        elif kind in PROVIDER_FAULTS:
            upstream.health.fail(now)
        # A model that does not exist has no quota to count against, and callers can invent any number of them.
        unknown_model = not upstream.served and (kind is Kind.NO_MODEL or kind is Kind.NO_ROUTE)
        # A call that timed out may have been billed, so its estimate stands.
        used = None if kind is Kind.TIMEOUT else tokens
        self.release(used, counted=kind is not Kind.UNREACHABLE and not unknown_model)

    def release(self, tokens: int | None = None, *, counted: bool = True) -> None:
        """`tokens` replaces the estimate, if it is known."""
        if self._released:
            return
        self._released = True
        state = self._state
        if self.debits and tokens is not None:
            state.settle(self.debits, tokens, counted=counted)
        self._pace.abandoned(self._serial)
        if others := state.in_flight.pop(self.key.fingerprint) - 1:
            state.in_flight[self.key.fingerprint] = others
        self._wake(self.key)

    def cancel(self) -> None:
        """Release a lease that was never confirmed or used."""
        if not self._released:
            demand = self.candidate.demand
            self._state.refund(self.debits)
            self._pace.charge(-demand.requests, -demand.tokens)
            self.release()
