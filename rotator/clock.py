"""Keeps the time that cooldowns, windows and usage are counted in. This is the one place that repairs a wrong clock.

A store only remembers the latest time that it has given out, and never gives an earlier one.
"""

import time
from collections.abc import Callable
from functools import partial

SLEW = 0.001  # a clock that is ahead of the system's runs this much slower, so that the two meet again
TOLERANCE = 0.05  # seconds by which it may differ from the store's

# Seconds on a clock that nobody can set, and that on Linux goes on while the machine sleeps.
uptime = partial(time.clock_gettime, time.CLOCK_BOOTTIME) if hasattr(time, "CLOCK_BOOTTIME") else time.monotonic


def _carried_on(reading: float, elapsed: float) -> float:
    """Returns the earliest that it can be, some seconds of uptime after a clock was read."""
    return reading + max(elapsed, 0) * (1 - SLEW)


class Clock:
    """Seconds since the epoch, as the processes that share a store agree on them.

    It follows its source forward, as after a sleep, but never back: that would stretch every cooldown
    and window by the size of the step. It counts on by uptime until the source has caught up.
    """

    def __init__(self, source: Callable[[], float] = time.time) -> None:
        self._source = source
        self._latest, self._latest_uptime = 0.0, 0.0
        self._ahead = False  # of the source
        self._store_reading: tuple[float, float] | None = None  # its time, and our uptime when we heard it
        self.offset = 0.0

    def now(self) -> float:
        reading, up = self._source(), uptime()
        if self._ahead or reading < self._latest:
            counted = _carried_on(self._latest, up - self._latest_uptime)
            self._ahead = counted > reading
            reading = max(reading, counted)
        self._latest, self._latest_uptime = reading, up
        return reading + self.offset

    def earliest_store_time(self) -> float:
        """Returns what the store's time must have reached, whatever has been done to its clock or ours."""
        if self._store_reading is None:
            return 0
        reading, heard_at = self._store_reading
        return _carried_on(reading, uptime() - heard_at)

    def follow_store(self, theirs: float, asked_at: float) -> float:
        """Moves to the time in a store's reply, if that cannot have been read since `asked_at`. Returns the step.

        A step forward wears off, since the store may itself be counting on.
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
