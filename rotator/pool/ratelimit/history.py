"""Keeps an account's recent calls, which are the only evidence about its limiter."""

import bisect
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, fields
from math import inf
from operator import attrgetter
from typing import Any, NamedTuple

HISTORY_SECONDS = 600.0  # how long calls, and what was learned from them, are kept
MAX_CALLS = 4096
MAX_LAG_SECONDS = 2.0  # a refusal is assumed to arrive within this long of its call
MAX_FITTED_SECONDS = 120  # the longest window that is fitted

by_sent = attrgetter("sent")

Sender = tuple[str, str]  # a client, and the service tier that it asked for


class Mark(NamedTuple):
    """The running totals of what a group had sent at the time of one call, by unit."""

    through: dict[str, int]  # everything up to and including this call
    settled: dict[str, int]  # only what was sent early enough to be sure of reaching the provider first


@dataclass(slots=True, eq=False)
class CallSample:
    """One upstream call, by this process or another. It counts as taken unless it is refused."""

    group: str
    sent: float
    requests: int
    tokens: int
    sender: Sender = ("", "")
    repeat: bool = False  # its request has been refused before
    replica: str = ""  # empty for this process
    in_turn: bool = False  # there was little room, so its replica waited for its turn
    is_test: bool = False  # it went beyond a rule, or to a control key
    is_early_test: bool = False  # it was one of the first few beyond a rule, so the rule predicts a refusal
    is_misfit: bool = False  # the rule did not predict its refusal, and no rule explains that afterwards
    shared: bool = False  # other replicas have been told of it
    late: float = 0.0  # seconds from its lease until it was really sent; known only for this process's calls
    heard: float = inf  # when it was answered or refused
    ended: float = inf
    refused: bool = False
    wait: float = 0.0  # the wait that the refusal stated, in seconds
    until_reset: bool = False  # the wait is the time until the limit fully resets, so it may be too long
    unit: str | None = None  # what the refusal said had run out
    by_size: bool = False  # the wait applies only to calls at least as large
    mark: Mark | None = None  # set if the group had a `HeaderLimiter` when the call was sent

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

    def refuse(self, now: float, wait: float, unit: str | None = None, *, until_reset: bool = False) -> None:
        self.heard, self.ended, self.refused = now, now, True
        self.wait, self.until_reset, self.unit = wait, until_reset, unit


_all_fields = attrgetter(*(field.name for field in fields(CallSample)))


class HistoryCopy(NamedTuple):
    """A snapshot of a history for the fitting thread. It is quick to take; that thread does the slow `restore`."""

    rows: list[tuple[Any, ...]]
    lag: float
    jitter: float

    def restore(self) -> "CallHistory":
        history = CallHistory(CallSample(*row) for row in self.rows)
        history.lag, history.jitter = self.lag, self.jitter
        return history


class CallHistory:
    """An account's recent calls, in the order in which they were sent."""

    def __init__(self, calls: Iterable[CallSample]) -> None:
        self.calls = sorted(calls, key=by_sent)[-MAX_CALLS:]
        self.open = {call for call in self.calls if call.ended == inf}  # the calls in flight
        self.lag = MAX_LAG_SECONDS  # a refusal arrives within this many seconds of its call
        self.jitter = 0.0  # how much the travel time to the provider varies, in seconds
        self._round_trips: deque[float] = deque(maxlen=8)

    def copy(self) -> HistoryCopy:
        return HistoryCopy(list(map(_all_fields, self.calls)), self.lag, self.jitter)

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
        self.calls = self.since(now - HISTORY_SECONDS)

    def is_taken(self, call: CallSample, now: float) -> bool:
        """Returns whether the call has been answered, or a refusal would have come by now."""
        return not call.refused and min(call.heard, call.departed + self.lag) <= now

    def time_refusal(self, refused: CallSample) -> None:
        """Updates `lag` and `jitter` from the round-trip time of a refused call."""
        self._round_trips.append(refused.heard - refused.departed)
        trips = sorted(self._round_trips)
        usual = trips[len(trips) // 2]
        self.lag = min(1.5 * usual + 0.01, MAX_LAG_SECONDS)
        self.jitter = max(usual - trips[0], usual / 12, 0.002)

    def last_taken(self) -> float:
        """Returns when the latest call that has not been refused was sent."""
        return next((call.sent for call in reversed(self.calls) if not call.refused), -inf)

    def refusals_in_a_row(self) -> list[CallSample]:
        """Returns the refusals since the last call that was taken, the latest first."""
        found = []
        for call in reversed(self.calls):
            if not call.refused:
                break
            found.append(call)
        return found
