"""What has been spent against declared limits. The stores count in the same way.

Whatever is spent goes into a bucket that expires when it stops counting.
"""

from dataclasses import dataclass
from math import inf

from cachetools import FIFOCache

from rotator.limits.declared import Limit
from rotator.limits.estimate import CostEstimate

MAX_WINDOWS = 200_000
RECHECK_RESERVED = 1.0  # seconds


@dataclass(slots=True)
class Debit:
    """What one call has taken from one window: at first a reservation, later what it used."""

    limit: Limit
    expiry: int
    amount: int
    for_output: int = 0  # the part of a reservation that may well come back
    recorded: bool = False  # the store has it, or will get it from the journal


class Window:
    """What counts against one limit: amounts by expiry, the soonest first."""

    __slots__ = ("buckets", "for_output", "shared", "shared_until", "total")

    def __init__(self) -> None:
        self.buckets: dict[int, int] = {}
        self.total = 0
        self.for_output = 0  # reserved by this process's calls under way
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

    def free_at(self, limit: int, need: float, now: float) -> float:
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
        self.by_name: FIFOCache[str, Window] = FIFOCache(MAX_WINDOWS)

    def get(self, name: str) -> Window:
        if (window := self.by_name.get(name)) is None:
            window = self.by_name[name] = Window()
        return window

    def left(self, limit: Limit, now: float) -> int:
        window = self.by_name.get(limit.window)
        return max(limit.amount - (window.used(now) if window else 0), 0)

    def free_at(
        self, limits: list[Limit], requests: int, tokens: int, now: float, estimate: CostEstimate | None = None
    ) -> tuple[float, Limit | None]:
        """When all the limits have room (never, if one is too small), and the one that is last to.

        Where only reservations are in the way, that is in a moment, since they may come back at any time.
        """
        latest, tightest = now, None
        for limit in limits:
            least, at = limit.need(requests, tokens, estimate).least, now
            if least > limit.amount:
                at = inf
            elif least and (window := self.by_name.get(limit.window)):
                at = window.free_at(limit.amount, least, now)
                if at > now and window.used(now) - window.for_output + least <= limit.amount:
                    at = min(at, now + RECHECK_RESERVED)
            if at > latest:
                latest, tightest = at, limit
        return latest, tightest

    def debit(
        self, limits: list[Limit], requests: int, tokens: int, now: float, estimate: CostEstimate | None = None
    ) -> list[Debit]:
        debits = []
        for limit in limits:
            certain, least, most = limit.need(requests, tokens, estimate)
            amount = int(least if least == most else max(least, min(most, self.left(limit, now))))
            debit, window = Debit(limit, limit.expiry(now), amount, amount - int(certain)), self.get(limit.window)
            window.add(debit.expiry, amount)
            window.for_output += debit.for_output
            debits.append(debit)
        return debits

    def correct(self, debit: Debit, amount: int) -> int:
        """Makes a debit `amount` instead, and returns the change."""
        change, debit.amount = amount - debit.amount, amount
        if window := self.by_name.get(debit.limit.window):
            window.for_output = max(window.for_output - debit.for_output, 0)
            if debit.expiry in window.buckets:
                window.add(debit.expiry, change)
                window.shared += change if debit.recorded else 0
        debit.for_output = 0
        return change

    def raise_to(self, name: str, expiry: int, used: int) -> None:
        """Take in a bucket's count that includes other processes' spending."""
        window = self.get(name)
        window.add(expiry, max(used - window.buckets.get(expiry, 0), 0))

    def lower_to_shared(self, name: str, expiry: int) -> None:
        """Takes in the store's count of a one-bucket window, if it has given one and that is lower than ours."""
        window = self.get(name)
        if window.shared_until and (excess := window.buckets.get(expiry, 0) - window.shared) > 0:
            window.add(expiry, -excess)

    def sweep(self, now: float) -> None:
        for name in [name for name, window in self.by_name.items() if not (window.used(now) or window.for_output)]:
            del self.by_name[name]
