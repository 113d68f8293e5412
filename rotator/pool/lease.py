"""The right to make one call with one key, and what the pool learns from how the call ends."""

from collections.abc import Mapping
from math import inf
from typing import Protocol

from rotator.failures.blame import blames_the_key
from rotator.failures.classify import ClassifiedError
from rotator.failures.rules import LIMITS, PROVIDER_FAULTS, Certainty, Kind
from rotator.limits.declared import Unit
from rotator.limits.estimate import microdollars
from rotator.limits.windows import Debit
from rotator.model.key import Key
from rotator.model.price import MICRODOLLARS
from rotator.model.usage import NOTHING_USED, Usage
from rotator.pool.cooldowns import Cause
from rotator.pool.demand import Demand, Room
from rotator.pool.state import State
from rotator.pool.upstream import Candidate
from rotator.routing.provider import Target
from rotator.routing.snapshot import Snapshot

LONG_HOLD = 300  # seconds; longer than any pace, so only a provider's own count can call for it


class Lessor(Protocol):
    """The pool, as its leases see it."""

    state: State
    snapshot: Snapshot

    @property
    def has_several_clients(self) -> bool: ...

    def wake(self, lease: "Lease") -> None: ...

    def restart(self) -> None: ...


class Lease:
    """Holds a call's place on its key and in the key's limits. Releasing it twice is harmless."""

    def __init__(self, pool: Lessor, candidate: Candidate, key: Key, now: float) -> None:
        state, upstream, demand = pool.state, candidate.upstream, candidate.demand
        self.candidate, self.key, self.started = candidate, key, now
        # The provider as it is configured now, so that a key goes only to its own base URL.
        self.target = Target(upstream.rotation.provider, candidate.target.model)
        self._pool, self._state, self._upstream, self._released = pool, state, upstream, False
        self._call = upstream.pacer.admit(key.group, demand, now)
        self.price = upstream.rotation.tariff.price
        self.debits = self._debit(demand, now) if upstream.rotation.limited else []
        state.cooldowns.admit(key, upstream.model, now)
        state.in_flight[key.fingerprint] += 1
        upstream.health.sent(key.fingerprint, self, demand.client, now)

    @property
    def revoked(self) -> bool:
        """Whether a reload has since removed the key."""
        return not self._upstream.rotation.has(self.key)

    @property
    def doubt(self) -> str:
        """A name for its request, under which the rests that the request causes can be undone."""
        return f"{id(self._pool):x}.{id(self.candidate):x}.{self.candidate.demand.ticket}"

    def room(self) -> Room:
        now = self._state.now()
        requests, tokens = self._upstream.pacer.room(self._call, now)
        for debit in self.debits:
            left = self._state.windows.left(debit.limit, now) + debit.amount
            if debit.limit.unit is Unit.REQUESTS:
                requests = min(requests, left)
            elif debit.limit.unit is Unit.TOKENS:
                tokens = min(tokens, left)
            elif self.price and self.price.rates and self.price.rates.input:
                tokens = min(tokens, left / MICRODOLLARS / self.price.rates.input)
        return Room(requests, tokens)

    def resize(self, requests: int, tokens: int) -> None:
        """Change the size of a call that has no output, and that the store has not yet confirmed."""
        self._upstream.pacer.resize(self._call, requests, tokens)
        if self.debits:
            self._state.refund(self.debits)
            self.debits = self._debit(Demand(requests, tokens), self._state.now())

    def depart(self, now: float) -> None:
        """The call is going out."""
        self._upstream.pacer.departed(self._call, now)

    def succeed(self, route: str, headers: Mapping[str, str]) -> None:
        """The call has given its first output."""
        upstream, client, now = self._upstream, self.candidate.demand.client, self._state.now()
        upstream.pacer.answered(self._call, headers, now)
        upstream.health.ended(self.key.fingerprint, self)
        upstream.health.answered(self.key.fingerprint, client, self.started, now)
        upstream.answered(route, client, now)
        # If the key was resting in doubt, the others that rested on the same evidence may be sound too.
        doubt = self._state.cooldowns.succeed(self.key, upstream.model, self.started)
        if doubt and self._state.cooldowns.undo(doubt, now):
            self._state.faults.undo(doubt, now)
            self._pool.restart()
        self._state.faults.answered(self.key, upstream.model, self.started, now)
        self._share_a_long_hold(now)
        self._pool.wake(self)

    def fail(self, verdict: ClassifiedError, used: Usage = NOTHING_USED) -> None:
        """Act on what is plain from the reply alone, and release the key."""
        kind, now = verdict.kind, self._state.now()
        certain = verdict.certainty is Certainty.CERTAIN
        if kind in LIMITS:
            if (seconds := self._upstream.pacer.refused(self._call, self.candidate.demand, verdict, now)) is not None:
                self._rest_on_words(Cause(kind, verdict.summary, seconds), certain)
        elif blames_the_key(verdict):
            if certain or not self._upstream.health.answering(self.key.fingerprint, now):
                self._rest_on_words(Cause.of(verdict), certain)
        elif kind is Kind.TIMEOUT and not verdict.replied:
            self._note_hang(now)
        elif kind in PROVIDER_FAULTS:
            self._note_outage(now, hung=False)
        # A model that does not exist has no quota to count against, and callers can invent any number of them.
        no_such_model = kind in (Kind.NO_MODEL, Kind.NO_ROUTE) and not self._upstream.served
        never_read = kind in (Kind.UNREACHABLE, Kind.STALE)
        # A call that timed out may have been billed, so its estimate stands.
        self.release(
            None if kind is Kind.TIMEOUT and not used.total else used, counted=not (never_read or no_such_model)
        )

    def rest(self, cause: Cause) -> None:
        set_aside = self._pool.snapshot.settings.set_aside
        self._state.cooldowns.rest(self.key, self._upstream.model, cause, self.started, self._state.now(), set_aside)
        self.note_fault(cause)

    def note_fault(self, cause: Cause) -> None:
        """For the operator to see. It holds no call back."""
        state = self._state
        state.faults.note(self.key, self._upstream.model, cause.kind, cause.detail, state.now(), cause.doubt)

    def abandon(self) -> None:
        """The caller left before the first output."""
        self._note_hang(self._state.now())
        self.release()

    def release(self, used: Usage | None = None, *, counted: bool = True) -> None:
        """If it is not known what was `used`, the prompt's estimate stands."""
        if self._released:
            return
        self._released = True
        state, tokens = self._state, used and used.input + used.output
        if self.debits:
            state.settle(self.debits, tokens, used and microdollars(self.price, used), counted=counted)
        self._upstream.pacer.ended(self._call, tokens, state.now())
        self._upstream.health.ended(self.key.fingerprint, self)
        if others := state.in_flight.pop(self.key.fingerprint) - 1:
            state.in_flight[self.key.fingerprint] = others
        self._pool.wake(self)

    def cancel(self) -> None:
        """Release a lease that was never confirmed or used."""
        if not self._released:
            self._state.refund(self.debits)
            self._upstream.pacer.cancel(self._call)
            self.release()

    def _debit(self, demand: Demand, now: float) -> list[Debit]:
        rotation = self._upstream.rotation
        limits, estimate = rotation.limits(self.key), rotation.estimate(demand)
        return self._state.windows.debit(limits, demand.requests, demand.tokens, now, estimate)

    def _rest_on_words(self, cause: Cause, certain: bool) -> None:
        if not certain:
            several_clients = self._pool.has_several_clients
            cause = cause._replace(doubt=self.doubt, client=self.candidate.demand.client if several_clients else "")
        self.rest(cause)

    def _share_a_long_hold(self, now: float) -> None:
        """What headers teach stays in this process. As a rest, it reaches the others and outlives a restart."""
        until, kind = self._upstream.pacer.blocking(self.key.group, 1, 1, now)
        if kind is Kind.RATE and now + LONG_HOLD < until < inf:
            self.rest(Cause(kind, "The provider's headers said that nothing is left.", until - now))

    def _note_hang(self, now: float) -> None:
        if self._upstream.health.gave_up(self.key.fingerprint, self.candidate.demand.client, self.started, now):
            self._note_outage(now, hung=True)

    def _note_outage(self, now: float, *, hung: bool) -> None:
        demand, keys = self.candidate.demand, len(self.target.provider.keys)
        self._upstream.outage.failed(self.key.fingerprint, keys, demand.ticket, demand.client, now, hung=hung)
