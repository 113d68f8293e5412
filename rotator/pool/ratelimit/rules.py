"""Defines the rules that model a provider's limiter: a concurrency cap, a token bucket and a window."""

import bisect
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from math import inf

from rotator.pool.ratelimit.history import CallHistory, CallSample


@dataclass
class Rule(ABC):
    """A model of a limiter. It takes a call if the load of earlier calls plus the call's amount is within `limit`."""

    unit: str
    limit: float

    @property
    @abstractmethod
    def rate(self) -> float:
        """The amount that it lets through each second, in the long run."""

    @property
    def memory(self) -> float:
        """The seconds that a full load takes to clear."""
        return self.limit / self.rate

    def longest_wait(self, amount: int) -> float:
        """Returns the longest that the rule could make a call of this amount wait."""
        return self.memory

    @abstractmethod
    def charge(self, amount: int, now: float) -> None: ...

    @abstractmethod
    def free_at(self, amount: int) -> float:
        """Returns when there will be room for the amount, or for the whole limit if that is less."""

    @abstractmethod
    def room(self, now: float) -> float: ...

    @abstractmethod
    def describe(self) -> str: ...

    def weight(self, call: CallSample) -> int:
        """Returns the amount that a past call adds to the load."""
        return 0 if call.refused else call.amount(self.unit)

    def loaded(self, history: CallHistory) -> "Rule":
        """Returns a copy of the rule that is charged with the calls in the history, and no others."""
        rule = replace(self)
        for call in history.calls:
            if weight := rule.weight(call):
                rule.charge(weight, call.departed)
        return rule


@dataclass
class ConcurrencyRule(Rule):
    """A cap on the number of calls in flight."""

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
        """Does nothing, because `_under_way` is the history's own set of calls in flight."""

    def free_at(self, amount: int) -> float:
        return -inf if len(self._under_way) < self.limit else inf

    def room(self, now: float) -> float:
        return inf

    def describe(self) -> str:
        return f"{self.limit:.0f} at once"


@dataclass
class BucketRule(Rule):
    """A bucket whose load drains steadily (GCRA). With a limit of one call, it spaces calls evenly."""

    drain: float  # the amount that drains each second
    slack: float  # extra seconds of wait, since the previous call may have reached the provider late
    _empty_at: float = field(default=-inf, init=False)

    @property
    def rate(self) -> float:
        return self.drain

    def longest_wait(self, amount: int) -> float:
        return amount / self.drain

    def charge(self, amount: int, now: float) -> None:
        self._empty_at = max(self._empty_at, now) + amount / self.drain

    def postpone(self, amount: int, now: float) -> None:
        """Makes an amount that was already charged start draining at `now`, because its call was sent late."""
        self._empty_at = max(self._empty_at, now + amount / self.drain)

    def free_at(self, amount: int) -> float:
        return self._empty_at - max(self.limit - amount, 0) / self.drain + self.slack

    def room(self, now: float) -> float:
        return self.limit - max(self._empty_at - now, 0) * self.drain

    def describe(self) -> str:
        return f"{60 * self.drain:.0f} {self.unit} a minute, in bursts of {self.limit:.0f}"


@dataclass
class WindowRule(Rule):
    """A limit for each `span` seconds. The window slides, unless `edge` gives a boundary of a fixed window."""

    span: float
    edge: float | None
    counts_refusals: bool
    slack: float  # extra seconds that a call is counted for, since it may have reached the provider late
    _expiries: list[float] = field(default_factory=lambda: [-inf], init=False)
    _totals: list[int] = field(default_factory=lambda: [0], init=False)  # the running total at each expiry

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
