"""Defines the lease: the right to make one call with one key. Every call ends through `Lease.finish`."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from rotator.failures.classify import ClassifiedError
from rotator.failures.demand import SMALL_PROMPT, KeyChoice, Room
from rotator.failures.rules import LIMITS, NEVER_ARRIVED, PROVIDER_FAULTS, Certainty, Kind
from rotator.limits.windows import Debit
from rotator.model.key import Key
from rotator.model.price import to_microdollars
from rotator.model.usage import NOTHING_USED, Usage
from rotator.pool.health.cooldowns import Cause
from rotator.pool.state import State
from rotator.pool.upstream import Candidate
from rotator.routing.provider import Target


class Ending(Enum):
    """How a call ended."""

    ANSWERED = auto()  # completely; for a stream, that is at its end and not at its first output
    FAILED = auto()  # before its first output
    CUT = auto()  # after its first output
    LEFT = auto()  # abandoned by its caller, or by us
    BEATEN = auto()  # another call of the same request gave output first
    UNSENT = auto()


class Outcome(NamedTuple):
    """How a call ended, and what it used."""

    ending: Ending
    used: Usage = NOTHING_USED
    cost: float | None = 0.0  # dollars, if the price is known
    error: ClassifiedError | None = None
    was_suspected: bool = False  # the request was already thought to cause errors


UNSENT = Outcome(Ending.UNSENT)


class Lease:
    """Holds a call's concurrency slot on its key, and its debits in the limits. Finishing it twice is harmless."""

    def __init__(
        self,
        state: State,
        candidate: Candidate,
        choice: KeyChoice,
        key: Key,
        wake: "Callable[[Lease], None]",
        now: float,
    ) -> None:
        """`wake` is called whenever the lease has done something that may let other calls go."""
        upstream, demand = candidate.upstream, candidate.demand
        self.candidate, self.choice, self.key, self.started = candidate, choice, key, now
        # The provider as it is configured now, so that a key goes only to its own base URL.
        self.target = Target(upstream.rotation.provider, candidate.target.model)
        self._state, self._upstream, self._demand, self._wake = state, upstream, demand, wake
        self._declared, self.finished = upstream.rotation.declared, inf
        self.is_open, self.has_output, self.has_hung = True, False, False
        self.holds_key = True  # a wait stated in its error applies to the key, not only to this request
        self.debits: list[Debit] = []
        self.max_output: int | None = None  # the output cap in tokens that a budget reserved for, if any
        if self._declared.has_limits or state.call_limits.get(demand.client):
            self._debit(now)
        self._sample = upstream.learned.on_sent(key.group, demand, now, is_repeat=choice.rate_limits > 0)
        self.is_probe = upstream.health.on_sent(key, self, demand, now)
        upstream.on_leased(key, demand, choice, now, is_probe=self.is_probe)
        state.in_flight[key.fingerprint] += 1

    @property
    def revoked(self) -> bool:
        """Whether a reload has since removed the key."""
        return self.key.fingerprint not in self._upstream.rotation.keys

    def room(self) -> Room:
        """Returns the most that the call could grow to."""
        now, upstream = self._state.now(), self._upstream
        room = upstream.learned.room(self._sample, now).within(self._declared.room(self.debits, now))
        return room.within(upstream.shares.room(self._demand, now)) if upstream.shares else room

    def resize(self, requests: int, tokens: int) -> None:
        """Changes the size of a call that generates no output tokens, before the store has reserved for it."""
        now, old, upstream = self._state.now(), self._demand, self._upstream
        self._demand = old._replace(requests=requests, tokens=tokens)
        upstream.learned.resize(self._sample, requests, tokens)
        if self.debits:
            self._state.refund(self.debits)
            self._debit(now)
        if upstream.shares:
            upstream.shares.grant(old._replace(requests=requests - old.requests, tokens=tokens - old.tokens), now)

    def on_sending(self, now: float) -> None:
        """Notes that the call is going out."""
        self._upstream.learned.on_departed(self._sample, now)

    def first_output(self, route: str, headers: Mapping[str, str]) -> None:
        """Records that the call has given output, and learns from the reply's rate-limit headers."""
        upstream, key, now = self._upstream, self.key, self._state.now()
        self.has_output = True
        upstream.on_first_output(route, self._demand.client, now)
        upstream.health.evidence.on_first_output(key.fingerprint, self, self._demand, self.started, now)
        self._lift_cooldowns(is_whole=False)
        if seconds := upstream.learned.on_answered(self._sample, headers, now):
            # Header state is local to this process. As a cooldown, it reaches other replicas and survives a restart.
            cause = Cause(Kind.RATE, "The provider's headers said that nothing is left.", seconds)
            self._state.health.cool(key, upstream.model, cause)
        self._wake(self)

    def finish(self, outcome: Outcome) -> None:
        """Ends the call: learns what can be learned from it alone, settles its debits, and frees the key."""
        if not self.is_open:
            return
        self.is_open = False
        state, upstream, key = self._state, self._upstream, self.key
        now = self.finished = state.now()
        upstream.health.on_ended(key, self, self._demand)
        if outcome.ending is Ending.ANSWERED:
            upstream.health.record_answer(key, self._demand)
            self._lift_cooldowns(is_whole=True)
        elif outcome.error:
            self._learn_from(outcome.error, now, was_suspected=outcome.was_suspected)
        elif outcome.ending is Ending.LEFT and not self.has_output:
            self._note_if_hung(now)
        self._settle(outcome, now)
        if others := state.in_flight.pop(key.fingerprint) - 1:
            state.in_flight[key.fingerprint] = others
        self._wake(self)

    def _debit(self, now: float) -> None:
        limits, windows = self._declared.of_call(self.key, self._demand), self._state.windows
        claim = self._declared.claim(limits, self._demand)
        self.max_output, self.debits = windows.max_output(limits, claim, now), windows.debit(limits, claim, now)

    def _lift_cooldowns(self, *, is_whole: bool) -> None:
        if self._state.health.has_record_of(self.key):
            self._upstream.health.lift_cooldowns(
                self.target.provider, self.key, self._demand, self.started, is_probe=self.is_probe, is_whole=is_whole
            )

    def _learn_from(self, error: ClassifiedError, now: float, *, was_suspected: bool) -> None:
        """Updates learned limits and key health from what the error shows alone. Attribution does the rest later."""
        upstream, health, key, demand = self._upstream, self._upstream.health, self.key, self._demand
        if error.kind in LIMITS:
            self.holds_key = not upstream.learned.is_noise(self._sample, error, now)
            if wait := upstream.learned.on_limited(self._sample, error, self.choice.rate_limits, now):
                health.record_limit(self.target.provider, key, demand, error, wait.seconds, wait.min_tokens)
            if error.kind is Kind.QUOTA and error.certainty is Certainty.CERTAIN:
                self._state.on_quota_spent(self.target, key, error)
        elif error.blames_the_key:
            health.record_rejection(key, demand, error, now)
        elif self.has_output:
            if error.kind in PROVIDER_FAULTS:
                health.record_cut(self.target.provider, key, demand, self.started, now)
        elif error.has_hung:
            self._note_if_hung(now)
        elif error.may_be_limit and not was_suspected:
            upstream.learned.on_overloaded(self._sample, error, now)
        if not self.has_output and error.may_be_the_keys_fault(is_small=demand.tokens <= SMALL_PROMPT):
            is_first = health.evidence.on_unexplained_error(key.fingerprint, demand.client, now)
            if is_first and error.client_error and upstream.served:
                upstream.rotation.give_next_turn(key)  # the next request shows whether the key works

    def _note_if_hung(self, now: float) -> None:
        health = self._upstream.health
        self.has_hung = health.evidence.has_hung(self.key.fingerprint, self.started, now)
        if self.has_hung:
            health.record_hang(self.key, self._demand, self.started, now)

    def _settle(self, outcome: Outcome, now: float) -> None:
        ending, used, cost, error, _ = outcome
        if ending is Ending.UNSENT:
            self._state.refund(self.debits)
            self._upstream.learned.cancel(self._sample)
            if shares := self._upstream.shares:
                shares.grant(self._demand._replace(requests=-self._demand.requests, tokens=-self._demand.tokens), now)
            return
        kind, tokens = error and error.kind, used.total
        if self._upstream.shares and tokens:
            self._upstream.shares.settle(self._demand, tokens)
        if self.debits:
            # A model that does not exist has no quota to count against, and callers can invent any number of them.
            no_such_model = kind in (Kind.NO_MODEL, Kind.NO_ROUTE) and not self._upstream.served
            counted = not (no_such_model or kind in NEVER_ARRIVED)
            self._state.settle(self.debits, tokens, None if cost is None else to_microdollars(cost), counted=counted)
        # A provider may or may not have counted a call that it failed, so that is no evidence of its limit.
        is_evidence = ending is not Ending.FAILED or kind in (Kind.TIMEOUT, Kind.EMPTY)
        self._upstream.learned.on_ended(self._sample, tokens, now, is_evidence=is_evidence)
