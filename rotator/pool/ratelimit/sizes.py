"""Holds back the requests that are too large for what is left of a token limit. Smaller ones go on."""

from math import inf

from rotator.backoff import backoff

MAX_HOLDS = 16
MAX_GUESS_SECONDS = 60.0  # the longest hold when the provider stated no wait


class SizeHolds:
    """Records, for each size that a quota group refused, until when requests at least that large must wait."""

    def __init__(self) -> None:
        self._until: dict[int, float] = {}
        self._never_fits, self._never_fits_until = 0, -inf
        self._unstated, self._unstated_size = 0, 0  # holds in a row for which no wait was stated

    def hold(self, size: int, wait: float | None, now: float) -> None:
        """Holds back calls of at least this size.

        If no wait is stated, each hold is twice as long as the last, until a call that large is answered.
        """
        if not wait:
            wait = backoff(self._unstated + 1, 1.0, MAX_GUESS_SECONDS)
            if self.free_at(size, now) <= now:
                self._unstated, self._unstated_size = self._unstated + 1, size
        self._until = {held: until for held, until in self._until.items() if until > now}
        self._until[size] = max(now + wait, self._until.get(size, now))
        if len(self._until) > MAX_HOLDS:
            del self._until[max(self._until)]

    def bar(self, size: int, now: float) -> None:
        """Rejects calls of at least this size for a while. They exceed the whole limit, so waiting would not help."""
        self._never_fits, self._never_fits_until = size, now + MAX_GUESS_SECONDS

    def answered(self, size: int) -> None:
        if size >= self._unstated_size:
            self._unstated = 0

    def free_at(self, size: int, now: float) -> float:
        if size >= self._never_fits and now < self._never_fits_until:
            return inf
        return max((until for held, until in self._until.items() if size >= held), default=-inf)

    def room(self, now: float) -> float:
        """Returns half of the smallest size that is held, since a call just under that size would likely be refused."""
        held = [size for size, until in self._until.items() if until > now]
        if now < self._never_fits_until:
            held.append(self._never_fits)
        return min(held, default=inf) / 2
