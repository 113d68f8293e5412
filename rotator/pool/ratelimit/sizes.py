"""Holds back the requests that are too large for what is left of a token limit. Smaller ones go on."""

from math import inf

from rotator.backoff import backoff

MAX_HOLDS = 16
MAX_GUESS_SECONDS = 60.0  # seconds, for any hold that the provider did not state


class SizeHolds:
    """For each size that one quota group refused, the time until which requests at least that large wait."""

    def __init__(self) -> None:
        self._until: dict[int, float] = {}
        self._never_fits, self._never_fits_until = 0, -inf
        self._unstated, self._unstated_size = 0, 0  # holds in a row for which no wait was stated

    def hold(self, size: int, wait: float | None, now: float) -> None:
        """Holds back a size. With no wait stated, each hold doubles, until a call as large is answered."""
        if not wait:
            wait = backoff(self._unstated + 1, 1.0, MAX_GUESS_SECONDS)
            if self.free_at(size, now) <= now:
                self._unstated, self._unstated_size = self._unstated + 1, size
        self._until = {held: until for held, until in self._until.items() if until > now}
        self._until[size] = max(now + wait, self._until.get(size, now))
        if len(self._until) > MAX_HOLDS:
            del self._until[max(self._until)]

    def bar(self, size: int, now: float) -> None:
        """Turns away a size that is above the whole limit, since waiting will not help."""
        self._never_fits, self._never_fits_until = size, now + MAX_GUESS_SECONDS

    def answered(self, size: int) -> None:
        if size >= self._unstated_size:
            self._unstated = 0

    def free_at(self, size: int, now: float) -> float:
        if size >= self._never_fits and now < self._never_fits_until:
            return inf
        return max((until for held, until in self._until.items() if size >= held), default=-inf)

    def room(self, now: float) -> float:
        """Returns half of the least size that is held: just under it would most likely be refused again."""
        held = [size for size, until in self._until.items() if until > now]
        if now < self._never_fits_until:
            held.append(self._never_fits)
        return min(held, default=inf) / 2
