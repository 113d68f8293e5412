"""Whose fault a failure was, going by what happened and not only by what was said.

A verdict is a first guess. A key that refuses a request which another key then answers is at fault, whatever
it said. A request that is refused alike by two keys which have been answering is at fault, whatever they said.
"""

from enum import Enum, auto
from typing import NamedTuple

from rotator.failures.classify import ClassifiedError
from rotator.failures.rules import KEY_FAULTS, PROVIDER_FAULTS, Certainty, Kind


class Credit(Enum):
    """What a key's word about a request is worth."""

    NONE = auto()  # it has never answered
    DOUBTED = auto()  # it has been refusing while other keys answer
    GOOD = auto()  # it has been answering
    PROVEN = auto()  # it has answered a call that was sent after this one


class Refusal(NamedTuple):
    """One failed call of a request."""

    verdict: ClassifiedError
    credit: Credit


def blames_the_key(verdict: ClassifiedError) -> bool:
    """Whether the words themselves point to the key. Unless they are certain, a rest can be undone."""
    return verdict.kind in KEY_FAULTS and verdict.certainty is not Certainty.GUESS


def is_unexplained(verdict: ClassifiedError) -> bool:
    """Whether it could be either the key's fault or the request's."""
    not_the_key = (Kind.UNREACHABLE, Kind.STALE, Kind.TOO_BIG, Kind.FOREIGN, Kind.UNAFFORDABLE)
    return not blames_the_key(verdict) and verdict.kind not in not_the_key


def _refused_alike(refusals: list[Refusal]) -> bool:
    """Whether two keys that have been answering gave the last refusal."""
    last = refusals[-1].verdict
    credible = [refusal for refusal in refusals if refusal.credit in (Credit.GOOD, Credit.PROVEN)]
    return sum(refusal.verdict.is_like(last) for refusal in credible) >= 2


def request_at_fault(refusals: list[Refusal], suspected: bool) -> bool:
    """Whether asking further keys would be a waste. `suspected`: an earlier call already pointed to the request."""
    verdict, credit = refusals[-1]
    if verdict.kind in PROVIDER_FAULTS:
        if verdict.code == "rotator_loop" or (verdict.kind is Kind.BLOCKED and not verdict.replied):
            return True
        # A 5xx is cheap and every key is owed its turn, but a call that timed out may be billed.
        return verdict.kind is Kind.TIMEOUT and not verdict.replied and _refused_alike(refusals)
    plain = verdict.client_error or (verdict.kind is Kind.OVERFULL and verdict.certainty is not Certainty.GUESS)
    if (plain or suspected) and credit is not Credit.DOUBTED:
        return True
    return credit is Credit.PROVEN or _refused_alike(refusals)
