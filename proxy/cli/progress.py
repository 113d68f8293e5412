"""Showing how a job is going."""

import sys
import time
from collections.abc import Iterable
from datetime import datetime, timedelta

from tqdm import tqdm

from rotator import RateLimitError, RotatorError
from rotator.jobs.rows import Row, Spent

LINE_EVERY = 30  # seconds, where there is no terminal to draw a bar on
LONG_WAIT = 65  # a shorter one may come every minute, and is told of only once


class Progress:
    """A bar with the time left and the cost so far or, in a log, the same as a line now and then."""

    def __init__(self, total: int, done: int, spent: Spent) -> None:
        self._total, self._done, self._done_before = total, done, done
        self._began = self._last_line_at = time.monotonic()
        self._has_told_of_a_limit = False
        self._bar = tqdm(total=total, initial=done, unit=" rows", postfix=cost(spent), smoothing=0.05, disable=None)

    def advanced(self, rows: int, spent: Spent) -> None:
        self._done += rows
        self._bar.set_postfix_str(cost(spent), refresh=False)
        self._bar.update(rows)
        now = time.monotonic()
        if self._bar.disable and rows and now > self._last_line_at + LINE_EVERY:
            self._last_line_at = now
            left = (now - self._began) * (self._total - self._done) / (self._done - self._done_before)
            self.say(f"{self._done} of {self._total} rows, {timedelta(seconds=round(left))} left, {cost(spent)}.")

    def waiting(self, model: str, seconds: float, error: RotatorError) -> None:
        if isinstance(error, RateLimitError):
            if seconds < LONG_WAIT and self._has_told_of_a_limit:
                return
            self._has_told_of_a_limit = True
        until = datetime.now().astimezone() + timedelta(seconds=seconds)
        self.say(f"Waiting for {model} until {until:%Y-%m-%d %H:%M:%S %Z} ({duration(seconds)}). {error}")

    def say(self, message: str) -> None:
        self._bar.write(printable(message), file=sys.stderr)

    def close(self) -> None:
        self._bar.close()


def counted(rows: Iterable[Row]) -> Iterable[Row]:
    """Shows a terminal that a long input is being read."""
    return tqdm(rows, desc="Reading", unit=" rows", delay=1, leave=False, disable=None)


def cost(spent: Spent) -> str:
    dollars = f"${spent.dollars:.2f}" if spent.dollars >= 1 or not spent.dollars else f"${spent.dollars:.6f}"
    if not spent.unpriced:
        return f"cost {dollars}"
    return f"cost at least {dollars}" if spent.dollars else "cost unknown"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=int(seconds) + 1))


def printable(message: str) -> str:
    """File names, models and providers' words can hold anything, and must not steer the terminal."""
    return "".join(char if char.isprintable() else " " for char in message)
