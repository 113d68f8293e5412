"""Finds out whether quota groups that are refused together really share an account."""

from math import inf

from rotator.pool.ratelimit.history import CallHistory, CallSample

ASKING = 0.5  # seconds after a refusal in which another key's fate says something about it
ENOUGH = 2  # control keys that must agree: one may have been lucky, or not idle for long


class AccountMembers:
    """The quota groups that are paced as one account.

    Separate keys with equal limits are refused together too, so at first members are only presumed.
    One of them carries the calls while the others are idle. When it is refused, an idle one is asked at
    once, as a control key. One that is refused as well shares the limiter. One that is taken has its
    own: then the next is asked, and if that agrees, they part.
    """

    def __init__(self, presumed: set[str], proven: set[str]) -> None:
        self.presumed, self.proven, self.all = presumed, proven, presumed | proven
        self.apart: set[str] = set()  # the control calls taken since the last refusal, and the group that drew it
        self._refusal: CallSample | None = None
        self._idle: set[str] = set()
        self._ask_until = -inf
        self._control: CallSample | None = None
        self._agreed: list[set[str]] = []  # each refused control key, with the group that it followed
        self._unchecked, self._telling = 0, False

    def is_asked(self, group: str, tokens: int, now: float) -> bool:
        if self._refusal is None or self._control or now >= self._ask_until or group not in self._idle:
            return False
        return self._refusal.unit != "tokens" or tokens >= self._refusal.tokens

    def asking_until(self, history: CallHistory) -> float:
        """Returns when the control call's fate will be known."""
        return self._control.sent + history.lag if self._control else -inf

    def stands_aside(self, group: str, history: CallHistory) -> bool:
        """Returns whether the group should leave the next call to another, if another will take it."""
        if group not in self.presumed or len(self.all) == 1 or not history.calls:
            return False
        last = history.calls[-1]
        # While all are refused they try in turn, so that none which could answer is overlooked.
        carries = group != last.group if last.refused else group == last.group
        return bool(self.proven) or not carries

    def on_sent(self, call: CallSample) -> None:
        if not call.replica and self.is_asked(call.group, call.tokens, call.sent):
            self._control, call.is_test = call, True
            self._idle.remove(call.group)

    def on_refused(self, call: CallSample, busy: set[str]) -> None:
        """Notes a refusal. `busy` are the groups that have not been idle, and would prove nothing by being refused."""
        if call is self._control and self._refusal:
            if self._telling:
                self._agreed.append({self._refusal.group, call.group})
            self._control, self._ask_until, self._unchecked = None, -inf, 0
            if len(self._agreed) >= ENOUGH:
                self.proven = self.proven.union(*self._agreed)
                self.presumed = self.all - self.proven
        elif busy and self.presumed and len(self.all) > 1:
            self._refusal, self._ask_until = call, call.heard + ASKING
            others, self.apart = self.presumed - {call.group}, {call.group}
            self._idle, self._telling = others - busy or others, bool(others - busy)
            self._unchecked += 1

    def review_at(self, history: CallHistory) -> float:
        """Returns when `should_part` will next have something to decide."""
        if self._control:
            return min(self._control.heard, self._control.departed + history.lag)
        # With no control key to be had, a presumption must not last.
        return self._ask_until if self._unchecked >= ENOUGH else inf

    def should_part(self, history: CallHistory, now: float) -> bool:
        """Takes in the control call's fate, and returns whether the presumed members have limiters of their own."""
        if now < self.review_at(history):
            return False
        control, self._control = self._control, None
        if control is None or control.refused:
            return control is None
        self.apart.add(control.group)
        self._ask_until = now + ASKING
        return len(self.apart) > ENOUGH or not self._idle
