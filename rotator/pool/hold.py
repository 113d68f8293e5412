"""Describes why a key cannot take a call. Cooldowns, declared limits and learned limits all answer in this form."""

from collections.abc import Hashable
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from rotator.failures.demand import EVERY_CALL, Scope
from rotator.failures.rules import SET_ASIDE, Kind


class LastResort(Enum):
    """What a request that finds no other key may do about a hold."""

    NOTHING = auto()
    PROBE = auto()  # the hold is provisional, and a few calls may test it early
    IGNORE = auto()


class Hold(NamedTuple):
    """One reason why a key cannot take a call."""

    until: float
    kind: Kind
    waits_on: Hashable  # a key, a quota group, a window or a limiter; a change to it may end the hold sooner
    detail: str = ""
    probe_at: float = inf  # when one call may test it, if that is before `until`
    last_resort: LastResort = LastResort.NOTHING
    scope: Scope = EVERY_CALL  # of a cooldown
    is_cooldown: bool = False
    is_for_every_call: bool = False  # if True, there is no need to check whether it blocks the smallest call too

    @property
    def is_lasting(self) -> bool:
        """Whether waiting is unlikely to end it."""
        return self.kind in SET_ASIDE or (self.until == inf and self.kind is not Kind.BUSY)


def strongest(holds: list[Hold]) -> Hold:
    """Returns the hold that best describes the key. Its `probe_at` is the time when all the holds allow a probe."""
    if len(holds) == 1:
        return holds[0]
    hold = max(holds, key=_strength)
    return hold._replace(probe_at=max(min(one.probe_at, one.until) for one in holds), is_for_every_call=False)


def _strength(hold: Hold) -> tuple[bool, bool, bool, float]:
    is_cap_on_calls = hold.kind is Kind.BUSY and hold.until == inf  # a concurrency cap has no known end, but ends soon
    return hold.last_resort is not LastResort.IGNORE, hold.kind in SET_ASIDE, not is_cap_on_calls, hold.until
