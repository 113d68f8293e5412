"""Counts what has been spent and reserved against one limit. The stores count in the same way.

Spending is grouped into buckets by the time at which it stops counting against the limit.
"""


class Window:
    """This process's view of one limit: amounts by expiry, the soonest first, and the reservations."""

    __slots__ = (
        *("buckets", "total", "shared", "shared_until"),
        *("reserved", "confirmed", "forfeit", "elsewhere", "elsewhere_until", "spent_alone"),
    )

    def __init__(self) -> None:
        self.buckets: dict[int, int] = {}
        self.total = 0
        # The total that all processes had spent when the store last reported, and the time until which none of it
        # expires.
        self.shared, self.shared_until = 0, 0.0
        self.reserved = 0  # reserved by this process's calls in flight
        # The part of `reserved` that the store knows of, and what the store charges for it if this process dies.
        self.confirmed = self.forfeit = 0
        # Reserved by other processes, and until when that figure is valid.
        self.elsewhere, self.elsewhere_until = 0, 0.0
        self.spent_alone = 0  # spent by this process since the store became unreachable

    def add(self, expiry: int, amount: int) -> None:
        if expiry not in self.buckets and expiry < next(reversed(self.buckets), 0):
            self.buckets = dict(sorted({**self.buckets, expiry: 0}.items()))
        old = self.buckets.get(expiry, 0)
        self.buckets[expiry] = max(old + amount, 0)
        self.total += self.buckets[expiry] - old

    def raise_to(self, expiry: int, amount: int) -> None:
        """Raises a bucket to the store's count, which includes other processes' spending. It never lowers it."""
        self.add(expiry, max(amount - self.buckets.get(expiry, 0), 0))

    def used(self, now: float) -> int:
        """Returns the spending that still counts, and drops the buckets that have expired."""
        while self.buckets and (oldest := next(iter(self.buckets))) <= now:
            self.total -= self.buckets.pop(oldest)
            self.spent_alone = min(self.spent_alone, self.total)
        return max(self.total, self.shared) if now < self.shared_until else self.total

    def all_reserved(self, now: float) -> int:
        return self.reserved + (self.elsewhere if now < self.elsewhere_until else 0)

    def free_at(self, limit: int, need: float, now: float) -> float:
        """Returns when `need` will fit within `limit`. Only spending is considered, not reservations."""
        if self.used(now) + need <= limit:
            return now
        at = self.shared_until if self.shared + need > limit else now
        excess = self.total + need - limit
        for expiry, amount in self.buckets.items():
            if excess <= 0:
                break
            at, excess = max(at, expiry), excess - amount
        return at
