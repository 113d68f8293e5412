"""Finding out whether quota groups that are refused together really share an account."""

from math import inf

from rotator.pool.ratelimit.history import CallHistory, CallSample

ASKING = 0.5  # seconds after a refusal in which another key's fate says something about it
ENOUGH = 2  # witnesses that must agree: one may have been lucky, or not yet rested


class AccountMembers:
    """The quota groups that are paced as one account.

    Separate keys with equal limits are refused together too, so at first members are only suspects.
    One of them carries the calls while the others rest. When it is refused, a rested one is asked at
    once, as a witness. A witness that is refused as well shares the limiter. One that is taken has its
    own: then the next is asked, and if that agrees, the suspects part.
    """

    def __init__(self, suspects: set[str], proven: set[str]) -> None:
        self.suspects, self.proven, self.all = suspects, proven, suspects | proven
        self.apart: set[str] = set()  # the witnesses taken since the last refusal, and the group that drew it
        self._refusal: CallSample | None = None
        self._rested: set[str] = set()
        self._ask_until = -inf
        self._witness: CallSample | None = None
        self._agreed: list[set[str]] = []  # each refused witness, with the group that it followed
        self._unwitnessed, self._telling = 0, False

    def is_asked(self, group: str, tokens: int, now: float) -> bool:
        if self._refusal is None or self._witness or now >= self._ask_until or group not in self._rested:
            return False
        return self._refusal.unit != "tokens" or tokens >= self._refusal.tokens

    def asking_until(self, history: CallHistory) -> float:
        """When the witness's fate will be known."""
        return self._witness.sent + history.lag if self._witness else -inf

    def stands_aside(self, group: str, history: CallHistory) -> bool:
        """Whether the group should leave the next call to another, if another will take it."""
        if group not in self.suspects or len(self.all) == 1 or not history.calls:
            return False
        last = history.calls[-1]
        # While all are refused they try in turn, so that none which could answer is overlooked.
        carries = group != last.group if last.refused else group == last.group
        return bool(self.proven) or not carries

    def admit(self, call: CallSample) -> None:
        if not call.replica and self.is_asked(call.group, call.tokens, call.sent):
            self._witness = call
            self._rested.remove(call.group)

    def refused(self, call: CallSample, busy: set[str]) -> None:
        """`busy` are the groups that have not rested, and would prove nothing by being refused."""
        if call is self._witness and self._refusal:
            if self._telling:
                self._agreed.append({self._refusal.group, call.group})
            self._witness, self._ask_until, self._unwitnessed = None, -inf, 0
            if len(self._agreed) >= ENOUGH:
                self.proven = self.proven.union(*self._agreed)
                self.suspects = self.all - self.proven
        elif busy and self.suspects and len(self.all) > 1:
            self._refusal, self._ask_until = call, call.heard + ASKING
            others, self.apart = self.suspects - {call.group}, {call.group}
            self._rested, self._telling = others - busy or others, bool(others - busy)
            self._unwitnessed += 1

    def should_part(self, history: CallHistory, now: float) -> bool:
        if self._witness is None:
            # With no witness to be had, a suspicion must not last.
            return self._unwitnessed >= ENOUGH and now >= self._ask_until
        if not history.is_taken(self._witness, now):
            return False
        self.apart.add(self._witness.group)
        self._witness, self._ask_until = None, now + ASKING
        return len(self.apart) > ENOUGH or not self._rested
