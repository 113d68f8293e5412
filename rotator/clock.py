"""The time that rests, windows and usage are counted in."""

import time
from collections.abc import Callable


class Clock:
    """Seconds since the epoch, as the processes that share a store agree on them."""

    def __init__(self, source: Callable[[], float] = time.time) -> None:
        self._source = source
        self.offset = 0.0  # replicas keep Redis's time, so that they can exchange deadlines

    def now(self) -> float:
        return self._source() + self.offset
