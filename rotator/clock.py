"""Keeps the time that cooldowns, windows and usage are counted in.

This is the only place that corrects for a wrong system clock. A store merely remembers the latest time that it has
returned, and never returns an earlier one.
"""

import time
from collections.abc import Callable
from functools import partial

SLEW = 0.001  # a clock that is ahead of the system's runs slower by this fraction, so that the two meet again
TOLERANCE = 0.05  # seconds by which our clock may differ from the store's without being corrected

# Seconds on a clock that nobody can set, and that on Linux goes on while the machine sleeps.
uptime = partial(time.clock_gettime, time.CLOCK_BOOTTIME) if hasattr(time, "CLOCK_BOOTTIME") else time.monotonic


def _extrapolate(reading: float, elapsed: float) -> float:
    """Returns the earliest time that it can be, `elapsed` seconds of uptime after a clock showed `reading`."""
    return reading + max(elapsed, 0) * (1 - SLEW)


class Clock:
    """Tells the time in seconds since the epoch, as agreed by the processes that share a store.

    It follows its source when that jumps forward, as after a sleep, but not when it jumps back, which would lengthen
    every cooldown and window by the size of the jump. Instead it advances by uptime until the source has caught up.
    """

    def __init__(self, source: Callable[[], float] = time.time) -> None:
        self._source = source
        self._latest, self._latest_uptime = 0.0, 0.0
        self._ahead = False  # whether this clock is ahead of its source
        self._store_reading: tuple[float, float] | None = None  # the store's last time, and our uptime on receipt
        self.offset = 0.0

    def now(self) -> float:
        reading, up = self._source(), uptime()
        if self._ahead or reading < self._latest:
            counted = _extrapolate(self._latest, up - self._latest_uptime)
            self._ahead = counted > reading
            reading = max(reading, counted)
        self._latest, self._latest_uptime = reading, up
        return reading + self.offset

    def earliest_store_time(self) -> float:
        """Returns a lower bound on the store's time, which holds even if its system clock or ours has been set back."""
        if self._store_reading is None:
            return 0
        reading, heard_at = self._store_reading
        return _extrapolate(reading, uptime() - heard_at)

    def follow_store(self, theirs: float, asked_at: float) -> float:
        """Moves this clock to the time in a store's reply, and returns the size of the step.

        There is no step if `theirs` lies between `asked_at` and now, give or take TOLERANCE. A step back is permanent.
        A step forward wears off at the rate SLEW, since the store may itself be running ahead of its system clock.
        """
        answered_at, self._store_reading = self.now(), (theirs, uptime())
        if asked_at - TOLERANCE < theirs < answered_at + TOLERANCE:
            return 0
        step = theirs - (asked_at + answered_at) / 2
        if step < 0:
            self.offset += step
        else:
            self._latest += step
            self._ahead = True
        return step
