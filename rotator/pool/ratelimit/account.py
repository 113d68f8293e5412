"""Paces the keys that share one of the provider's limiters."""

from collections import Counter
from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from rotator.failures.rules import Kind
from rotator.pool.ratelimit.fitted import FittedLimiter, ProbeSchedule
from rotator.pool.ratelimit.history import CallHistory, CallSample
from rotator.pool.ratelimit.members import AccountMembers
from rotator.pool.ratelimit.rules import Rule
from rotator.pool.ratelimit.turns import Turns, better_claim

CALLS_PER_RISK = 4  # after every this many calls with no refusal, one more may be awaiting its result
IDLE = 5.0  # seconds without a call, after which calls go one at a time again
MAX_RECHECK_SECONDS = 1.0  # the longest wait before checking again whether a call or a fit has ended
STAND_ASIDE = 0.02  # seconds for which a presumed member leaves a call to the one that carries them
TOGETHER = 1.0  # refusals within this many seconds of each other may come from one limiter
WAIT_TOLERANCE = 1.5  # stated waits that differ by no more seconds than this count as equal
ROUNDING = 1.0  # a stated wait may have been rounded up by this many seconds
TOKEN_SPAN = 60.0  # seconds over which the members' use of tokens is compared


class LearnedLimit(NamedTuple):
    """A fitted limiter, in the form that is sent to other replicas."""

    unit: str | None  # the unit that its refusals name, if any
    rule: Rule | None
    schedule: ProbeSchedule


