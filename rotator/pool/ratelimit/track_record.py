"""Checks that pacing works: a learned limit stands only while it predicts the provider's refusals.

Some limiter can be fitted to any few refusals, even to random ones. So the calls that the rules allow are compared
with those that went out unpaced. Unless clearly fewer of them are refused, holding calls back gains nothing, and
pacing is suspended. It is tried again later, with a longer history to learn from.

Until there have been more refusals in a row than chance would give, a rule is also tested every second.
"""

from collections import deque
from collections.abc import Iterable
from itertools import accumulate
from math import inf

from rotator.backoff import backoff
from rotator.pool.ratelimit.evidence import DENSE
from rotator.pool.ratelimit.history import MEMORY, CallSample

MIN_MISFITS = 3  # refusals that no rule explains, before the rules are judged
MAX_SHARE = 0.5  # of the rate of refusals beyond the rules
MAX_NOISE, PLAINLY_SHUT = 0.6, 0.8  # rates of refusals: noise seldom passes the first, and never the second
USUAL_NOISE, PRIOR_CALLS = 0.3, 2  # what is supposed while few calls are known
PROOF, TAKEN_COUNTS_AS = 12, 3  # refusals in a row at the limit, which noise would hardly give
JUDGED_CALLS, LATEST_CALLS = 60, 30
INITIAL_SUSPENSION, MAX_SUSPENSION_SECONDS = 60.0, MEMORY


class TrackRecord:
    """The fate of this process's calls to one target: those within the rules, and those beyond or without them."""

    def __init__(self) -> None:
        self.suspended_at, self.suspended_until, self._suspensions = -inf, -inf, 0
        self._misfits: list[float] = []  # their times
        self._false_alarms = 0
        self.is_proven = False  # that the provider has a limiter at all
        self._within: deque[CallSample] = deque(maxlen=JUDGED_CALLS)
        self._beyond: deque[CallSample] = deque(maxlen=JUDGED_CALLS)

    def on_sent(self, call: CallSample, *, is_paced: bool) -> None:
        if not is_paced or call.is_first_test:
            self._beyond.append(call)
        elif not call.is_test:
            self._within.append(call)

    def withdraw(self, call: CallSample) -> None:
        for calls in (self._within, self._beyond):
            if call in calls:
                calls.remove(call)

    def has_failed(self) -> bool:
        """Returns whether the rules have had their chance, and do not predict refusals."""
        if len(self._misfits) < MIN_MISFITS * 2**self._false_alarms or not self._within:
            return False
        within, beyond = (
            sum(call.refused for call in self._within) / len(self._within),
            _rate_at_the_limit(self._beyond),
        )
        return beyond <= MAX_NOISE and within >= MAX_SHARE * beyond

    def is_suspended(self, now: float) -> bool:
        return now < self.suspended_until

    def on_refused(self, now: float) -> None:
        """Looks for proof of a limiter. If it ends a suspension, the next one takes twice the evidence."""
        self.is_proven = self.is_proven or _has_proof(self._beyond)
        if self.is_suspended(now) and _rate_at_the_limit(list(self._beyond)[-LATEST_CALLS:]) >= PLAINLY_SHUT:
            self.suspended_until, self._false_alarms = now, min(self._false_alarms + 1, 3)

    def on_misfit(self, now: float) -> None:
        self._misfits = [at for at in self._misfits[-JUDGED_CALLS:] if at > now - MEMORY] + [now]

    def next_suspension(self, now: float) -> float:
        """Returns when a suspension that began now would end. One soon after the last is twice as long."""
        earlier = self._suspensions if now < self.suspended_until + MEMORY else 0
        return now + backoff(earlier + 1, INITIAL_SUSPENSION, MAX_SUSPENSION_SECONDS)

    def suspend(self, until: float, now: float) -> None:
        self._suspensions = self._suspensions + 1 if now < self.suspended_until + MEMORY else 1
        self.suspended_at, self.suspended_until = now, until
        self._within.clear()
        self._beyond.clear()
        self._misfits, self.is_proven = [], False


def _fates_at_the_limit(calls: Iterable[CallSample]) -> list[bool]:
    """Returns which were refused, of the calls that followed a refusal and were about as large as that one.

    Earlier and smaller calls found no limit, so they say nothing about one.
    """
    fates, refused_size = [], inf
    for call in calls:
        if 2 * call.tokens >= refused_size:
            fates.append(call.refused)
        if call.refused:
            refused_size = call.tokens
    return fates


def _has_proof(calls: Iterable[CallSample]) -> bool:
    scores = accumulate(
        _fates_at_the_limit(calls), lambda score, refused: max(score + (refused or -TAKEN_COUNTS_AS), 0), initial=0
    )
    return max(scores) >= PROOF


def _rate_at_the_limit(calls: Iterable[CallSample]) -> float:
    fates = _fates_at_the_limit(calls)
    # Pacing began because of a few refusals, so those would be there in any case.
    chosen = min(sum(fates), DENSE - 1)
    return (sum(fates) - chosen + USUAL_NOISE * PRIOR_CALLS) / (len(fates) - chosen + PRIOR_CALLS)
