"""Enforces a rule that was fitted to an account's calls, and tests it from time to time.

    refusal --> fit a rule to the history --> enforce it --> its term comes to an end --> calls go beyond it
       ^                                          |                                         |          |
       '------------------------------------------+-----------------------------------------'     pacing ends

A rule's *term* is the time for which it is enforced before the next test. The term grows with the time for which the
rule has held so far, so a wrong rule is soon detected and a right one is seldom tested.
"""

import asyncio
from collections.abc import Mapping
from math import inf
from typing import NamedTuple

from rotator.backoff import backoff_after
from rotator.failures.demand import Room
from rotator.pool.ratelimit.fit import Fit, best_fit
from rotator.pool.ratelimit.history import CallHistory, CallSample
from rotator.pool.ratelimit.limiter import Limiter
from rotator.pool.ratelimit.rules import BucketRule, ConcurrencyRule, Rule

INITIAL_TERM, UNPROVEN_TERM, FULL_TERM, MAX_TERM_SECONDS = 0.5, 1.0, 10.0, 300.0  # seconds
TERM_GROWTH = 1.5
CALLS_PER_TEST = 40  # the cap on a term allows for this many calls, or this many stated waits
WAITS_PER_UNPROVEN_TEST, WAITS_PER_EARLY_TEST = 5, 10  # the length of a term, in stated waits
OUTGROWN = 3  # this many calls taken beyond a rule show that it was too strict
FREE_RUN = 30  # more than this many show that there is no limit within reach, and pacing ends
INITIAL_PAUSE, MAX_EXPLAINED_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.05, 1.0, 60.0
CONTRADICTED_BY = 1.0  # seconds; a rule that waits this much longer than the provider asked is tested at once
LIKELIEST_SPAN = 61.0  # most windows last a minute, so a refusing key is retried this long after its last success
MIN_RATE_GAIN = 1.02  # a refitted rule must be faster by this factor, or the change is not worth the risk
REFIT_GAP = 0.2  # the minimum seconds from a call to the refit that it triggers


class ProbeSchedule(NamedTuple):
    """The times at which calls may go although the rule does not allow them."""

    held_since: float  # since when the rule is considered to have held
    ends: float = 0.0  # the end of the rule's term, after which calls may test it
    not_before: float = 0.0  # the end of a pause after several refusals in a row
    promised_at: float = inf  # when the provider's stated wait ends; one call may then go, whatever the rule says
    promised_tokens: float = 0  # a smaller call that the rule allows does not count as that one call


