"""Shows a job's progress and cost on standard error."""

import shutil
import sys
import time
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from math import ceil, inf
from typing import Any

from tqdm import tqdm

from proxy.cli.table import printable
from rotator import RateLimitError, RotatorError
from rotator.jobs.rows import Row, Spent

FIRST_LINE_AFTER, LINE_EVERY = 2, 30  # seconds; these lines replace the bar when there is no terminal
LONG_WAIT = 65  # seconds; shorter waits for a rate limit may recur every minute, so they are reported only once
BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} rows, {remaining} left{postfix}"


class ProgressBar:
    """A progress bar with the time left and the cost so far. With no terminal, it prints a line now and then."""

    def __init__(self, total: int, done: int, spent: Spent) -> None:
        self._total, self._done, self._done_before = total, done, done
        self._began = time.monotonic()
        self._next_line_at = self._began + FIRST_LINE_AFTER
        self._has_told_of_a_limit = False
        self._told_until: dict[str, float] = {}  # when the last reported wait ends, by what is waited for
        self._bar = _bar(total=total, initial=done, bar_format=BAR, postfix=cost(spent), smoothing=0.05)

    def advanced(self, rows: int, spent: Spent) -> None:
        self._done += rows
        self._bar.set_postfix_str(cost(spent), refresh=False)
        self._bar.update(rows)
        now = time.monotonic()
        if self._bar.disable and rows and now > self._next_line_at:
            self._next_line_at = now + LINE_EVERY
            left = (now - self._began) * (self._total - self._done) / (self._done - self._done_before)
            self.say(f"{self._done} of {self._total} rows, {duration(left)} left, {cost(spent)}.")

    def refresh(self) -> None:
        self._bar.refresh()

    def waiting(self, what: str, seconds: float, error: RotatorError) -> None:
        """Reports a wait, unless it adds little to one that was already reported."""
        now, told_until = time.monotonic(), self._told_until.get(what, -inf)
        if now < told_until and now + seconds < told_until + LONG_WAIT:
            return
        if isinstance(error, RateLimitError):
            if seconds < LONG_WAIT and self._has_told_of_a_limit:
                return
            self._has_told_of_a_limit = True
        self._told_until[what] = now + seconds
        until = (datetime.now(UTC) + timedelta(seconds=seconds)).astimezone()
        self.say(f"Waiting for {what} until {until:%Y-%m-%d %H:%M:%S %Z} ({duration(seconds)}). {error}")

    def say(self, message: str) -> None:
        self._bar.write(printable(message), file=sys.stderr)

    def close(self) -> None:
        self._bar.close()


def counted(rows: Iterable[Row]) -> Iterable[Row]:
    """Wraps the rows in a counter, which appears on a terminal if reading them takes over a second."""
    return _bar(iterable=rows, desc="Reading", unit=" rows", delay=1, leave=False)


def cost(spent: Spent) -> str:
    dollars = f"${spent.dollars:.2f}" if spent.dollars >= 1 or not spent.dollars else f"${spent.dollars:.6f}"
    if not spent.unpriced:
        return f"cost {dollars}"
    return f"cost at least {dollars}" if spent.dollars else "cost unknown"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=ceil(seconds)))


def _bar(**options: Any) -> "tqdm[Any]":
    """Returns a tqdm bar that is drawn only on a terminal.

    The size is passed in because tqdm draws nothing on a terminal that reports no size, as in a container.
    """
    columns, lines = shutil.get_terminal_size()
    return tqdm(ncols=columns - 1, nrows=lines, disable=None, **options)
