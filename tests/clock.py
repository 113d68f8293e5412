"""An event loop whose clock jumps to the next timer, so that hours of scheduling take no time."""

import asyncio
import functools
import selectors

EPOCH = 1_925_000_000.0


class _Jumping(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "everything waits, and no timer is set"
        self.now += timeout and timeout + 1e-6
        return []


def _run_at_once(executor, work, *arguments):
    """Work for a thread takes no time, since the clock would jump on while the thread ran."""
    future = asyncio.get_running_loop().create_future()
    future.set_result(work(*arguments))
    return future


def run(main):
    selector = _Jumping()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now
    loop.run_in_executor = _run_at_once
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(main)


def now():
    return EPOCH + asyncio.get_running_loop().time()


def virtual(test):
    """Run an async test on that loop."""
    return functools.wraps(test)(lambda **arguments: run(test(**arguments)))
