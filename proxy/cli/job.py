"""What `rotator embed` and `rotator batch` share: the output's lock, the run, and Ctrl-C."""

import argparse
import asyncio
import contextlib
import signal
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from proxy.cli.progress import ProgressBar, cost
from proxy.cli.table import printable
from rotator import ConfigError, RotatingClient, RotatorError, Settings
from rotator.jobs.ledger import Ledger
from rotator.jobs.readers.streams import STANDARD_INPUT
from rotator.jobs.runner import Runner
from rotator.jobs.work import JobError, Work

RESUME = "Run the same command to resume."
# A second signal within this many seconds is ignored: a launcher may forward one that its whole process group got.
ECHO = 0.1


@dataclass(slots=True)
class JobEnd:
    """How a run ended."""

    signal: int | None = None  # the signal that stopped it, if any
    error: JobError | None = None
    given_up: dict[str, RotatorError] = field(default_factory=dict)  # by model


def add_encoding(parser: argparse.ArgumentParser) -> None:
    def encoding(name: str) -> str:
        try:
            "".encode(name)
        except LookupError:
            raise argparse.ArgumentTypeError(f"{name!r} is not a known encoding") from None
        return name

    parser.add_argument("--encoding", type=encoding, default="utf-8", help="such as cp1252 or utf-16 (default: utf-8)")


def seconds(text: str) -> float:
    """Parses a non-negative number of seconds, as an argparse type."""
    if not float(text) >= 0:
        raise ValueError(text)
    return float(text)


def already_exists(out: Path, note: str = "") -> ConfigError:
    return ConfigError(f"{out} already exists{note}. Delete it, or choose another --out.")


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    """Locks the output against other runs, and turns file and SQLite errors in the block into ConfigError."""
    if out == STANDARD_INPUT or (out.exists() and (out.is_symlink() or not out.is_file())):
        raise ConfigError(f"--out must name a plain file, beside which the job saves its progress, and {out} is none.")
    lock, is_ours = Path(f"{out}.lock"), False
    try:
        with FileLock(lock, timeout=0):
            is_ours = True
            yield
    except Timeout:
        raise ConfigError(f"Another run is writing {out}.") from None
    except OSError as error:
        raise ConfigError(f"Cannot use {error.filename or out}: {error.strerror}.") from error
    except sqlite3.Error as error:
        raise ConfigError(f"Cannot use {out}.partial or the temporary folder: {error}.") from error
    finally:
        # Keep the lock file while the job is unfinished. Otherwise one run could lock the deleted file while
        # another locks a new one.
        with contextlib.suppress(OSError):
            if is_ours and not Path(f"{out}.partial").exists():
                lock.unlink()


@contextlib.contextmanager
def open_ledger(out: Path, parameters: dict[str, Any]) -> Iterator[Ledger]:
    """Opens the job's saved progress, in `OUT.partial`, and says how to resume if the user presses Ctrl-C."""
    with contextlib.closing(Ledger(Path(f"{out}.partial"), parameters)) as ledger:
        try:
            yield ledger
        except KeyboardInterrupt:  # while the input is read or the output written
            print(f"Stopped. {RESUME}", file=sys.stderr)
            raise


def run_job(ledger: Ledger, work: Work, settings: Settings, queue_wait: float) -> JobEnd:
    """Runs the job with a progress bar, and returns how it ended.

    A row waits up to `queue_wait` seconds in the pool's queue. The runner handles longer waits, up to `work.max_wait`.
    """
    for notice in settings.notices:
        print(printable(f"rotator: {notice}"), file=sys.stderr)
    total, settings = ledger.count_rows(), settings.model_copy(update={"max_wait": queue_wait})
    with contextlib.closing(ProgressBar(total, total - ledger.count_left(), ledger.spent())) as progress:
        return asyncio.run(_run(ledger, work, settings, progress))


def saved(ledger: Ledger) -> str:
    return f"Saved {ledger.count_answered()} of {ledger.count_rows()} rows."


def interrupted(ledger: Ledger, number: int) -> int:
    """Says how to resume, and returns the exit status."""
    print(f"Stopped, {cost(ledger.spent())} so far. {saved(ledger)} {RESUME}", file=sys.stderr)
    return 128 + number


async def _run(ledger: Ledger, work: Work, settings: Settings, progress: ProgressBar) -> JobEnd:
    ending, signalled_at = JobEnd(), 0.0
    async with contextlib.aclosing(RotatingClient(settings=settings)) as client:
        runner = Runner(ledger, work, await client.open(), client.batcher, progress)

        def on_signal(number: int) -> None:
            nonlocal signalled_at
            if not ending.signal:
                ending.signal, signalled_at = number, time.monotonic()
                progress.say("Stopping once the calls under way are saved. Press Ctrl-C again to drop them.")
                runner.stop()
            elif time.monotonic() > signalled_at + ECHO:
                runner.drop_calls()

        with _handling_signals(on_signal):
            try:
                await runner.run()
            except JobError as error:
                ending.error = error
    ending.given_up = runner.given_up
    return ending


@contextlib.contextmanager
def _handling_signals(handle: Callable[[int], None]) -> Iterator[None]:
    """Calls `handle` on the event loop at SIGINT or SIGTERM. `loop.add_signal_handler` is missing on Windows."""
    loop = asyncio.get_running_loop()
    before = {
        number: signal.signal(number, lambda number, frame: loop.call_soon_threadsafe(handle, number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