class Account:
    """The call history and fitted limiters of one quota group, or of several that seem to share a limiter.

    Any rule may be wrong, so it uses a slow start: after a refusal or an idle period, calls go one at a time, and the
    number that may await a result grows as calls succeed.
    """

    def __init__(self, members: AccountMembers, calls: Iterable[CallSample], since: float, turns: Turns) -> None:
        self.members, self.history, self._turns = members, CallHistory(calls), turns
        self.name, self.since = min(members.all), since
        self.limiters: dict[str | None, FittedLimiter] = {}  # by what the refusals said had run out
        self.last_refusal: CallSample | None = None
        self.concluded_at, self._concluded_here = -inf, False
        self._learn_at, self._streak = inf, 0  # when the next fit is due; calls since the slow start began
        self._changed = -inf  # when a call last began or ended
        self._claim: CallSample | None = None  # the call that claimed the latest turn among replicas
        self._stated_until: dict[str, float] = {}  # when each group's stated wait ends
        for call in self.history.calls:
            if call.refused:
                self._note_refusal(call)
                self._plan_to_learn(call, call.heard + self.history.lag / 2)

    @property
    def is_learning(self) -> bool:
        """Whether it has a refusal that no rule has yet been fitted to."""
        return self._learn_at < inf

    @property
    def counts_tokens(self) -> bool:
        return any(unit == "tokens" or (one.rule and one.rule.unit == "tokens") for unit, one in self.limiters.items())

    @property
    def review_at(self) -> float:
        """When `review` will next have something to do."""
        if self.is_learning:
            return self._learn_at
        return min((-inf if one.is_over else one.refit_at for one in self.limiters.values()), default=-inf)

    def free_at(self, group: str, requests: int, tokens: int, now: float) -> tuple[float, Kind]:
        """Returns when a call may go. BUSY means that the end of another call may let it go sooner."""
        # With no call taken, nothing shows that a limiter causes the refusals rather than the requests.
        if self.history.last_taken() == -inf:
            return -inf, Kind.RATE
        until = self._stated_until.get(group, -inf)
        if self.members.is_asked(group, tokens, now):
            return until, Kind.BUSY
        if (unsure := self._unsure_until(now)) > now >= until:
            return unsure, Kind.BUSY
        until = max(until, max(self._stated_until.values(), default=-inf) - ROUNDING)
        for limiter in self.limiters.values():
            paced = limiter.free_at(requests, tokens, now)
            if paced > now >= until and limiter.waits_for_an_end(now):
                return min(paced, now + MAX_RECHECK_SECONDS), Kind.BUSY
            until = max(until, paced)

        opening, give_way = max(until, unsure, self._changed), 0.0
        if self._turns.peers and not self._has_room_for_all_replicas(requests, tokens, now):
            give_way = self._turns.give_way(opening, self._claim)
        if self.members.stands_aside(group, self.history):
            give_way += STAND_ASIDE + self._turns.round_trip * len(self._turns.peers)
        return opening + give_way if give_way else until, Kind.RATE

    def was_refused_with(self, other: "Account") -> bool:
        """Returns True if both were refused at about one time, with the same wait, and neither took a call after."""
        mine, theirs = self.last_refusal, other.last_refusal
        if mine is None or theirs is None or abs(mine.heard - theirs.heard) > TOGETHER:
            return False
        if mine.unit != theirs.unit or abs(mine.wait - theirs.wait) > WAIT_TOLERANCE:
            return False
        later = self.history.since(theirs.heard) + other.history.since(mine.heard)
        return not any(call.answered for call in later)

    def on_sent(self, call: CallSample, now: float) -> None:
        if self._turns.peers and not call.replica:
            call.in_turn = not self._has_room_for_all_replicas(call.requests, call.tokens, now)
        if call.in_turn:
            self._claim = better_claim(self._claim, call)
        if not call.replica or call.sent > self.concluded_at - self._turns.round_trip:
            self._streak = 1 if call.sent > self._changed + IDLE else self._streak + 1
            for limiter in self.limiters.values():
                limiter.on_sent(call)
                if limiter.beyond[:1] == [call]:
                    self._streak = 0
        elif self._concluded_here and self.last_refusal:
            # Our last fit was made before news of this call arrived, so it must be repeated.
            self._plan_to_learn(self.last_refusal, now + self._turns.round_trip)
        self.members.on_sent(call)
        self.history.add(call)
        self._changed = max(self._changed, call.sent)

    def on_ended(self, call: CallSample) -> None:
        self.history.open.discard(call)
        self._changed = max(self._changed, call.ended)

    def on_refused(self, call: CallSample) -> None:
        self.on_ended(call)
        if not call.replica:
            self.members.on_refused(call, self._busy_groups(call))
        self._note_refusal(call)
        if not call.replica:
            self._plan_to_learn(call, call.heard + self.history.lag / 2 + self._turns.round_trip / 2)

    async def review(self, now: float, *, is_proven: bool) -> bool:
        """Fits the rules that are due. Returns True if that is a new conclusion, which other replicas should hear."""
        if now < self.review_at:
            return False
        concluded = self.is_learning
        for unit, limiter in list(self.limiters.items()):
            if limiter.refusal:
                await limiter.learn(limiter.refusal, now, is_proven=is_proven)
            elif limiter.is_over:
                self.limiters.pop(unit, None)
            elif now >= limiter.refit_at and not self.is_learning:
                concluded |= await limiter.refit(now)
        if not any(limiter.refusal for limiter in self.limiters.values()):
            self._learn_at = inf
        if concluded:
            self.concluded_at, self._concluded_here = max(now, self.concluded_at), True
        return concluded

    def adopt(self, limits: list[LearnedLimit], at: float) -> None:
        """Replaces the limiters with another replica's, fitted at `at`. Our own later refusals still need a fit."""
        pending = [limiter.refusal for limiter in self.limiters.values() if limiter.refusal]
        learn_at, self._learn_at = self._learn_at, inf
        self.limiters = {unit: FittedLimiter(self.history, unit, schedule, rule) for unit, rule, schedule in limits}
        self.concluded_at, self._concluded_here = at, False
        for refusal in pending:
            if refusal.heard > at and not refusal.replica:
                self._plan_to_learn(refusal, learn_at)

    def _unsure_until(self, now: float) -> float:
        """Returns until when new calls must wait for a fit, or for the results of earlier calls.

        An answer may end the wait sooner.
        """
        if self.is_learning:
            return max(self._learn_at, now) + MAX_RECHECK_SECONDS
        allowed, until = 1 + self._streak // CALLS_PER_RISK, self.members.asking_until(self.history)
        if self.last_refusal and self.last_refusal.heard > self.concluded_at:  # another replica is learning from it
            until = max(until, self.last_refusal.heard + self.history.lag + 2 * self._turns.round_trip)
        if len(self.history.open) < allowed:
            return until
        unheard = sorted(call.sent for call in self.history.open if call.heard == inf)
        return max(until, unheard[-allowed] + self.history.lag) if len(unheard) >= allowed else until

    def _has_room_for_all_replicas(self, requests: int, tokens: int, now: float) -> bool:
        """Returns True if there is room even when every other replica has sent as many unreported calls as this one."""
        lately = sum(not call.replica for call in self.history.since(now - self._turns.round_trip))
        calls = (len(self._turns.peers) + 1) * (lately + 1)
        roomy = all(limiter.has_room(calls * requests, calls * tokens, now) for limiter in self.limiters.values())
        return roomy and self._streak >= calls * CALLS_PER_RISK

    def _busy_groups(self, refused: CallSample) -> set[str]:
        """Returns the groups that might be refused now even if each had its own limiter.

        The set is empty if there is nothing to test: the account has one group, or took no call since its last refusal.
        """
        since = self.last_refusal.heard if self.last_refusal else -inf
        busy = {call.group for call in self.history.since(since) if not call.refused and call.sent < refused.sent}
        if len(self.members.all) == 1 or not busy:
            return set()
        if refused.unit == "tokens":
            spent: Counter[str] = Counter()
            for call in self.history.since(refused.sent - TOKEN_SPAN):
                spent[call.group] += 0 if call.refused else call.tokens
            return {group for group in spent if spent[group] + refused.tokens > spent[refused.group]}
        return busy | {call.group for call in self.history.open}

    def _note_refusal(self, call: CallSample) -> None:
        if self.last_refusal is None or call.heard >= self.last_refusal.heard:
            self.last_refusal, self._streak = call, 0
        self.history.time_refusal(call)
        if call.wait and not call.by_size and not call.has_loose_wait:
            self._stated_until[call.group] = max(call.heard + call.wait, self._stated_until.get(call.group, -inf))

    def _plan_to_learn(self, refusal: CallSample, at: float) -> None:
        """Schedules a fit for the refusal, no later than `at`."""
        if refusal.unit not in self.limiters:
            self.limiters[refusal.unit] = FittedLimiter(self.history, refusal.unit, ProbeSchedule(self.since))
        self.limiters[refusal.unit].on_result(refusal, {})
        self._learn_at = min(self._learn_at, at)
