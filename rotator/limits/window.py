"""Counts what has been spent and reserved against one limit. The stores count in the same way.

Whatever is spent goes into a bucket that expires when it stops counting.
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
        # What all processes had spent when the store last said, and until when none of it expires.
        self.shared, self.shared_until = 0, 0.0
        self.reserved = 0  # by this process's calls under way
        self.confirmed = self.forfeit = 0  # the part of that which the store knows of, and its charge if we die
        self.elsewhere, self.elsewhere_until = 0, 0.0  # reserved by other processes, and how long that is believed
        self.spent_alone = 0  # since the store became unreachable

    def add(self, expiry: int, amount: int) -> None:
        if expiry not in self.buckets and expiry < next(reversed(self.buckets), 0):
            self.buckets = dict(sorted({**self.buckets, expiry: 0}.items()))
        old = self.buckets.get(expiry, 0)
        self.buckets[expiry] = max(old + amount, 0)
        self.total += self.buckets[expiry] - old

    def raise_to(self, expiry: int, amount: int) -> None:
        """Takes in a bucket's count that includes other processes' spending."""
        self.add(expiry, max(amount - self.buckets.get(expiry, 0), 0))

    def used(self, now: float) -> int:
        while self.buckets and (oldest := next(iter(self.buckets))) <= now:
            self.total -= self.buckets.pop(oldest)
            self.spent_alone = min(self.spent_alone, self.total)
        return max(self.total, self.shared) if now < self.shared_until else self.total

    def all_reserved(self, now: float) -> int:
        return self.reserved + (self.elsewhere if now < self.elsewhere_until else 0)

    def free_at(self, limit: int, need: float, now: float) -> float:
        """Returns when so much will be left, going by what is spent."""
        if self.used(now) + need <= limit:
            return now
        at = self.shared_until if self.shared + need > limit else now
        excess = self.total + need - limit
        for expiry, amount in self.buckets.items():
            if excess <= 0:
                break
            at, excess = max(at, expiry), excess - amount
        return at
