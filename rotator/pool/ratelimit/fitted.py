"""Keeps to a rule that was fitted to an account's calls, and tests it.

    refusal --> fit a rule to the history --> keep to it --> it has served its term --> calls go beyond it
       ^                                          |                                       |          |
       '------------------------------------------+---------------------------------------'     pacing ends

A rule's term is longer than the time for which it has so far held, so a wrong one is soon found out and a right one is
seldom tested.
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
CALLS_PER_TEST = 40  # a full term has at least so many calls, and lasts so many times a stated wait
WAITS_PER_UNPROVEN_TEST, WAITS_PER_EARLY_TEST = 5, 10
OUTGROWN = 3  # calls taken beyond a rule, which show that it was wrong
FREE_RUN = 30  # and so many show that there is no limit within reach
INITIAL_PAUSE, MAX_EXPLAINED_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.05, 1.0, 60.0
CONTRADICTED_BY = 1.0  # seconds; a rule that outlasts the provider's own wait by more is tested at once
LIKELIEST_SPAN = 61.0  # most windows last a minute, so one that stays shut is tried then
WORTH = 1.02  # times the rate: a smaller gain is not worth the risk
REFIT_GAP = 0.2  # seconds, at least


class ProbeSchedule(NamedTuple):
    """The moments at which a rule gives way."""

    held_since: float
    ends: float = 0.0  # of its term, after which calls may test it
    not_before: float = 0.0  # a pause after refusals in a row
    promised_at: float = inf  # when one call may go whatever the rule says, by the provider's own word
    promised_tokens: float = 0  # a smaller call does not use up the promise


class FittedLimiter(Limiter):
    """What is learned from an account's refusals of one sort."""

    def __init__(
        self, history: CallHistory, unit: str | None, schedule: ProbeSchedule, rule: Rule | None = None
    ) -> None:
        """`unit` is what the refusals say has run out, if they say."""
        self._history, self._unit, self.schedule = history, unit, schedule
        self.refusal: CallSample | None = None  # the latest, until it has been learned from
        self.refit_at = inf
        self._calls, self._refit_after = 0, 1  # since the rule was adopted
        self.rule = rule and rule.loaded(history)
        self.beyond: list[CallSample] = []  # sent since it was adopted, though it did not allow them

    @property
    def is_over(self) -> bool:
        return len(self.beyond) > FREE_RUN and not self.refusal

    def free_at(self, requests: int, tokens: int, now: float) -> float:
        schedule = self.schedule
        return max(min(self._allowed_at(requests, tokens), self._test_at(), schedule.promised_at), schedule.not_before)

    def room(self, call: CallSample, now: float) -> Room:
        if self.rule is None:
            return Room()
        return Room(**{self.rule.unit: call.amount(self.rule.unit) + max(self.rule.room(now), 0)})

    def waits_for_an_end(self, now: float) -> bool:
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
        """Takes back the charge for a call that has left the history."""
        self.rule = self.rule and self.rule.loaded(self._history)
        self.beyond = [other for other in self.beyond if other is not call]

    def grow(self, requests: int, tokens: int, now: float) -> None:
        """Charges the amount by which a call has turned out larger."""
        if self.rule and (amount := tokens if self.rule.unit == "tokens" else requests) > 0:
            self.rule.charge(amount, now)

    async def refit(self, now: float) -> bool:
        """Takes up a more generous rule, if the calls that were taken point to one. Returns whether it did."""
        self.refit_at = inf
        if not self.rule or (self.beyond and now >= self.schedule.ends):
            return False
        fit = await self._fit(now)
        rule = fit.rule if fit else None
        is_no_gain = rule and not self.beyond and rule.unit == self.rule.unit and rule.rate <= WORTH * self.rule.rate
        if is_no_gain or self.refusal:
            return False
        self._adopt(rule)
        return True

    async def learn(self, refusal: CallSample, now: float, *, is_proven: bool) -> None:
        """Fits a rule after a refusal, once the fate of the calls that were under way with it is known."""
        in_a_row = self._history.refusals_in_a_row()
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
        if is_stray or not is_proven:  # neither a few unlucky refusals nor a stray may earn a long term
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
        cost = 0 if refusal.by_size else refusal.wait
        term = max(TERM_GROWTH * (refusal.sent - held_since), INITIAL_TERM, WAITS_PER_EARLY_TEST * cost)
        gap = refusal.amount(self.rule.unit) / self.rule.rate if self.rule else 0
        return min(term, max(FULL_TERM, CALLS_PER_TEST * max(gap, cost)), MAX_TERM_SECONDS)

    def _adopt(self, rule: Rule | None) -> None:
        self.rule, self.beyond = rule and rule.loaded(self._history), []
        self._calls, self._refit_after = 0, 1

    def _allowed_at(self, requests: int, tokens: int) -> float:
        return self.rule.free_at(tokens if self.rule.unit == "tokens" else requests) if self.rule else -inf
