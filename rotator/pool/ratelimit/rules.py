"""The shapes that a limiter can have. One with its limit filled in is a rule: our own copy of the provider's."""

import bisect
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from math import inf

from rotator.pool.ratelimit.history import CallHistory, CallSample


@dataclass
class Rule(ABC):
    """A call is taken if the load of earlier calls and its own amount are together within `limit`."""

    unit: str
    limit: float

    @property
    @abstractmethod
    def rate(self) -> float:
        """The amount that it lets through each second, in the long run."""

    @property
    def memory(self) -> float:
        """The seconds in which a full load passes."""
        return self.limit / self.rate

    def longest_wait(self, amount: int) -> float:
        """That it could ever make a call wait."""
        return self.memory

    @abstractmethod
    def charge(self, amount: int, now: float) -> None: ...

    @abstractmethod
    def free_at(self, amount: int) -> float:
        """When there is room for the amount, or for the whole limit if that is less."""

    @abstractmethod
    def room(self, now: float) -> float: ...

    @abstractmethod
    def describe(self) -> str: ...

    def weight(self, call: CallSample) -> int:
        return 0 if call.refused else call.amount(self.unit)

    def loaded(self, history: CallHistory) -> "Rule":
        """A copy that bears the load of these calls, and no other."""
        rule = replace(self)
        for call in history.calls:
            if weight := rule.weight(call):
                rule.charge(weight, call.departed)
        return rule


@dataclass
class ConcurrencyRule(Rule):
    """A cap on calls under way."""

    usual_seconds: float
    _under_way: set[CallSample] = field(default_factory=set, init=False)

    @property
    def rate(self) -> float:
        return self.limit / self.usual_seconds

    def loaded(self, history: CallHistory) -> Rule:
        rule = replace(self)
        rule._under_way = history.open
        return rule

    def charge(self, amount: int, now: float) -> None:
        """The history keeps the calls under way up to date."""

    def free_at(self, amount: int) -> float:
        return -inf if len(self._under_way) < self.limit else inf

    def room(self, now: float) -> float:
        return inf

    def describe(self) -> str:
        return f"{self.limit:.0f} at once"


@dataclass
class BucketRule(Rule):
    """The load drains steadily (GCRA). With a limit of one call, that is even spacing."""

    drain: float  # each second
    slack: float  # seconds that a call waits longer, since the last may have reached the provider late
    _empty_at: float = field(default=-inf, init=False)

    @property
    def rate(self) -> float:
        return self.drain

    def longest_wait(self, amount: int) -> float:
        return amount / self.drain

    def charge(self, amount: int, now: float) -> None:
        self._empty_at = max(self._empty_at, now) + amount / self.drain

    def postpone(self, amount: int, now: float) -> None:
        """What was charged has only now begun to drain."""
        self._empty_at = max(self._empty_at, now + amount / self.drain)

    def free_at(self, amount: int) -> float:
        return self._empty_at - max(self.limit - amount, 0) / self.drain + self.slack

    def room(self, now: float) -> float:
        return self.limit - max(self._empty_at - now, 0) * self.drain

    def describe(self) -> str:
        return f"{60 * self.drain:.0f} {self.unit} a minute, in bursts of {self.limit:.0f}"


@dataclass
class WindowRule(Rule):
    """So much in a span of time, which slides unless `edge` gives a moment at which it starts afresh."""

    span: float
    edge: float | None
    counts_refusals: bool
    slack: float  # seconds that a call is counted longer, since it may have reached the provider late
    _expiries: list[float] = field(default_factory=lambda: [-inf], init=False)
    _totals: list[int] = field(default_factory=lambda: [0], init=False)  # of all calls, up to each expiry

    @property
    def rate(self) -> float:
        return self.limit / self.span

    def weight(self, call: CallSample) -> int:
        return call.amount(self.unit) if self.counts_refusals else super().weight(call)

    def charge(self, amount: int, now: float) -> None:
        began = now if self.edge is None else now - (now - self.edge) % self.span
        self._expiries.append(max(began + self.span + self.slack, self._expiries[-1]))
        self._totals.append(self._totals[-1] + amount)

    def free_at(self, amount: int) -> float:
        must_expire = self._totals[-1] - max(self.limit - amount, 0)
        return self._expiries[bisect.bisect_left(self._totals, must_expire)]

    def room(self, now: float) -> float:
        expired = self._totals[bisect.bisect_right(self._expiries, now) - 1]
        return self.limit - (self._totals[-1] - expired)

    def describe(self) -> str:
        return f"{self.limit:.0f} {self.unit} in {self.span:g} s"
