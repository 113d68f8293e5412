"""Checks that learned rules really predict refusals, since some rule can be fitted even to random refusals.

It compares two sets of calls: those sent within the rules, and those sent beyond them or with no rule. Behind a real
limiter the second set is refused far more often. With random refusals there is no difference.

- Until the difference is statistically significant (the limiter is *proven*), rules are tested every second.
- If it is not proven and several refusals fit no rule, pacing is suspended. It resumes later, with a longer history to
  learn from, or as soon as the limiter is proven.
"""

from collections import deque
from math import inf, log2
from typing import NamedTuple

from rotator.backoff import backoff
from rotator.pool.ratelimit.history import HISTORY_SECONDS, CallSample

JUDGED_CALLS = 60  # how many of the latest calls are kept in each set
MAX_NOISE = 0.5  # the largest share of calls that is assumed ever to be refused at random
PROOF_BITS = 8.0  # a limiter must explain the calls 2**8 times better than chance does
MAX_SHARE = 0.5  # calls within the rules must be refused less than this fraction as often as those beyond them
MIN_MISFITS = 3
INITIAL_SUSPENSION, MAX_SUSPENSION_SECONDS = 60.0, HISTORY_SECONDS


class _Count(NamedTuple):
    """How many calls were refused, of how many."""

    refused: int
    calls: int

    @property
    def rate(self) -> float:
        return self.refused / max(self.calls, 1)

    @property
    def is_more_than_noise(self) -> bool:
        return self.rate > MAX_NOISE and self.bits_against(MAX_NOISE) >= PROOF_BITS

    def bits_against(self, rate: float) -> float:
        """Returns the log-likelihood ratio, in bits, of the observed refusal rate against the given one."""
        parts = (self.refused, rate), (self.calls - self.refused, 1 - rate)
        return sum(count * log2(count / self.calls / share) for count, share in parts if count)


class TrackRecord:
    """Keeps the results of the latest calls to one target, and decides from them whether to suspend pacing."""

    def __init__(self) -> None:
        self.suspended_at, self.suspended_until, self._suspensions = -inf, -inf, 0
        self._was_cut_short = False  # the last suspension was ended early by proof of a limiter
        self._judged_from = -inf  # `has_failed` is False before this time
        self._misfits: deque[float] = deque(maxlen=MIN_MISFITS)  # the times of the latest misfits
        self._within: deque[CallSample] = deque(maxlen=JUDGED_CALLS)
        self._beyond: deque[CallSample] = deque(maxlen=JUDGED_CALLS)

    @property
    def is_proven(self) -> bool:
        """Whether more calls beyond the rules are refused than chance can explain. It is a G-test."""
        within, beyond = self._count_within(), self._count_beyond()
        if beyond.is_more_than_noise:
            return True
        both = _Count(within.refused + beyond.refused, within.calls + beyond.calls).rate
        return beyond.rate > within.rate and within.bits_against(both) + beyond.bits_against(both) >= PROOF_BITS

    def has_failed(self, now: float) -> bool:
        """Returns whether the rules have had their chance, and do not predict refusals."""
        if not self.has_strays(now) or now < self._judged_from:
            return False
        return self._count_within().rate >= MAX_SHARE * self._count_beyond().rate and not self.is_proven

    def has_strays(self, now: float) -> bool:
        """Returns whether there have been several recent refusals that no rule explains."""
        return len(self._misfits) == MIN_MISFITS and self._misfits[0] > now - HISTORY_SECONDS

    def is_suspended(self, now: float) -> bool:
        return now < self.suspended_until and not self._was_cut_short

    def next_suspension(self, now: float) -> float:
        """Returns when a suspension that began now would end. One soon after the last is twice as long."""
        return now + backoff(self._suspensions_in_a_row(now) + 1, INITIAL_SUSPENSION, MAX_SUSPENSION_SECONDS)

    def on_sent(self, call: CallSample, *, is_paced: bool) -> None:
        """Adds a call to one of the two sets.

        Only the first few calls beyond a rule count. Once those are taken, the rule predicts nothing about the rest.
        """
        if not is_paced or call.is_early_test:
            self._beyond.append(call)
        elif not call.is_test:
            self._within.append(call)

    def on_refused(self, now: float) -> None:
        if self.is_suspended(now) and self.is_proven:
            self.resume()
            # A difference from the last paced calls may be luck. If that is the only proof, the resumed pacing can be
            # suspended again at once.
            if not self._count_beyond().is_more_than_noise:
                self._judged_from = now

    def resume(self) -> None:
        """Ends any suspension, since this replica or another has proof."""
        self._was_cut_short = True

    def on_misfit(self, now: float) -> None:
        self._misfits.append(now)

    def withdraw(self, call: CallSample) -> None:
        for calls in (self._within, self._beyond):
            if call in calls:
                calls.remove(call)

    def suspend(self, until: float, now: float) -> None:
        self._suspensions = self._suspensions_in_a_row(now) + 1
        self.suspended_at, self.suspended_until, self._was_cut_short = now, until, False
        self._judged_from = until
        self._misfits.clear()
        self._beyond.clear()

    def _count_within(self) -> _Count:
        return _Count(sum(call.refused for call in self._within), len(self._within))

    def _count_beyond(self) -> _Count:
        """Counts the calls beyond the rules that followed a refusal and were at least half its size.

        The others were not near any known limit, so their results test nothing.
        """
        fates, refused_size = [], inf
        for call in self._beyond:
            if 2 * call.tokens >= refused_size:
                fates.append(call.refused)
            if call.refused:
                refused_size = call.tokens
        return _Count(sum(fates), len(fates))

    def _suspensions_in_a_row(self, now: float) -> int:
        return self._suspensions if now < self.suspended_until + HISTORY_SECONDS else 0
