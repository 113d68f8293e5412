"""Applies a batch to the windows, for the stores that count in Python. lua/windows.lua does the same in Redis."""

from typing import NamedTuple

from rotator.store.base import RESERVATION_SECONDS, Commit, Decision, Level, Reservation
from rotator.store.changes import Reserved

Buckets = dict[int, int]  # amounts by expiry


class Holding(NamedTuple):
    """One process's reservation in one window: the fields of `Reserved`, and the time at which it lapses."""

    amount: int = 0
    forfeit: int = 0
    expiry: int = 0
    until: float = 0


Holdings = dict[str, Holding]  # by process


def windows_of(batch: Commit) -> set[str]:
    """Returns the windows that a batch reads or changes."""
    changed = {bucket.window for bucket in [*batch.changes.spent, *batch.changes.floors, *batch.floors]}
    return changed | batch.changes.reserved.keys() | {one.window for call in batch.calls for one in call}


def reserving_windows_of(batch: Commit) -> set[str]:
    """Returns the windows whose reservations a batch reads or changes."""
    return batch.changes.reserved.keys() | {
        one.window for call in batch.calls for one in call if one.forfeit is not None
    }


class Counters:
    """A working copy of the windows that a batch touches. Empty and expired buckets are dropped."""

    def __init__(self, windows: dict[str, Buckets], holdings: dict[str, Holdings], now: float) -> None:
        self._now, self.holdings, self.restored = now, holdings, 0
        self.windows = {
            name: {expiry: amount for expiry, amount in buckets.items() if expiry > now}
            for name, buckets in windows.items()
        }

    def apply(self, batch: Commit) -> list[Decision]:
        """Applies the batch's spending, floors and reservations, and then decides its calls in order."""
        for (window, expiry), amount in batch.changes.spent.items():
            self._add(window, expiry, amount)
        for (window, expiry), floor in batch.changes.floors.items():
            self._raise_to(window, expiry, floor)
        for (window, expiry), floor in batch.floors.items():
            self.restored += self._raise_to(window, expiry, floor)
        for window, reserved in batch.changes.reserved.items():
            self._hold(window, batch.writer, reserved)
        for window in self.holdings:
            self._forfeit_lapsed(window, batch.writer)
        return [self._decide(reservations, batch.writer) for reservations in batch.calls]

    def _decide(self, reservations: list[Reservation], writer: str) -> Decision:
        """Grants all of one call's reservations, or none."""
        for one in reservations:
            if one.forfeit is not None or not self.windows[one.window]:
                self.restored += self._raise_to(one.window, one.expiry, one.known)
        # A reservation of zero fits even a window that is overspent.
        granted = all(self._taken(one.window) + one.amount <= one.limit for one in reservations if one.amount)
        for one in reservations if granted else ():
            if one.forfeit is None:
                self._add(one.window, one.expiry, one.amount)
            elif one.amount:
                own = self.holdings[one.window].get(writer, Holding())
                self._hold(one.window, writer, Reserved(own.amount + one.amount, own.forfeit + one.forfeit, one.expiry))
        return Decision(granted, [self._level(one.window, writer) for one in reservations])

    def _taken(self, window: str) -> int:
        """Returns what is spent in the window plus what every process has reserved in it."""
        level = self._level(window, writer="")
        return level.total + level.elsewhere

    def _level(self, window: str, writer: str) -> Level:
        buckets, holdings = self.windows[window], self.holdings.get(window, {})
        elsewhere = sum(holding.amount for owner, holding in holdings.items() if owner != writer)
        return Level(sum(buckets.values()), min(buckets, default=0), elsewhere)

    def _hold(self, window: str, writer: str, reserved: Reserved) -> None:
        self.holdings[window].pop(writer, None)
        if reserved.amount:
            self.holdings[window][writer] = Holding(*reserved, self._now + RESERVATION_SECONDS)

    def _forfeit_lapsed(self, window: str, writer: str) -> None:
        for owner, holding in list(self.holdings[window].items()):
            if holding.until <= self._now and owner != writer:
                self._add(window, holding.expiry, holding.forfeit)
                del self.holdings[window][owner]

    def _raise_to(self, window: str, expiry: int, floor: int) -> bool:
        """Raises a bucket to at least `floor`. Returns True if it held less and has not expired."""
        missing = max(floor - self.windows[window].get(expiry, 0), 0)
        self._add(window, expiry, missing)
        return missing > 0 and expiry > self._now

    def _add(self, window: str, expiry: int, amount: int) -> None:
        buckets = self.windows[window]
        held = buckets.pop(expiry, 0) + amount
        if held > 0 and expiry > self._now:
            buckets[expiry] = held
