"""Event loops whose clocks do not depend on the speed of the machine.

On the virtual loop the clock jumps to the next timer, so hours of scheduling take no time. It has no I/O. The steady
loop has real sockets and real waits, but does not count the time that it was busy or that its process was paused.
"""

import asyncio
import functools
import selectors
import time

EPOCH = 1_925_000_000.0
MAX_TURN_SECONDS = 0.002  # the most that the callbacks of one turn of a steady loop count for


class _Jumping(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "everything waits, and no timer is set"
        self.now += timeout and timeout + 1e-6
        return []


class _Steady(selectors.DefaultSelector):
    now = 0.0
    _woke_at = 0.0

    def select(self, timeout=None):
        began = time.monotonic()
        self.now += min(began - self._woke_at, MAX_TURN_SECONDS)
        events = super().select(timeout)
        self._woke_at = time.monotonic()
        waited = self._woke_at - began
        self.now += waited if timeout is None else min(waited, timeout)
        return events


def _loop_timed_by(selector):
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now
    return loop


def steady_loop():
    """Returns the loop that async tests run on. A short timeout there lapses only if the awaited thing is late."""
    return _loop_timed_by(_Steady())


def _run_at_once(executor, work, *arguments):
    """Work for a thread takes no time, since the clock would jump on while the thread ran."""
    future = asyncio.get_running_loop().create_future()
    future.set_result(work(*arguments))
    return future


def run(main):
    loop = _loop_timed_by(_Jumping())
    loop.run_in_executor = _run_at_once
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(main)


def now():
    return EPOCH + asyncio.get_running_loop().time()


def virtual(test):
    """Run an async test on the virtual loop."""
    return functools.wraps(test)(lambda **arguments: run(test(**arguments)))
