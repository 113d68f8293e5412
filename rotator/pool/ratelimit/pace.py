"""Keeping to a learned rule, and testing it.

    refusal --> fit a rule to the history --> keep to it --> it has served its term --> calls go beyond it
       ^                                          |                                       |          |
       '------------------------------------------+---------------------------------------'     pacing ends

A rule's term is longer than the time for which it has so far held, so a wrong one is soon found out and a right one is
seldom tested.
"""

from math import inf
from typing import NamedTuple

from rotator.pool.ratelimit.fit import best_rule
from rotator.pool.ratelimit.history import CallHistory, CallSample
from rotator.pool.ratelimit.rules import BucketRule, ConcurrencyRule, Rule

INITIAL_TERM, FULL_TERM, MAX_TERM_SECONDS = 0.5, 10.0, 300.0  # seconds
TERM_GROWTH = 1.5
CALLS_PER_TEST = 40  # a full term has at least so many calls, and lasts so many times a stated wait
WAITS_PER_EARLY_TEST = 10
OUTGROWN = 3  # calls taken beyond a rule, which show that it was wrong
FREE_RUN = 30  # and so many show that there is no limit within reach
INITIAL_PAUSE, MAX_EXPLAINED_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.05, 1.0, 60.0
BELIED_BY = 1.0  # seconds; a rule that outlasts the provider's own wait by more is tested at once
LIKELIEST_SPAN = 61.0  # most windows last a minute, so one that stays shut is tried then
WORTH = 1.02  # times the rate: a smaller gain is not worth the risk
REFIT_GAP = 0.2  # seconds, at least


class Terms(NamedTuple):
    """The moments at which a rule gives way."""

    held_since: float
    ends: float = 0.0  # after which calls may test it
    not_before: float = 0.0  # a pause after refusals in a row
    promised_at: float = inf  # when one call may go whatever the rule says, by the provider's own word
    promised_tokens: float = 0  # a smaller call does not use up the promise


