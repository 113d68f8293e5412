"""What a batch does to the windows, for the stores that count in Python. lua/windows.lua does the same in Redis."""

from rotator.store.base import Commit, Decision, Level, Reservation

Buckets = dict[int, int]  # amounts by expiry


def windows_of(batch: Commit) -> set[str]:
    """The windows that a batch reads or changes."""
    changed = {bucket.window for bucket in [*batch.changes.spent, *batch.floors]}
    return changed | {reservation.window for reservations in batch.calls for reservation in reservations}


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
        return [self._rule(reservations) for reservations in batch.calls]

    def _rule(self, reservations: list[Reservation]) -> Decision:
        for reservation in reservations:
            if not self.windows[reservation.window]:
                self._add(reservation.window, reservation.expiry, reservation.known)
        # A reservation of nothing fits even a window that is overspent.
        granted = all(
            self._level(reservation.window).total + reservation.amount <= reservation.limit
            for reservation in reservations
            if reservation.amount
        )
        if granted:
            for reservation in reservations:
                self._add(reservation.window, reservation.expiry, reservation.amount)
        return Decision(granted, [self._level(reservation.window) for reservation in reservations])

    def _level(self, window: str) -> Level:
        buckets = self.windows[window]
        return Level(sum(buckets.values()), min(buckets, default=0))

    def _add(self, window: str, expiry: int, amount: int) -> None:
        buckets = self.windows[window]
        held = buckets.pop(expiry, 0) + amount
        if held > 0 and expiry > self._now:
            buckets[expiry] = held
