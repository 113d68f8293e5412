"""Decides, once a request has ended, whether each failure was the fault of a key, the target or the request.

An error's kind is only a first guess. If a key fails a request and another key then answers it, the first key is at
fault, whatever its error said. If several keys fail a request, that is no evidence against any one of them.
"""

from collections.abc import Hashable, Iterator
from enum import Enum, auto
from typing import Generic, NamedTuple

from rotator.failures.attempt_log import AttemptLog, FailedCall, V, last_of_each_key
from rotator.failures.demand import SMALL_PROMPT
from rotator.failures.policy import FREE_CALLS, wasted
from rotator.failures.rules import KEY_FAULTS, PROVIDER_FAULTS


class ChargeKind(Enum):
    """What the end of a request shows about one of its failed calls."""

    CONFIRMED = auto()  # the error blamed the key, and another key answered
    KEY_FAILED = auto()  # the error did not say whose fault it was, and another key answered
    REQUEST_FAILED = auto()  # other keys failed it too
    UNPROVEN = auto()  # the error may be about the key, but no other key answered
    TARGET_FAILED = auto()  # it counts towards opening the circuit breaker
    WASTED = auto()  # it counts against the client's retry budget


class Charge(NamedTuple, Generic[V]):
    """One finding of the attribution, with the failed call that it is about."""

    kind: ChargeKind
    call: FailedCall[V]


class Winner(NamedTuple):
    """The target and key that answered a request."""

    target: Hashable
    key: str


def attribute(log: AttemptLog[V], winner: Winner | None) -> list[Charge[V]]:
    """Returns the charges for a finished request. `winner` is None if the request was not answered."""
    charges: list[Charge[V]] = []
    for target, calls in log.by_target().items():
        charges += _where_answered(calls, winner.key) if winner and winner.target == target else _where_failed(calls)
    return charges


def _where_answered(calls: list[FailedCall[V]], answering_key: str) -> Iterator[Charge[V]]:
    for call in last_of_each_key(calls):
        if call.key == answering_key:
            continue
        if call.error.blames_the_key:
            yield Charge(ChargeKind.CONFIRMED, call)
        elif _may_be_the_keys_fault(call) and not (call.error.may_be_limit and call.view.is_paced(call.key)):
            yield Charge(ChargeKind.KEY_FAILED, call)


def _where_failed(calls: list[FailedCall[V]]) -> Iterator[Charge[V]]:
    unexplained = [call for call in last_of_each_key(calls) if _may_be_the_keys_fault(call)]
    for call in unexplained:
        if len(unexplained) > 1:
            yield Charge(ChargeKind.REQUEST_FAILED, call)
        if call.error.kind in KEY_FAULTS:
            yield Charge(ChargeKind.UNPROVEN, call)
    # One request is one piece of evidence against a target, however many keys it failed on.
    if faults := [call for call in calls if call.error.kind in PROVIDER_FAULTS]:
        yield Charge(ChargeKind.TARGET_FAILED, faults[-1])
    if calls[-1].view.has_scarce_quota:
        yield from (Charge(ChargeKind.WASTED, call) for call in wasted(calls)[FREE_CALLS:] if not call.was_charged)


def _may_be_the_keys_fault(call: FailedCall[V]) -> bool:
    return call.error.may_be_the_keys_fault(is_small=call.view.demand.tokens <= SMALL_PROMPT)