class Pace:
    """What is learned from an account's refusals of one sort."""

    def __init__(self, history: CallHistory, said: str | None, terms: Terms, rule: Rule | None = None) -> None:
        """`said` is the unit that they name, if any."""
        self._history, self._said, self.terms = history, said, terms
        self._adopt(rule)
        self.beyond: list[CallSample] = []  # sent since the last refusal, though no rule allowed them
        self._calls, self._refit_after, self._refit_at = 0, 1, inf

    def free_at(self, requests: int, tokens: int) -> float:
        terms = self.terms
        return max(min(self._allowed_at(requests, tokens), self._test_at(), terms.promised_at), terms.not_before)

    def waits_for_an_end(self, now: float) -> bool:
        return isinstance(self.rule, ConcurrencyRule) and self.terms.not_before <= now

    def has_room(self, requests: int, tokens: int, now: float) -> bool:
        if isinstance(self.rule, ConcurrencyRule):
            return len(self._history.open) + requests <= self.rule.limit
        return self.rule is None or self.rule.room(now) >= (tokens if self.rule.unit == "tokens" else requests)

    def is_over(self) -> bool:
        return len(self.beyond) > FREE_RUN

    def admit(self, call: CallSample) -> None:
        """Before the call joins the history."""
        terms, early = self.terms, self._allowed_at(call.requests, call.tokens) - call.sent
        is_beyond = self.rule is None or (early > 0 and call.sent >= min(terms.ends, terms.promised_at))
        if is_beyond:
            self.beyond.append(call)
        if call.sent >= terms.promised_at and (is_beyond or call.tokens >= terms.promised_tokens):
            belied = self.rule and early > max(BELIED_BY, self.rule.memory / 4)
            self.terms = terms._replace(promised_at=inf, ends=min(terms.ends, call.sent) if belied else terms.ends)
        if self.rule:
            self.rule.charge(call.amount(self.rule.unit), call.sent)
        self._calls += 1
        if not call.replica and (is_beyond or self._calls >= self._refit_after):
            self._refit_after = 2 * self._calls
            self._refit_at = min(self._refit_at, call.sent + max(self._history.lag, REFIT_GAP))

    def departed(self, call: CallSample) -> None:
        if isinstance(self.rule, BucketRule):
            self.rule.postpone(call.amount(self.rule.unit), call.departed)

    def grow(self, requests: int, tokens: int, now: float) -> None:
        """A call has turned out larger by so much."""
        if self.rule and (amount := tokens if self.rule.unit == "tokens" else requests) > 0:
            self.rule.charge(amount, now)

    def catch_up(self, now: float) -> bool:
        """Calls that a rule let through, and that were taken, may point to a more generous one. True if they do."""
        if now < self._refit_at:
            return False
        self._refit_at = inf
        if not self.rule or (self.beyond and now >= self.terms.ends):
            return False
        rule = best_rule(self._history, self._said, self.rule, now)
        if rule and not self.beyond and rule.unit == self.rule.unit and rule.rate <= WORTH * self.rule.rate:
            return False
        self._adopt(rule)
        self.beyond, self._calls, self._refit_after = [], 0, 1
        return True

    def learn(self, refusal: CallSample, now: float) -> None:
        """Once the fate of the calls that were under way with it is known."""
        in_a_row = self._history.refusals_in_a_row()
        shut_for = max(refusal.sent - in_a_row[-1].heard, 0) if in_a_row else 0.0
        taken_beyond = sum(not call.refused for call in self.beyond)
        foretold = self.rule and self.beyond and not taken_beyond and not shut_for
        fitted = self.rule if foretold else best_rule(self._history, self._said, self.rule, now)
        self._adopt(fitted if self.beyond else fitted or self.rule)  # only a test shows that no rule is needed
        self.beyond, self._calls, self._refit_after, self._refit_at = [], 0, 1, inf

        held_since, ends, not_before, *_ = self.terms
        if taken_beyond >= OUTGROWN:
            held_since = refusal.sent - (refusal.sent - held_since) / 4
        explained = self._allowed_at(refusal.requests, refusal.tokens) > refusal.sent
        if refusal.sent >= ends or shut_for or explained:
            ends = refusal.heard + self._term(refusal, held_since)
        if shut_for and not isinstance(self.rule, ConcurrencyRule):
            pause = min(max(shut_for, INITIAL_PAUSE), MAX_EXPLAINED_PAUSE_SECONDS if explained else MAX_PAUSE_SECONDS)
            not_before = refusal.heard + pause
            if (a_minute_on := self._history.last_taken() + LIKELIEST_SPAN) > refusal.heard:
                ends, not_before = min(ends, a_minute_on), min(not_before, a_minute_on)
        self.terms = Terms(held_since, ends, not_before)
        if isinstance(self.rule, ConcurrencyRule):
            return
        if refusal.wait and not foretold and shut_for < refusal.wait / 2:  # or else it has just broken its word
            size = refusal.tokens if refusal.by_size else 0
            self.terms = self.terms._replace(promised_at=refusal.heard + refusal.wait, promised_tokens=size)

    def _test_at(self) -> float:
        """Even spacing is tested by halving the gap, since a call right behind another would show nothing."""
        rule = self.rule
        if rule is None or isinstance(rule, ConcurrencyRule) or rule.limit >= 2:
            return self.terms.ends
        return max(self.terms.ends, self._history.last_taken() + 0.5 ** (len(self.beyond) + 1) / rule.rate)

    def _term(self, refusal: CallSample, held_since: float) -> float:
        cost = 0 if refusal.by_size else refusal.wait
        term = max(TERM_GROWTH * (refusal.sent - held_since), INITIAL_TERM, WAITS_PER_EARLY_TEST * cost)
        gap = refusal.amount(self.rule.unit) / self.rule.rate if self.rule else 0
        return min(term, max(FULL_TERM, CALLS_PER_TEST * max(gap, cost)), MAX_TERM_SECONDS)

    def _adopt(self, rule: Rule | None) -> None:
        self.rule: Rule | None = rule and rule.loaded(self._history)

    def _allowed_at(self, requests: int, tokens: int) -> float:
        return self.rule.free_at(tokens if self.rule.unit == "tokens" else requests) if self.rule else -inf
