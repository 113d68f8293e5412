"""The keys behind one limiter, from the first time that one of them is refused."""

from collections import Counter
from collections.abc import Iterable
from math import inf

from rotator.failures.rules import Kind
from rotator.pool.ratelimit.history import CallHistory, CallSample
from rotator.pool.ratelimit.members import AccountMembers
from rotator.pool.ratelimit.pace import Pace, Terms
from rotator.pool.ratelimit.sharing import Lesson
from rotator.pool.ratelimit.turns import Turns, better_claim

CALLS_PER_RISK = 4  # each so many calls with no refusal let one more go before its fate is known
LOOK_AGAIN = 1.0  # at the latest, when waiting for a call to end
STAND_ASIDE = 0.02  # seconds for which a suspect leaves a call to the one that carries them
TOGETHER = 1.0  # refusals this close may be one limiter's
WAITS_AGREE = 1.5
ROUNDING = 1.0  # a stated wait may be this much too long
TOKEN_SPAN = 60.0


class Account:
    """One history and one pace, for one quota group or for several that seem to share a limiter.

    Any rule may be wrong, so after a refusal calls go one at a time, and then more and more together.
    """

    def __init__(self, members: AccountMembers, calls: Iterable[CallSample], since: float, turns: Turns) -> None:
        self.members, self.history, self._turns = members, CallHistory(calls), turns
        self.name, self.since = min(members.all), since
        self.paces: dict[str | None, Pace] = {}  # by what the refusals said had run out
        self.last_refusal: CallSample | None = None
        self.concluded_at, self._concluded_here = -inf, False
        self._unlearned: dict[str | None, CallSample] = {}
        self._learn_at, self._streak = inf, 0
        self._changed = -inf  # when a call last began or ended
        self._claim: CallSample | None = None
        self._stated_until: dict[str, float] = {}  # by the group that was told
        for call in self.history.calls:
            if call.refused:
                self._note_refusal(call)
                self._plan_to_learn(call, call.heard + self.history.lag / 2)

    def catch_up(self, now: float) -> bool:
        """Act on what has become plain by `now`. True if that is a new conclusion."""
        if now >= self._learn_at:
            for said, refusal in self._unlearned.items():
                self.paces.setdefault(said, Pace(self.history, said, Terms(self.since))).learn(refusal, now)
            self._learn_at, self._unlearned = inf, {}
        elif self._unlearned:
            return False
        else:
            self.paces = {said: pace for said, pace in self.paces.items() if not pace.is_over()}
            if not sum(pace.catch_up(now) for pace in self.paces.values()):
                return False
        self.concluded_at, self._concluded_here = now, True
        return True

    def adopt(self, lessons: list[Lesson], at: float) -> None:
        """Take up another replica's conclusion. Only refusals that came after it are left to learn from."""
        self.paces = {said: Pace(self.history, said, terms, rule) for said, rule, terms in lessons}
        self.concluded_at, self._concluded_here = at, False
        later = {said: call for said, call in self._unlearned.items() if call.heard > at and not call.replica}
        self._unlearned, self._learn_at = later, self._learn_at if later else inf

    def is_over(self) -> bool:
        return not self.paces and not self._unlearned

    def blocking(self, group: str, requests: int, tokens: int, now: float) -> tuple[float, Kind]:
        """A time that is not in the future means that the call may go."""
        until = self._stated_until.get(group, -inf)
        if self.members.is_asked(group, tokens, now):
            return until, Kind.BUSY
        if (unsure := self._unsure_until()) > now >= until:
            return unsure, Kind.BUSY
        until = max(until, max(self._stated_until.values(), default=-inf) - ROUNDING)
        for pace in self.paces.values():
            paced = pace.free_at(requests, tokens)
            if paced > now >= until and pace.waits_for_an_end(now):
                return min(paced, now + LOOK_AGAIN), Kind.BUSY
            until = max(until, paced)

        opening, give_way = max(until, unsure, self._changed), 0.0
        if self._turns.peers and not self._has_room_for_all_replicas(requests, tokens, now):
            give_way = self._turns.give_way(opening, self._claim)
        if self.members.stands_aside(group, self.history):
            give_way += STAND_ASIDE + self._turns.round_trip * len(self._turns.peers)
        return opening + give_way if give_way else until, Kind.RATE

    def admit(self, call: CallSample, now: float) -> None:
        if self._turns.peers and not call.replica:
            call.in_turn = not self._has_room_for_all_replicas(call.requests, call.tokens, now)
        if call.in_turn:
            self._claim = better_claim(self._claim, call)
        if not call.replica or call.sent > self.concluded_at - self._turns.round_trip:
            self._streak += 1
            for pace in self.paces.values():
                pace.admit(call)
                if pace.beyond[:1] == [call]:
                    self._streak = 0
        elif self._concluded_here and self.last_refusal:  # without this call, which another replica had yet to tell of
            self._plan_to_learn(self.last_refusal, now + self._turns.round_trip)
        self.members.admit(call)
        self.history.add(call)
        self._changed = max(self._changed, call.sent)

    def ended(self, call: CallSample) -> None:
        self.history.open.discard(call)
        self._changed = max(self._changed, call.ended)

    def refused(self, call: CallSample) -> None:
        self.ended(call)
        if not call.replica:
            self.members.refused(call, self._busy(call))
        self._note_refusal(call)
        if not call.replica:
            self._plan_to_learn(call, call.heard + self.history.lag / 2 + self._turns.round_trip / 2)

    def was_refused_with(self, other: "Account") -> bool:
        """Refused at about the same time, told the same wait, and neither took a call once the other was refused."""
        mine, theirs = self.last_refusal, other.last_refusal
        if mine is None or theirs is None or abs(mine.heard - theirs.heard) > TOGETHER:
            return False
        if mine.unit != theirs.unit or abs(mine.wait - theirs.wait) > WAITS_AGREE:
            return False
        later = self.history.since(theirs.heard) + other.history.since(mine.heard)
        return not any(call.answered for call in later)

    def _unsure_until(self) -> float:
        """Until when too many calls may yet be refused, unless one is answered first."""
        if self._unlearned:
            return self._learn_at
        allowed, until = 1 + self._streak // CALLS_PER_RISK, self.members.asking_until(self.history)
        if self.last_refusal and self.last_refusal.heard > self.concluded_at:  # another replica is learning from it
            until = max(until, self.last_refusal.heard + self.history.lag + 2 * self._turns.round_trip)
        if len(self.history.open) < allowed:
            return until
        unheard = sorted(call.sent for call in self.history.open if call.heard == inf)
        return max(until, unheard[-allowed] + self.history.lag) if len(unheard) >= allowed else until

    def _has_room_for_all_replicas(self, requests: int, tokens: int, now: float) -> bool:
        """Supposing that each has sent, unheard of, as much as this one lately has."""
        lately = sum(not call.replica for call in self.history.since(now - self._turns.round_trip))
        calls = (len(self._turns.peers) + 1) * (lately + 1)
        roomy = all(pace.has_room(calls * requests, calls * tokens, now) for pace in self.paces.values())
        return roomy and self._streak >= calls * CALLS_PER_RISK

    def _busy(self, refused: CallSample) -> set[str]:
        """The groups that might be refused now even if each had its own limiter. None, if this refusal is no news."""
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
        self._unlearned[refusal.unit], self._learn_at = refusal, min(self._learn_at, at)
