"""Checks that a learned limit predicts the provider's refusals, since some limiter can be fitted even to random ones.

It compares two sets of calls: those within the rules, and those beyond them or sent with none. Behind a real limiter
the second are refused far more often. With random refusals there is no difference.

- Until that difference is proof of a limiter, rules are tested every second.
- Without proof, and once there have been refusals that no rule explains, pacing is suspended. It is tried again
  later, with a longer history to learn from, or as soon as there is proof.
"""

from collections import deque
from math import inf, log2
from typing import NamedTuple

from rotator.backoff import backoff
from rotator.pool.ratelimit.history import MEMORY, CallSample

JUDGED_CALLS = 60  # of each set
MAX_NOISE = 0.5  # the most that are thought ever to be refused at random
PROOF = 8.0  # bits: a limiter explains the calls 2**8 times better than chance does
MAX_SHARE = 0.5  # of the rate of refusals beyond the rules, that the calls within them may have
MIN_MISFITS = 3
INITIAL_SUSPENSION, MAX_SUSPENSION_SECONDS = 60.0, MEMORY


class _Count(NamedTuple):
    """How many calls were refused, of how many."""

    refused: int
    calls: int

    @property
    def rate(self) -> float:
        return self.refused / max(self.calls, 1)

    @property
    def is_more_than_noise(self) -> bool:
        return self.rate > MAX_NOISE and self.bits_against(MAX_NOISE) >= PROOF

    def bits_against(self, rate: float) -> float:
        """Returns how much better its own rate explains these calls than another rate does."""
        parts = (self.refused, rate), (self.calls - self.refused, 1 - rate)
        return sum(count * log2(count / self.calls / share) for count, share in parts if count)


class TrackRecord:
    """The fate of the latest calls to one target."""

    def __init__(self) -> None:
        self.suspended_at, self.suspended_until, self._suspensions = -inf, -inf, 0
        self._was_cut_short = False  # the last suspension, by proof
        self._judged_from = -inf  # before this, the rules are not found to have failed
        self._misfits: deque[float] = deque(maxlen=MIN_MISFITS)  # when they came
        self._within: deque[CallSample] = deque(maxlen=JUDGED_CALLS)
        self._beyond: deque[CallSample] = deque(maxlen=JUDGED_CALLS)

    @property
    def is_proven(self) -> bool:
        """Whether more calls beyond the rules are refused than chance can explain. It is a G-test."""
        within, beyond = self._count_within(), self._count_beyond()
        if beyond.is_more_than_noise:
            return True
        both = _Count(within.refused + beyond.refused, within.calls + beyond.calls).rate
        return beyond.rate > within.rate and within.bits_against(both) + beyond.bits_against(both) >= PROOF

    def has_failed(self, now: float) -> bool:
        """Returns whether the rules have had their chance, and do not predict refusals."""
        if not self.has_strays(now) or now < self._judged_from:
            return False
        return self._count_within().rate >= MAX_SHARE * self._count_beyond().rate and not self.is_proven

    def has_strays(self, now: float) -> bool:
        """Returns whether several refusals have lately come that no rule explains."""
        return len(self._misfits) == MIN_MISFITS and self._misfits[0] > now - MEMORY

    def is_suspended(self, now: float) -> bool:
        return now < self.suspended_until and not self._was_cut_short

    def next_suspension(self, now: float) -> float:
        """Returns when a suspension that began now would end. One soon after the last is twice as long."""
        return now + backoff(self._suspensions_in_a_row(now) + 1, INITIAL_SUSPENSION, MAX_SUSPENSION_SECONDS)

    def on_sent(self, call: CallSample, *, is_paced: bool) -> None:
        """Notes a call. Once a few have been taken beyond a rule, it predicts nothing of those that follow."""
        if not is_paced or call.is_early_test:
            self._beyond.append(call)
        elif not call.is_test:
            self._within.append(call)

    def on_refused(self, now: float) -> None:
        if self.is_suspended(now) and self.is_proven:
            self.resume()
            # A mere difference from the last paced calls may be luck, so pacing that it resumes is judged at once.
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
        """Counts the calls that followed a refusal, and were about as large. The others found no limit to test."""
        fates, refused_size = [], inf
        for call in self._beyond:
            if 2 * call.tokens >= refused_size:
                fates.append(call.refused)
            if call.refused:
                refused_size = call.tokens
        return _Count(sum(fates), len(fates))

    def _suspensions_in_a_row(self, now: float) -> int:
        return self._suspensions if now < self.suspended_until + MEMORY else 0
