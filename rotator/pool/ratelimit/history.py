"""The calls that an account has lately made, which are all that is known of its limiter."""

import bisect
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from operator import attrgetter
from typing import NamedTuple

MEMORY = 600.0  # seconds
MAX_CALLS = 4096
MAX_LAG_SECONDS = 2.0
MAX_FITTED_SECONDS = 120  # seconds; no longer window is looked for

by_sent = attrgetter("sent")


class Mark(NamedTuple):
    """Where a call stands among all that its group has sent, in each unit."""

    through: dict[str, int]  # up to and with it
    settled: dict[str, int]  # what was sent early enough to have surely reached the provider before it


@dataclass(slots=True, eq=False)
class CallSample:
    """One upstream call, by this process or another. It counts as taken unless it is refused."""

    group: str
    sent: float
    requests: int
    tokens: int
    client: str = ""
    repeat: bool = False  # its request has been refused before
    replica: str = ""  # empty for this process
    in_turn: bool = False  # room was short, so its replica waited for its turn
    shared: bool = False  # other replicas have been told of it
    late: float = 0.0  # the seconds from its lease to its leaving, if it is this process's
    heard: float = inf  # when it was answered or refused
    ended: float = inf
    refused: bool = False
    wait: float = 0.0  # what the refusal stated
    until_reset: bool = False  # and that was only when the limit would be whole again
    unit: str | None = None  # what the refusal said had run out
    by_size: bool = False  # and its wait holds only for calls as large
    mark: Mark | None = None  # if headers were counting when it was sent

    @property
    def departed(self) -> float:
        return self.sent + self.late

    @property
    def answered(self) -> bool:
        return self.heard < inf and not self.refused

    @property
    def has_loose_wait(self) -> bool:
        """Whether a rule may send a call before the stated wait is over."""
        return self.until_reset and self.wait <= MAX_FITTED_SECONDS

    def amount(self, unit: str) -> int:
        return self.tokens if unit == "tokens" else self.requests


class CallHistory:
    """An account's recent calls, in the order in which they were sent."""

    def __init__(self, calls: Iterable[CallSample]) -> None:
        self.calls = sorted(calls, key=by_sent)[-MAX_CALLS:]
        self.open = {call for call in self.calls if call.ended == inf}
        self.lag = MAX_LAG_SECONDS  # a refusal comes within so many seconds of its call
        self.jitter = 0.0  # by how much the way to the provider varies
        self._round_trips: deque[float] = deque(maxlen=8)

    def add(self, call: CallSample) -> None:
        bisect.insort(self.calls, call, key=by_sent)
        self.open.add(call)
        if len(self.calls) > MAX_CALLS:
            del self.calls[0]

    def remove(self, call: CallSample) -> None:
        self.open.discard(call)
        if call in self.since(call.sent):
            self.calls.remove(call)

    def since(self, moment: float) -> list[CallSample]:
        return self.calls[bisect.bisect_left(self.calls, moment, key=by_sent) :]

    def forget_old(self, now: float) -> None:
        self.calls = self.since(now - MEMORY)

    def is_taken(self, call: CallSample, now: float) -> bool:
        """A long call is known to be taken well before it is answered: a refusal would have come by now."""
        return not call.refused and min(call.heard, call.departed + self.lag) <= now

    def time_refusal(self, refused: CallSample) -> None:
        self._round_trips.append(refused.heard - refused.departed)
        trips = sorted(self._round_trips)
        usual = trips[len(trips) // 2]
        self.lag = min(1.5 * usual + 0.01, MAX_LAG_SECONDS)
        self.jitter = max(usual - trips[0], usual / 12, 0.002)

    def last_taken(self) -> float:
        return next((call.sent for call in reversed(self.calls) if not call.refused), -inf)

    def refusals_in_a_row(self) -> list[CallSample]:
        """Those since the last call that was taken, the latest first."""
        found = []
        for call in reversed(self.calls):
            if not call.refused:
                break
            found.append(call)
        return found
