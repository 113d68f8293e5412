"""What a batch does to the windows, for the stores that count in Python. lua/windows.lua does the same in Redis."""

from rotator.store.base import Commit, Decision, Level, Reservation

Buckets = dict[int, int]  # amounts by expiry


def windows_of(batch: Commit) -> set[str]:
    """The windows that a batch reads or changes."""
    changed = {bucket.window for bucket in [*batch.changes.spent, *batch.floors]}
    return changed | {claim.window for claims in batch.calls for claim in claims}


class Counters:
    """Some windows at one moment. A bucket that is empty or has expired is not kept."""

    def __init__(self, windows: dict[str, Buckets], now: float) -> None:
        self._now = now
        self.windows = {
            name: {expiry: amount for expiry, amount in buckets.items() if expiry > now}
            for name, buckets in windows.items()
        }

    def apply(self, batch: Commit) -> list[Decision]:
        for (window, expiry), amount in batch.changes.spent.items():
            self._add(window, expiry, amount)
        for (window, expiry), floor in batch.floors.items():
            self._add(window, expiry, max(floor - self.windows[window].get(expiry, 0), 0))
        return [self._rule(claims) for claims in batch.calls]

    def _rule(self, claims: list[Reservation]) -> Decision:
        for claim in claims:
            if not self.windows[claim.window]:
                self._add(claim.window, claim.expiry, claim.known)
        # A claim of nothing fits even a window that is overspent.
        granted = all(self._level(claim.window).total + claim.amount <= claim.limit for claim in claims if claim.amount)
        if granted:
            for claim in claims:
                self._add(claim.window, claim.expiry, claim.amount)
        return Decision(granted, [self._level(claim.window) for claim in claims])

    def _level(self, window: str) -> Level:
        buckets = self.windows[window]
        return Level(sum(buckets.values()), min(buckets, default=0))

    def _add(self, window: str, expiry: int, amount: int) -> None:
        buckets = self.windows[window]
        held = buckets.pop(expiry, 0) + amount
        if held > 0 and expiry > self._now:
            buckets[expiry] = held
