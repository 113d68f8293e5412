"""Holding back the requests that are too large for what is left of a token limit. Smaller ones go on."""

from math import inf

SMALL = 256  # tokens; when so little is refused, the limit is spent for everyone
MAX_HOLDS = 16
MAX_GUESS_SECONDS = 60.0  # seconds, for any hold that the provider did not state


class SizeHolds:
    """For each size that one quota group refused, the time until which requests at least that large wait."""

    def __init__(self) -> None:
        self._until: dict[int, float] = {}
        self._never_fits, self._never_fits_until = 0, -inf
        self._pause, self._paused_size = 1.0, 0

    def hold(self, size: int, wait: float | None, now: float) -> None:
        """With no wait stated, each hold is twice as long as the last, until a call as large is answered."""
        if not wait:
            wait = self._pause
            if self.free_at(size, now) <= now:
                self._pause, self._paused_size = min(2 * wait, MAX_GUESS_SECONDS), size
        self._until = {held: until for held, until in self._until.items() if until > now}
        self._until[size] = max(now + wait, self._until.get(size, now))
        if len(self._until) > MAX_HOLDS:
            del self._until[max(self._until)]

    def bar(self, size: int, now: float) -> None:
        """The size is above the whole limit, so waiting will not help."""
        self._never_fits, self._never_fits_until = size, now + MAX_GUESS_SECONDS

    def answered(self, size: int) -> None:
        if size >= self._paused_size:
            self._pause = 1.0

    def free_at(self, size: int, now: float) -> float:
        if size >= self._never_fits and now < self._never_fits_until:
            return inf
        return max((until for held, until in self._until.items() if size >= held), default=-inf)

    def room(self, now: float) -> float:
        """Half of the least size that is held: just under it would most likely be refused again."""
        held = [size for size, until in self._until.items() if until > now]
        if now < self._never_fits_until:
            held.append(self._never_fits)
        return min(held, default=inf) / 2

    def last_until(self) -> float:
        return max([self._never_fits_until, *self._until.values()])
