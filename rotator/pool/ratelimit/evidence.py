"""Decides whether refusals come from a rate limiter, or are random, or are caused by one request or client."""

import itertools
from collections import deque
from collections.abc import Callable, Reversible
from typing import NamedTuple

from cachetools import FIFOCache

from rotator.pool.ratelimit.history import HISTORY_SECONDS, CallSample, Sender

STRETCH, DENSE = 12, 3  # pacing needs DENSE refusals among STRETCH consecutive calls
LIMITER_RUNS = 3  # separate runs of 503s before they are attributed to a limiter
MAX_SENDERS = 4096


class _Runs(NamedTuple):
    """How many runs of 503s a group has had, when the latest 503 came, and whether an answer has followed it."""

    number: int
    latest: float
    has_ended: bool


class Senders:
    """Remembers which clients, on which service tiers, the target has answered."""

    def __init__(self, has_several_clients: Callable[[], bool]) -> None:
        self._has_several_clients = has_several_clients
        self._answered: FIFOCache[Sender, bool] = FIFOCache(MAX_SENDERS)

    def is_believed(self, sender: Sender) -> bool:
        """Returns whether the sender's refusals count as evidence about the shared limiter.

        A client or tier that has never been answered may be causing its own refusals.
        """
        _, tier = sender
        return sender in self._answered or not (tier or self._has_several_clients())

    def on_answered(self, call: CallSample) -> None:
        if call.sender not in self._answered:
            self._answered[call.sender] = True


class LimitStatus:
    """Finds out whether the limiter refuses with 429 or with 503. The other status then means something else.

    A limiter repeatedly lets calls through between runs of 503s. An outage does not.
    """

    def __init__(self) -> None:
        self._runs: dict[str, _Runs] = {}  # by group
        self._were_503: deque[bool] = deque(maxlen=STRETCH)  # the latest refusals before pacing began

    def is_limit(self, call: CallSample, *, is_503: bool, is_pacing: bool) -> bool:
        """Counts a refused call, and returns whether its status is the one that the limiter seems to use."""
        if is_503 and self._count_run(call) < LIMITER_RUNS:
            return False
        if not is_pacing:
            self._were_503.append(is_503)
        return is_503 == (2 * sum(self._were_503) > len(self._were_503))

    def on_answered(self, call: CallSample) -> None:
        if (runs := self._runs.get(call.group)) and not runs.has_ended:
            self._runs[call.group] = runs._replace(has_ended=True)

    def _count_run(self, call: CallSample) -> int:
        runs = self._runs.get(call.group)
        earlier = runs.number - (not runs.has_ended) if runs and call.heard < runs.latest + HISTORY_SECONDS else 0
        self._runs[call.group] = _Runs(earlier + 1, call.heard, has_ended=False)
        return earlier + 1


def dense_refusals(calls: Reversible[CallSample], latest: CallSample) -> list[CallSample]:
    """Returns the refusals among the STRETCH calls up to `latest`, newest first, if they justify pacing.

    The list is empty if they are too few, or if one sender or one retried request got them while others were taken.
    """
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
