"""Real processes and real signals. The provider counts what it is paid for, and the caches are off."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from proxy.cli import progress
from proxy.cli.job import ECHO
from rotator import RateLimitError
from rotator.jobs.rows import Spent
from tests.harness import ROOT, until
from tests.jobs.files import Till, assert_vectors, replies, request, texts, write_lines

COMMANDS = {
    "embed": ("embed", "input", "--model=mock/e", "--out=v.npy"),
    "batch": ("batch", "input", "--out=out.jsonl"),
}
CALLS = 4


class Stalled:
    """A job on a terminal. Half of it is answered, and the provider holds the calls that came next."""

    def __init__(self, kind, upstream):
        self.kind, self.lines = kind, texts(2000 if kind == "embed" else 100)
        write_lines("input", self.lines if kind == "embed" else map(request, self.lines))
        self.till, self.held, self.release = Till(upstream, self._hold_after_half), [], threading.Event()
        self.screen, (self._terminal, its_end) = "", pty.openpty()
        os.set_blocking(self._terminal, False)
        own = {name: value for name, value in os.environ.items() if name.startswith(("HOME", "MOCK_", "ROTATOR_"))}
        variables = own | {"PYTHONPATH": str(ROOT), "MOCK_CONCURRENCY": str(CALLS), "MOCK_EMBED_BATCH": "50"}
        command = [sys.executable, "-m", "proxy", *COMMANDS[kind]]
        self.process = subprocess.Popen(command, env=variables, stdout=its_end, stderr=its_end)
        os.close(its_end)

    def _hold_after_half(self, asked):
        async def hold(call):
            self.held.append(asked)
            await until(self.release.is_set, 60)

        return hold if len(self.till.paid) >= len(self.lines) / 2 and not self.release.is_set() else None

    def wait_for(self, condition):
        deadline = time.monotonic() + 45
        while not condition():
            assert time.monotonic() < deadline, self.screen
            time.sleep(0.02)
            with contextlib.suppress(OSError):
                self.screen += os.read(self._terminal, 1 << 16).decode(errors="replace")

    def stop(self, number):
        self.process.send_signal(number)
        self.wait_for(lambda: "Stopping" in self.screen)

    def status(self):
        self.wait_for(lambda: self.process.poll() is not None and "to resume" in self.screen)
        return self.process.returncode

    def resume(self, rotator):
        """The output is right, and the provider has answered each row once."""
        assert not Path("v.npy").exists() and not Path("out.jsonl").exists()
        self.till.gate = lambda asked: None
        rotator(*COMMANDS[self.kind])
        assert sorted(self.till.paid) == sorted(self.lines)
        if self.kind == "embed":
            assert_vectors(self.lines)
        else:
            assert replies() == [(text, text.upper()) for text in self.lines]
        assert not [*Path().glob("*.partial*"), *Path().glob("*.lock")]

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._terminal)


@pytest.fixture
def stalled(upstream):
    with contextlib.ExitStack() as stack:

        def start(kind):
            job = stack.enter_context(contextlib.closing(Stalled(kind, upstream)))
            job.wait_for(lambda: len(job.held) == CALLS)
            return job

        yield start


@pytest.mark.parametrize(("kind", "number"), [("embed", signal.SIGINT), ("batch", signal.SIGTERM)])
def test_a_signal_lets_the_calls_under_way_finish_and_nothing_is_paid_twice(stalled, rotator, upstream, kind, number):
    job = stalled(kind)
    calls = len(upstream.calls)
    job.stop(number)
    job.release.set()
    assert job.status() == 128 + number
    assert len(upstream.calls) == calls and not any(call.dropped for call in upstream.calls)
    assert f"Saved {len(job.till.paid)} of {len(job.lines)} rows. Run the same command to resume." in job.screen
    assert re.search(rf"\d+%\|.*\| {len(job.till.paid)}/{len(job.lines)} rows, [\d:]+ left, cost", job.screen)
    job.resume(rotator)


def test_a_second_ctrl_c_drops_the_calls_under_way(stalled, rotator):
    job = stalled("batch")
    job.stop(signal.SIGINT)
    time.sleep(2 * ECHO)
    job.process.send_signal(signal.SIGINT)
    assert job.status() == 130
    job.resume(rotator)


@pytest.mark.parametrize("kind", COMMANDS)
def test_after_kill_9_only_the_calls_under_way_are_lost(stalled, rotator, kind):
    job = stalled(kind)
    assert "Another run is writing" in rotator(*COMMANDS[kind], status=2)
    job.wait_for(lambda: f" {len(job.till.paid)}/" in job.screen)  # the bar counts what is saved
    job.process.kill()
    job.process.wait()
    job.resume(rotator)


def test_a_log_gets_lines_in_place_of_a_bar_and_hears_of_each_wait_once(monkeypatch, capsys):
    monkeypatch.setattr(progress, "FIRST_LINE_AFTER", 0)
    shown = progress.ProgressBar(1000, 100, Spent())
    for _ in range(3):
        shown.advanced(50, Spent(tokens=9, dollars=1.5))
        shown.waiting("mock/\x1b[2J", 7200, RateLimitError("Spent."))
    line, wait = capsys.readouterr().err.splitlines()
    assert re.fullmatch(r"150 of 1000 rows, [\d:]+ left, cost \$1.50.", line)
    assert "(2:00:00)" in wait and "\x1b" not in wait


def test_a_price_that_is_unknown_is_not_shown_as_free():
    costs = [progress.cost(spent) for spent in (Spent(), Spent(5, 0, 5), Spent(9, 2, 5), Spent(9, 0.00025))]
    assert costs == ["cost $0.00", "cost unknown", "cost at least $2.00", "cost $0.000250"]
