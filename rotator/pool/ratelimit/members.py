"""Finds out whether quota groups that are refused together really share an account."""

from math import inf

from rotator.pool.ratelimit.history import CallHistory, CallSample

CONTROL_SECONDS = 0.5  # seconds after a refusal during which a call on another key can serve as a control
CONTROLS_NEEDED = 2  # control keys that must agree: one may have been lucky, or not idle for long


class AccountMembers:
    """The quota groups that are paced as one account.

    Separate keys with equal limits are also refused together, so at first a member is only *presumed* to share. To test
    that, one member carries all the calls while the others stay idle. When it is refused, the next call goes at once to
    an idle member, the control key:

    - If two control keys are refused too, the groups involved are *proven* to share the limiter.
    - If two control keys in a row accept their calls, they have limiters of their own, and the account is split.
    """

    def __init__(self, presumed: set[str], proven: set[str]) -> None:
        self.presumed, self.proven, self.all = presumed, proven, presumed | proven
        # The group that was last refused, and the control groups that have taken a call since.
        self.apart: set[str] = set()
        self._refusal: CallSample | None = None
        self._idle: set[str] = set()
        self._ask_until = -inf
        self._control: CallSample | None = None
        self._agreed: list[set[str]] = []  # each refused control group, paired with the group refused before it
        # `_unchecked` counts refusals since a control key was last refused. `_has_idle_control` is whether any
        # candidate was really idle, so that its refusal would be evidence.
        self._unchecked, self._has_idle_control = 0, False

    def is_asked(self, group: str, tokens: int, now: float) -> bool:
        """Returns whether a call on this group should go now, as the control call."""
        if self._refusal is None or self._control or now >= self._ask_until or group not in self._idle:
            return False
        return self._refusal.unit != "tokens" or tokens >= self._refusal.tokens

    def asking_until(self, history: CallHistory) -> float:
        """Returns the time by which the control call will have been refused, if it is going to be."""
        return self._control.sent + history.lag if self._control else -inf

    def stands_aside(self, group: str, history: CallHistory) -> bool:
        """Returns whether the group should stay idle and leave the next call to another member."""
        if group not in self.presumed or len(self.all) == 1 or not history.calls:
            return False
        last = history.calls[-1]
        # After a refusal another member goes next, so that one which could answer is not overlooked.
        carries = group != last.group if last.refused else group == last.group
        return bool(self.proven) or not carries

    def on_sent(self, call: CallSample) -> None:
        if not call.replica and self.is_asked(call.group, call.tokens, call.sent):
            self._control, call.is_test = call, True
            self._idle.remove(call.group)

    def on_refused(self, call: CallSample, busy: set[str]) -> None:
        """Records a refusal. It either is a control call's result, or starts a new test.

        `busy` are the groups that have not been idle, so a refusal of theirs would prove nothing.
        """
        if call is self._control and self._refusal:
            if self._has_idle_control:
                self._agreed.append({self._refusal.group, call.group})
            self._control, self._ask_until, self._unchecked = None, -inf, 0
            if len(self._agreed) >= CONTROLS_NEEDED:
                self.proven = self.proven.union(*self._agreed)
                self.presumed = self.all - self.proven
        elif busy and self.presumed and len(self.all) > 1:
            self._refusal, self._ask_until = call, call.heard + CONTROL_SECONDS
            others, self.apart = self.presumed - {call.group}, {call.group}
            self._idle, self._has_idle_control = others - busy or others, bool(others - busy)
            self._unchecked += 1

    def review_at(self, history: CallHistory) -> float:
        """Returns when `should_part` will next have something to decide."""
        if self._control:
            return min(self._control.heard, self._control.departed + history.lag)
        # If no control call could be sent after several refusals, the presumption expires.
        return self._ask_until if self._unchecked >= CONTROLS_NEEDED else inf

    def should_part(self, history: CallHistory, now: float) -> bool:
        """Records the control call's result, and returns whether the presumed members should be split off."""
        if now < self.review_at(history):
            return False
        control, self._control = self._control, None
        if control is None or control.refused:
            return control is None
        self.apart.add(control.group)
        self._ask_until = now + CONTROL_SECONDS
        return len(self.apart) > CONTROLS_NEEDED or not self._idle
