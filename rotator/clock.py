"""The time that rests, windows and usage are counted in."""

import time
from collections.abc import Callable
from functools import partial

# A clock that is ahead of the system's runs this much slower, so that the two meet again.
SLEW = 0.001


# Seconds on a clock that nobody can set, and that on Linux goes on while the machine sleeps.
uptime = partial(time.clock_gettime, time.CLOCK_BOOTTIME) if hasattr(time, "CLOCK_BOOTTIME") else time.monotonic


def carried_on(reading: float, elapsed: float) -> float:
    """The earliest that it can be, some seconds of uptime after a clock was read."""
    return reading + max(elapsed, 0) * (1 - SLEW)


class Clock:
    """Seconds since the epoch, as the processes that share a store agree on them.

    It follows its source forward, as after a sleep, but never back: that would stretch every rest
    and window by the size of the step. It counts on by uptime until the source has caught up.
    """

    def __init__(self, source: Callable[[], float] = time.time) -> None:
        self._source = source
        self._latest, self._latest_uptime = 0.0, 0.0
        self._ahead = False  # of the source
        self.offset = 0.0

    def now(self) -> float:
        reading, up = self._source(), uptime()
        if self._ahead or reading < self._latest:
            counted = carried_on(self._latest, up - self._latest_uptime)
            self._ahead = counted > reading
            reading = max(reading, counted)
        self._latest, self._latest_uptime = reading, up
        return reading + self.offset

    def correct(self, seconds: float) -> None:
        """Move to the store's time. A move forward wears off, since the store may itself be counting on."""
        if seconds < 0:
            self.offset += seconds
        else:
            self.now()
            self._latest += seconds
            self._ahead = True
