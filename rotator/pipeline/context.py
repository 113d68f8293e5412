"""Holds the state of one request, and runs its first phase (identify) and its last two (settle and report)."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Self

from rotator.failures.rules import NEVER_ARRIVED
from rotator.limits.windows import Debit
from rotator.model.caller import DEFAULT_CALLER, Caller
from rotator.model.record import Record
from rotator.pipeline.attempt import Attempt
from rotator.pipeline.services import Services


class Context:
    """The state of one request, from its arrival until `close`. Whoever makes it closes it; closing twice is harmless.

    It keeps the configuration that it began with, so a reload cannot change its rules half way.
    """

    def __init__(self, services: Services, record: Record, hang_up: Callable[[], None] | None = None) -> None:
        """`hang_up` drops the connection of a caller who has stopped reading."""
        self.services, self.record = services, record
        self.snapshot = services.pool.snapshot
        self.settings = self.snapshot.settings
        self.caller = DEFAULT_CALLER
        self.debits: list[Debit] = []  # what `admit` counted against the caller's request limits
        self.attempt: Attempt[Any] | None = None  # the attempt that supplies the answer
        self.is_flawed = False  # the answer was sent although it was empty or had a broken tool call
        # A task that `close` waits for: it reads a stream's final usage, or is a hedge that is being cancelled.
        self.cleanup_task: asyncio.Task[None] | None = None
        self._hang_up, self._began, self._closed = hang_up, time.perf_counter(), False

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._began

    def identify(self, caller: Caller) -> None:
        self.caller, self.record.caller, self.record.identity = caller, caller.name, caller.identity

    def abandon(self) -> None:
        """Ends a request whose caller has stopped reading its stream."""
        if self._hang_up:
            self._hang_up()
        else:
            self.close()

    def close(self) -> None:
        """Settles the request and reports it to the observers, as soon as any `cleanup_task` has ended."""
        if self.cleanup_task and not self.cleanup_task.done():
            self.cleanup_task.add_done_callback(lambda task: self.close())
        elif not self._closed:
            self._closed = True
            self._settle()
            self._report()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _settle(self) -> None:
        """Closes the attempt and settles the debits. A request that failed before any call arrived is refunded."""
        if self.attempt:
            self.attempt.close(is_whole=False)  # this does nothing if the answer was complete
            self.attempt = None  # break the reference cycle, which would keep the body until garbage collection
        if self.debits:
            was_sent = any(attempt.outcome not in NEVER_ARRIVED for attempt in self.record.attempts)
            self.services.pool.state.settle(self.debits, None, counted=was_sent or bool(self.record.target))

    def _report(self) -> None:
        self.record.seconds, self.record.ended = self.elapsed, self.services.clock.now()
        self.services.observers.request_ended(self.record)
