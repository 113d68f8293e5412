"""Declared limits, for provider keys and client keys alike. The stores count in the same way.

Whatever is spent goes into a bucket that expires when it stops counting: a minute after the end
of its second, or at the provider's midnight. So no sixty seconds ever hold more than the limit.
"""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from rotator.failures.retry_after import next_midnight

MOST_WINDOWS = 200_000


class Limit(NamedTuple):
    """So many requests or tokens in a minute or a day."""

    window: str
    name: str  # rpm, tpm, rpd or tpd
    amount: int
    tokens: bool
    zone: str  # whose midnight resets it; empty for a per-minute limit


def is_daily(window: str) -> bool:
    return window.startswith(("rpd", "tpd"))


def limits_of(owner: str, model: str, amounts: dict[str, int], zone: str) -> list[Limit]:
    return [
        Limit(f"{name}|{owner}|{model}", name, amount, name[0] == "t", zone if is_daily(name) else "")
        for name, amount in amounts.items()
    ]


@dataclass(slots=True)
class Debit:
    """What one call has taken from one window: at first an estimate, later what it used."""

    limit: Limit
    expiry: int
    amount: int


class Window:
    """What counts against one limit: amounts by expiry, the soonest first."""

    __slots__ = ("buckets", "shared", "shared_until", "total")

    def __init__(self) -> None:
        self.buckets: dict[int, int] = {}
        self.total = 0
        # What all processes had spent when the store last said, and until when none of it expires.
        self.shared, self.shared_until = 0, 0.0

    def add(self, expiry: int, amount: int) -> None:
        if expiry not in self.buckets and expiry < next(reversed(self.buckets), 0):
            self.buckets = dict(sorted({**self.buckets, expiry: 0}.items()))
        old = self.buckets.get(expiry, 0)
        self.buckets[expiry] = max(old + amount, 0)
        self.total += self.buckets[expiry] - old

    def used(self, now: float) -> int:
        while self.buckets and (oldest := next(iter(self.buckets))) <= now:
            self.total -= self.buckets.pop(oldest)
        return max(self.total, self.shared) if now < self.shared_until else self.total

    def free_at(self, limit: int, need: int, now: float) -> float:
        if self.used(now) + need <= limit:
            return now
        at = self.shared_until if self.shared + need > limit else now
        excess = self.total + need - limit
        for expiry, amount in self.buckets.items():
            if excess <= 0:
                break
            at, excess = max(at, expiry), excess - amount
        return at


class Windows:
    """This process's view of every window. A store that is shared has the last word."""

    def __init__(self) -> None:
        self.by_name: dict[str, Window] = {}

    def get(self, name: str) -> Window:
        if (window := self.by_name.get(name)) is None:
            if len(self.by_name) >= MOST_WINDOWS:
                del self.by_name[next(iter(self.by_name))]
            window = self.by_name[name] = Window()
        return window

    def left(self, limit: Limit, now: float) -> int:
        window = self.by_name.get(limit.window)
        return max(limit.amount - (window.used(now) if window else 0), 0)

    def free_at(self, limits: list[Limit], requests: int, tokens: int, now: float) -> tuple[float, Limit | None]:
        """When all the limits have room (never, if one is too small), and the one that is last to."""
        latest, tightest = now, None
        for limit in limits:
            need = tokens if limit.tokens else requests
            window = self.by_name.get(limit.window)
            at = inf if need > limit.amount else window.free_at(limit.amount, need, now) if window else now
            if at > latest:
                latest, tightest = at, limit
        return latest, tightest

    def debit(self, limits: list[Limit], requests: int, tokens: int, now: float) -> list[Debit]:
        debits = []
        for limit in limits:
            expiry = next_midnight(now, limit.zone) if limit.zone else int(now) + 61
            debits.append(Debit(limit, expiry, tokens if limit.tokens else requests))
            self.get(limit.window).add(expiry, debits[-1].amount)
        return debits

    def correct(self, debit: Debit, amount: int) -> int:
        """Make a debit `amount` instead, and return the change."""
        change, debit.amount = amount - debit.amount, amount
        window = self.by_name.get(debit.limit.window)
        if window and debit.expiry in window.buckets:
            window.add(debit.expiry, change)
            window.shared += change
        return change

    def raise_to(self, name: str, expiry: int, used: int) -> None:
        """Take in a bucket's count that includes other processes' spending."""
        window = self.get(name)
        window.add(expiry, max(used - window.buckets.get(expiry, 0), 0))

    def sweep(self, now: float) -> None:
        self.by_name = {name: window for name, window in self.by_name.items() if window.used(now)}
