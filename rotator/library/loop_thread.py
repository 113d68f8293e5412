"""The event loop that a client runs on, and the means to call into it from any other loop or thread."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

from rotator.errors import RotatorError, shutting_down

T = TypeVar("T")


class LoopThread:
    """Runs a client's work on one event loop, which by default gets a thread of its own on first use.

    Connections, timers and queues belong to one loop. The caller's will not do: a script may start and end many
    loops, and a notebook's is blocked while a cell runs.

    A server has a long-lived loop and cannot afford to switch threads, so it calls `use_running_loop` first.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # reentrant, since a finaliser may call `close` while it is held
        self._loop: asyncio.AbstractEventLoop | None = None
        self._has_own_thread = False
        self._process = 0
        self._closing: Future[None] | None = None

    @property
    def closed(self) -> bool:
        return self._closing is not None

    def use_running_loop(self) -> None:
        """Adopts the caller's event loop, unless a loop has already been chosen."""
        if self._loop is None:
            with self._lock:
                self._loop, self._process = self._loop or asyncio.get_running_loop(), os.getpid()

    async def run(self, work: Callable[[], Awaitable[T]]) -> T:
        if self._loop is asyncio.get_running_loop():
            return await work()
        return await asyncio.wrap_future(self._submit(work))

    def block(self, work: Callable[[], Awaitable[T]]) -> T:
        """Runs `work` on the loop, and blocks the calling thread until it has a result."""
        self.check_may_block()
        future = self._submit(work)
        try:
            return future.result()
        finally:
            future.cancel()  # stops the work if Ctrl-C interrupted the wait

    def check_may_block(self) -> None:
        try:
            running = asyncio.get_running_loop()
        except RuntimeError:
            return
        if running is self._loop:
            raise RuntimeError("A blocking call would stop the loop that must answer it. Await the async method.")

    def call_soon(self, callback: Callable[[], None]) -> None:
        """Schedules a callback from any thread. It does nothing once the loop has closed."""
        if self._loop and self._process == os.getpid():
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(callback)

    def close(self, last_work: Callable[[], Awaitable[None]]) -> "Future[None]":
        """Take no more work, do `last_work`, and end the thread. Only the first call counts."""
        with self._lock:
            if self._closing is None:
                self._closing = Future()
                if self._loop and self._loop.is_running() and self._process == os.getpid():
                    self._closing = asyncio.run_coroutine_threadsafe(self._end(last_work), self._loop)
                    if self._has_own_thread:
                        stop = self._loop.stop
                        self._closing.add_done_callback(lambda closing: self.call_soon(stop))
                else:
                    self._closing.set_result(None)
            return self._closing

    def _submit(self, work: Callable[[], Awaitable[T]]) -> "Future[T]":
        with self._lock:
            if self.closed:
                raise shutting_down()
            if self._loop is None:
                self._loop, self._has_own_thread, self._process = _start_loop(), True, os.getpid()
            if self._process != os.getpid():
                raise RotatorError("This client was in use before the process forked. Make one in each process.")
            return asyncio.run_coroutine_threadsafe(self._do(work), self._loop)

    async def _do(self, work: Callable[[], Awaitable[T]]) -> T:
        try:
            return await work()
        except asyncio.CancelledError:
            if self.closed:
                raise shutting_down() from None
            raise

    async def _end(self, last_work: Callable[[], Awaitable[None]]) -> None:
        try:
            await last_work()
        finally:
            if self._has_own_thread:
                others = asyncio.all_tasks() - {asyncio.current_task()}
                for task in others:
                    task.cancel()
                await asyncio.gather(*others, return_exceptions=True)


def _start_loop() -> asyncio.AbstractEventLoop:
    """Starts an event loop in a daemon thread, and returns it once it is running."""
    loop, running = asyncio.new_event_loop(), threading.Event()

    def run() -> None:
        with contextlib.closing(loop):
            loop.run_forever()

    loop.call_soon(running.set)
    threading.Thread(target=run, name="rotator", daemon=True).start()
    running.wait()
    return loop
