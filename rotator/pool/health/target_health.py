"""Turns the outcomes of one target's calls into cooldowns, failure rates and circuit breaker state.

An error that clearly blames the key takes effect at once. Any other error takes effect when its request ends, through
`charge`, because only then is it known whether another key could answer.
"""

from rotator.failures.attempt_log import FailedCall, V
from rotator.failures.attribution import ChargeKind
from rotator.failures.classify import ClassifiedError
from rotator.failures.demand import Demand, Scope
from rotator.failures.rules import KEY_FAULTS, LIMITS, Certainty, Kind
from rotator.model.key import Key
from rotator.pool.health.breaker import CircuitBreaker
from rotator.pool.health.cooldowns import Cause, variants_of
from rotator.pool.health.evidence import Evidence
from rotator.pool.health.key_health import Event
from rotator.pool.state import State
from rotator.routing.provider import Provider

SET_ASIDE_ABOVE = 0.5  # a failure rate: two failures in a row
CLEARLY_BETTER = 0.3  # another key's failure rate must be this much lower, or the failures may be common to all


class TargetHealth:
    """The health of one model at one provider, and of its keys there."""

    def __init__(self, model: str, state: State) -> None:
        self._model, self._state, self._keys = model, state, state.health
        self.evidence, self.breaker = Evidence(), CircuitBreaker()

    def on_sent(self, key: Key, call: object, demand: Demand, now: float) -> bool:
        """Notes a new lease. Returns True if its call is a probe of the key."""
        self.evidence.on_sent(key.fingerprint, call, demand.client, now)
        self.breaker.on_sent(demand, now)
        return self._keys.has_record_of(key) and self._keys.on_sent(key, self._model, demand, now)

    def on_ended(self, key: Key, call: object, demand: Demand) -> None:
        self.evidence.on_ended(key.fingerprint, call)
        self._keys.end_trial(key, self._model, demand)

    def lift_cooldowns(
        self, provider: Provider, key: Key, demand: Demand, started: float, *, is_probe: bool, is_whole: bool
    ) -> None:
        """Ends the cooldowns that a call's output shows to be over.

        It is called at the first output, and again with `is_whole` when the answer is complete. Only a complete answer
        ends a FAILING cooldown.
        """
        disproved = [
            cooldown
            for cooldown in self._keys.on_model(key, self._model)
            if cooldown.scope.covers(demand) and is_whole == (cooldown.kind is Kind.FAILING)
        ]
        for lifted in self._keys.lift(disproved, Event.PROBE_ANSWERED if is_probe else Event.ANSWERED, started):
            if started < lifted.until and lifted.kind in KEY_FAULTS:
                self._keys.lift_alike(lifted, provider.keys)

    def record_answer(self, key: Key, demand: Demand) -> None:
        """Counts an answer that completed successfully."""
        if failures := self.evidence.failures(key.fingerprint):
            failures.record_answer(demand)
        self.breaker.record_answer(demand)

    def record_limit(
        self, provider: Provider, key: Key, demand: Demand, error: ClassifiedError, seconds: float, tokens: int
    ) -> None:
        """Cools the key for `seconds` after a rate limit or quota error, for calls of at least `tokens` tokens."""
        cause, shared_limit = self._cause(demand, error), provider.profile.free_variants_limit
        is_shared = shared_limit and shared_limit in error.summary and provider.profile.is_free_variant(self._model)
        model = variants_of(self._model) if is_shared else self._model
        self._keys.cool(key, model, cause._replace(seconds=seconds, scope=cause.scope._replace(tokens=tokens)))

    def record_rejection(self, key: Key, demand: Demand, error: ClassifiedError, now: float) -> None:
        """Sets the key aside for an error that blames it, unless that is uncertain and the key answered recently."""
        if error.certainty is Certainty.CERTAIN or not self.evidence.is_answering(key.fingerprint, now):
            self._keys.cool(key, self._model, self._cause(demand, error))

    def record_hang(self, key: Key, demand: Demand, started: float, now: float) -> None:
        """Counts a hung call as a failure of the key, and makes the key a last resort for calls like it."""
        scope = self._scope(demand)
        self.evidence.failures_to_change(key.fingerprint).record_failure(scope, started, now)
        self._keys.cool(key, self._model, Cause(Kind.HANGING, "It is used only as a last resort.", scope=scope))

    def record_cut(self, provider: Provider, key: Key, demand: Demand, started: float, now: float) -> None:
        """Counts a stream that broke off against its key and its target, since no retry can tell which was at fault."""
        self.breaker.record_failure(self._scope(demand), now, hung=False)
        self.evidence.failures_to_change(key.fingerprint).record_failure(self._scope(demand), started, now)
        other = self.evidence.control_key(provider, demand, [key.fingerprint])
        if other and self.evidence.is_answering(other, now):
            self._set_aside_if_worse(key, other, demand, Cause(Kind.FAILING, "It cuts streams that other keys finish."))

    def charge(self, kind: ChargeKind, call: FailedCall[V], key: Key, answering_key: str, now: float) -> None:
        """Applies one finding of `attribute` about a failed call, once the call's request has ended."""
        demand, error = call.view.demand, call.error
        match kind:
            case ChargeKind.CONFIRMED:
                self._confirm(key, call)
            case ChargeKind.KEY_FAILED:
                self.evidence.failures_to_change(call.key).record_failure(self._scope(demand), call.began, call.ended)
                self._set_aside_if_worse(key, answering_key, demand, _as_fault_of_the_key(error))
            case ChargeKind.REQUEST_FAILED:
                self.evidence.on_request_at_fault(call.key, demand, now)
            case ChargeKind.UNPROVEN if self.evidence.only_fails(call.key, now):
                # A cooldown of zero seconds blocks no call, but shows the key as on trial instead of ready.
                self._keys.cool(key, self._model, Cause(error.kind, error.summary, seconds=0))
            case ChargeKind.TARGET_FAILED:
                self.breaker.record_failure(self._scope(demand), now, hung=error.has_hung)

    def _confirm(self, key: Key, call: FailedCall[V]) -> None:
        """Makes a provisional cooldown certain and extends it to all clients.

        If no cooldown was started because the key had answered recently, it starts one now.
        """
        cause = self._cause(call.view.demand, call.error)
        for_all = cause.scope._replace(client="")
        if self._keys.widen(key, self._model, cause, for_all) or cause.kind in LIMITS or not cause.provisional:
            return
        if not self.evidence.answered_after(call.key, call.began):
            self._keys.cool(key, self._model, cause._replace(scope=for_all, provisional=False))

    def _set_aside_if_worse(self, key: Key, other: str, demand: Demand, cause: Cause) -> None:
        """Sets the key aside provisionally, in each scope where it fails clearly more often than the `other` key."""
        threshold = max(SET_ASIDE_ABOVE, self.evidence.failures(other).of(demand) + CLEARLY_BETTER)
        for scope in self.evidence.failures(key.fingerprint).above(threshold):
            if scope.covers(demand):
                self._keys.cool(key, self._model, cause._replace(scope=scope, provisional=True))

    def _scope(self, demand: Demand) -> Scope:
        scope = Scope.like(demand)
        return scope if self._state.has_several_clients else scope._replace(client="")

    def _cause(self, demand: Demand, error: ClassifiedError) -> Cause:
        """Returns the cooldown for an error that blames the key.

        If the request could have caused the error, the cooldown applies only to that request's client, until a second
        client gets the same error or another key answers the request. Any request can cause a 429.
        """
        provisional = error.certainty is not Certainty.CERTAIN
        client = self._scope(demand).client if provisional or error.kind is Kind.RATE else ""
        tier = "" if self._keys.rules[error.kind].all_models else demand.tier
        return Cause(error.kind, error.summary, _stated_seconds(error), Scope(client, tier), provisional)


def _stated_seconds(error: ClassifiedError) -> float | None:
    """Returns the error's stated wait if it is reliable. Among errors that set a key aside, only NO_CREDIT's is."""
    return max(error.wait, 1) if error.kind is Kind.NO_CREDIT and error.wait is not None else None


def _as_fault_of_the_key(error: ClassifiedError) -> Cause:
    """Returns the cooldown for an error that was attributed to the key because another key answered."""
    if error.kind in KEY_FAULTS:  # the classification was right
        return Cause(error.kind, error.summary, _stated_seconds(error))
    how = f"with {error.status}" if error.replied else f"({error.kind.value})"
    return Cause(Kind.FAILING, f"It fails {how} where other keys answer.")
