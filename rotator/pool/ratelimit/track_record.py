"""Checks that pacing works: a learned limit stands only while it predicts the provider's refusals.

Some limiter can be fitted to any few refusals, even to random ones. So the calls that the rules allow are compared
with those that went out unpaced. Unless clearly fewer of them are refused, holding calls back gains nothing, and
pacing is suspended. It is tried again later, with a longer history to learn from.
"""

from collections import deque
from math import inf

from rotator.backoff import backoff
from rotator.pool.ratelimit.history import MEMORY, CallSample

MIN_SURPRISES = 4  # refusals of calls that the rules allowed, before they are judged
MAX_SHARE = 0.5  # of the unpaced calls' rate of refusals
JUDGED_CALLS = 60
INITIAL_SUSPENSION, MAX_SUSPENSION_SECONDS = 60.0, MEMORY
STRETCH, SHUT = 20, 18  # no noise refuses so many of so many calls in a row


class TrackRecord:
    """The fate of this process's paced calls to one target, and of its unpaced ones."""

    def __init__(self) -> None:
        self.suspended_at, self.suspended_until, self._suspensions = -inf, -inf, 0
        self._paced: deque[CallSample] = deque(maxlen=JUDGED_CALLS)
        self._unpaced: deque[CallSample] = deque(maxlen=JUDGED_CALLS)

    def on_sent(self, call: CallSample, *, is_paced: bool) -> None:
        """Notes a call. One that tests a rule is expected to be refused, and says nothing here."""
        if not is_paced:
            self._unpaced.append(call)
        elif not call.is_test:
            self._paced.append(call)

    def has_failed(self) -> bool:
        """Returns whether the rules have had their chance, and do not spare refusals."""
        paced, unpaced = _refusals(self._paced), _refusals(self._unpaced)
        if sum(paced) < MIN_SURPRISES:
            return False
        # The calls before the first refusal found no limit, so they say nothing about one.
        at_the_limit = unpaced[unpaced.index(True) :] if any(unpaced) else [True]
        return sum(paced) / len(paced) >= MAX_SHARE * sum(at_the_limit) / len(at_the_limit)

    def allows_pacing(self, now: float) -> bool:
        """Returns False during a suspension, unless the provider is plainly shut."""
        return now >= self.suspended_until or sum(_refusals(self._unpaced)[-STRETCH:]) >= SHUT

    def next_suspension(self, now: float) -> float:
        """Returns when a suspension that began now would end. One soon after the last is twice as long."""
        earlier = self._suspensions if now < self.suspended_until + MEMORY else 0
        return now + backoff(earlier + 1, INITIAL_SUSPENSION, MAX_SUSPENSION_SECONDS)

    def suspend(self, until: float, now: float) -> None:
        self._suspensions = self._suspensions + 1 if now < self.suspended_until + MEMORY else 1
        self.suspended_at, self.suspended_until = now, until
        self._paced.clear()


def _refusals(calls: deque[CallSample]) -> list[bool]:
    return [call.refused for call in calls if call.requests]  # one that was withdrawn has no requests
