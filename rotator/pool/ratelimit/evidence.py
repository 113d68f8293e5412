"""Decides whether refusals are the mark of a limiter, or strays, or the doing of one request or client."""

import itertools
from collections.abc import Reversible
from typing import NamedTuple

from cachetools import FIFOCache

from rotator.pool.ratelimit.history import MEMORY, CallSample, Sender

STRETCH, DENSE = 12, 3  # so many calls in a row, of which so many were refused
LIMITER_RUNS = 3
MAX_SENDERS = 4096


class _Runs(NamedTuple):
    """A group's runs of 503s."""

    number: int
    latest: float
    has_ended: bool


class Senders:
    """Remembers which clients, on which service tiers, the target has answered."""

    def __init__(self) -> None:
        self._was_answered: FIFOCache[Sender, bool] = FIFOCache(MAX_SENDERS)

    def is_believed(self, sender: Sender) -> bool:
        """Returns whether its refusals say anything about others' calls. One never answered may be the cause."""
        return self._was_answered.get(sender, False) or len(self._was_answered) == 1

    def on_sent(self, call: CallSample) -> bool:
        """Notes a call. Returns True if it ends the belief in a sender that was believed only for being alone."""
        if call.sender in self._was_answered:
            return False
        was_alone = len(self._was_answered) == 1 and not any(self._was_answered.values())
        self._was_answered[call.sender] = False
        return was_alone

    def on_answered(self, call: CallSample) -> None:
        if not self._was_answered.get(call.sender):
            self._was_answered[call.sender] = True


class Overloads:
    """Tells a limiter's 503s from an outage's: a limiter lets calls through between them, again and again."""

    def __init__(self) -> None:
        self._runs: dict[str, _Runs] = {}  # by group

    def is_limiter(self, call: CallSample) -> bool:
        """Counts a call that got a 503, and returns whether its group's 503s are taken for a limiter's."""
        runs = self._runs.get(call.group)
        if runs is None or call.heard > runs.latest + MEMORY:
            runs = _Runs(0, call.heard, has_ended=True)
        self._runs[call.group] = _Runs(runs.number + runs.has_ended, call.heard, has_ended=False)
        return self._runs[call.group].number >= LIMITER_RUNS

    def on_answered(self, call: CallSample) -> None:
        if (runs := self._runs.get(call.group)) and not runs.has_ended:
            self._runs[call.group] = runs._replace(has_ended=True)


def dense_refusals(calls: Reversible[CallSample], latest: CallSample) -> list[CallSample]:
    """Returns the refusals in the stretch of calls that ends with `latest`, if they call for pacing; else none."""
    backwards = itertools.dropwhile(lambda call: call is not latest, reversed(calls))
    stretch = list(itertools.islice(backwards, STRETCH))
    refusals = [call for call in stretch if call.refused]
    if len(refusals) < DENSE:
        return []
    answered = [call for call in stretch if not call.refused and call.sent > refusals[-1].heard]
    senders = {call.sender for call in refusals}
    if len(senders) == 1 and any(call.sender not in senders for call in answered):
        return []
    if answered and sum(not call.repeat for call in refusals) < 2:
        return []
    return refusals