class FittedLimiter(Limiter):
    """Enforces and refits the rule for those of an account's refusals that name the same unit."""

    def __init__(
        self, history: CallHistory, unit: str | None, schedule: ProbeSchedule, rule: Rule | None = None
    ) -> None:
        """`unit` is what the refusals say has run out, if they say."""
        self._history, self._unit, self.schedule = history, unit, schedule
        self.refusal: CallSample | None = None  # the latest refusal, until a rule has been fitted to it
        self.refit_at = inf
        self._calls, self._refit_after = 0, 1  # calls since the rule was adopted; the count at the next refit
        self.rule = rule and rule.loaded(history)
        self.beyond: list[CallSample] = []  # calls sent beyond the rule since it was adopted

    @property
    def is_over(self) -> bool:
        """Whether so many calls have gone beyond the rule with no refusal that the limiter can be dropped."""
        return len(self.beyond) > FREE_RUN and not self.refusal

    def free_at(self, requests: int, tokens: int, now: float) -> float:
        schedule = self.schedule
        return max(min(self._allowed_at(requests, tokens), self._test_at(), schedule.promised_at), schedule.not_before)

    def room(self, call: CallSample, now: float) -> Room:
        if self.rule is None:
            return Room()
        return Room(**{self.rule.unit: call.amount(self.rule.unit) + max(self.rule.room(now), 0)})

    def waits_for_an_end(self, now: float) -> bool:
        """Returns whether a blocked call is waiting for another call to end, rather than for time to pass."""
        return isinstance(self.rule, ConcurrencyRule) and self.schedule.not_before <= now

    def has_room(self, requests: int, tokens: int, now: float) -> bool:
        if isinstance(self.rule, ConcurrencyRule):
            return len(self._history.open) + requests <= self.rule.limit
        return self.rule is None or self.rule.room(now) >= (tokens if self.rule.unit == "tokens" else requests)

    def on_sent(self, call: CallSample) -> None:
        """Charges a call to the rule, before the call joins the history."""
        schedule, early = self.schedule, self._allowed_at(call.requests, call.tokens) - call.sent
        is_beyond = self.rule is None or (early > 0 and call.sent >= min(schedule.ends, schedule.promised_at))
        if is_beyond:
            self.beyond.append(call)
            if self.rule:
                call.is_test, call.is_early_test = True, len(self.beyond) <= OUTGROWN
        if call.sent >= schedule.promised_at and (is_beyond or call.tokens >= schedule.promised_tokens):
            is_contradicted = self.rule and early > max(CONTRADICTED_BY, self.rule.memory / 4)
            ends = min(schedule.ends, call.sent) if is_contradicted else schedule.ends
            self.schedule = schedule._replace(promised_at=inf, ends=ends)
        if self.rule:
            self.rule.charge(call.amount(self.rule.unit), call.sent)
        self._calls += 1
        if not call.replica and (is_beyond or self._calls >= self._refit_after):
            self._refit_after = 2 * self._calls
            self.refit_at = min(self.refit_at, call.sent + max(self._history.lag, REFIT_GAP))

    def on_result(self, call: CallSample, headers: Mapping[str, str]) -> None:
        if call.refused:
            self.refusal = call

    def on_departed(self, call: CallSample) -> None:
        if isinstance(self.rule, BucketRule):
            self.rule.postpone(call.amount(self.rule.unit), call.departed)

    def withdraw(self, call: CallSample) -> None:
        """Refunds a call that has been removed from the history."""
        self.rule = self.rule and self.rule.loaded(self._history)
        self.beyond = [other for other in self.beyond if other is not call]

    def grow(self, requests: int, tokens: int, now: float) -> None:
        """Charges the amount by which a call has turned out larger."""
        if self.rule and (amount := tokens if self.rule.unit == "tokens" else requests) > 0:
            self.rule.charge(amount, now)

    async def refit(self, now: float) -> bool:
        """Adopts a more generous rule, if the calls that were taken support one. Returns whether it did."""
        self.refit_at = inf
        if not self.rule or (self.beyond and now >= self.schedule.ends):
            return False
        fit = await self._fit(now)
        rule = fit.rule if fit else None
        is_no_gain = (
            rule and not self.beyond and rule.unit == self.rule.unit and rule.rate <= MIN_RATE_GAIN * self.rule.rate
        )
        if is_no_gain or self.refusal:
            return False
        self._adopt(rule)
        return True

    async def learn(self, refusal: CallSample, now: float, *, is_proven: bool) -> None:
        """Fits a rule after a refusal, and schedules its next test.

        It is called once the results of the calls that were in flight with the refused one are known.
        """
        in_a_row = self._history.refusals_in_a_row()
        # How long the account had been refusing every call when this one was sent.
        shut_for = max(refusal.sent - in_a_row[-1].heard, 0) if in_a_row else 0.0
        taken_beyond = sum(not call.refused for call in self.beyond)
        was_predicted = bool(self.rule and self.beyond and not taken_beyond and not shut_for)
        was_within = bool(self.rule) and not self.beyond
        fitted = self.rule
        if not was_predicted:
            fit = await self._fit(now)
            fitted = fit.rule if fit else None
            refusal.is_misfit = not shut_for and not (fit and fit.is_exact)
        self._adopt(fitted if self.beyond else fitted or self.rule)  # only a test shows that no rule is needed
        self.refit_at, self.refusal = inf, None if self.refusal is refusal else self.refusal
        self.schedule = self._schedule_after(refusal, shut_for, is_outgrown=taken_beyond >= OUTGROWN)
        is_stray = was_within and refusal.is_misfit
        if is_stray or not is_proven:  # keep the term short, since the refusals may be random
            held_since, ends, not_before, *_ = self.schedule
            latest = refusal.heard + max(UNPROVEN_TERM, (1 if is_stray else WAITS_PER_UNPROVEN_TEST) * refusal.wait)
            self.schedule = ProbeSchedule(held_since, min(ends, latest), min(not_before, latest))
        has_kept_its_word = shut_for < refusal.wait / 2
        if has_kept_its_word and not was_predicted and not isinstance(self.rule, ConcurrencyRule):
            size = refusal.tokens if refusal.by_size else 0
            self.schedule = self.schedule._replace(promised_at=refusal.heard + refusal.wait, promised_tokens=size)

    async def _fit(self, now: float) -> Fit | None:
        copy, unit, before = self._history.copy(), self._unit, self.rule
        return await asyncio.to_thread(lambda: best_fit(copy.restore(), unit, before, now))

    def _schedule_after(self, refusal: CallSample, shut_for: float, *, is_outgrown: bool) -> ProbeSchedule:
        """Returns the schedule after a refusal: a new term if one is due, and a pause if refusals came in a row."""
        held_since, ends, not_before, *_ = self.schedule
        if is_outgrown:
            held_since = refusal.sent - (refusal.sent - held_since) / 4
        is_explained = self._allowed_at(refusal.requests, refusal.tokens) > refusal.sent
        if refusal.sent >= ends or shut_for or is_explained:
            ends = refusal.heard + self._term(refusal, held_since)
        if shut_for and not isinstance(self.rule, ConcurrencyRule):
            longest = MAX_EXPLAINED_PAUSE_SECONDS if is_explained else MAX_PAUSE_SECONDS
            not_before = refusal.heard + backoff_after(shut_for - INITIAL_PAUSE, INITIAL_PAUSE, longest)
            if (a_minute_on := self._history.last_taken() + LIKELIEST_SPAN) > refusal.heard:
                ends, not_before = min(ends, a_minute_on), min(not_before, a_minute_on)
        return ProbeSchedule(held_since, ends, not_before)

    def _test_at(self) -> float:
        """Returns when a call may go beyond the rule.

        Even spacing is tested by halving the gap, since a call right behind another would show nothing.
        """
        rule = self.rule
        if rule is None or isinstance(rule, ConcurrencyRule) or rule.limit >= 2:
            return self.schedule.ends
        gap = min(0.5 ** (len(self.beyond) + 1) / rule.rate, self.schedule.ends - self.schedule.held_since)
        return max(self.schedule.ends, self._history.last_taken() + gap)

    def _term(self, refusal: CallSample, held_since: float) -> float:
        """Returns the seconds for which to enforce the rule before testing it again."""
        cost = 0 if refusal.by_size else refusal.wait
        term = max(TERM_GROWTH * (refusal.sent - held_since), INITIAL_TERM, WAITS_PER_EARLY_TEST * cost)
        gap = refusal.amount(self.rule.unit) / self.rule.rate if self.rule else 0
        return min(term, max(FULL_TERM, CALLS_PER_TEST * max(gap, cost)), MAX_TERM_SECONDS)

    def _adopt(self, rule: Rule | None) -> None:
        self.rule, self.beyond = rule and rule.loaded(self._history), []
        self._calls, self._refit_after = 0, 1

    def _allowed_at(self, requests: int, tokens: int) -> float:
        return self.rule.free_at(tokens if self.rule.unit == "tokens" else requests) if self.rule else -inf
