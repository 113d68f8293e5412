"""The one owner of a request: its first phase, identify, and its last two, settle and report."""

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
    """One request, from its arrival until `close`. Whoever makes it closes it; closing twice is harmless.

    It keeps the configuration that it began with, so a reload cannot change its rules half way.
    """

    def __init__(self, services: Services, record: Record, hang_up: Callable[[], None] | None = None) -> None:
        """`hang_up` drops the connection of a caller who has stopped reading."""
        self.services, self.record = services, record
        self.snapshot = services.pool.snapshot
        self.settings = self.snapshot.settings
        self.caller = DEFAULT_CALLER
        self.debits: list[Debit] = []  # against the caller's limits on requests
        self.attempt: Attempt[Any] | None = None  # the one that won
        self.is_flawed = False  # its answer went out though it was empty or had a broken call
        self.last_read: asyncio.Task[None] | None = None  # of a stream's usage, after its caller has left
        self._hang_up, self._began, self._closed = hang_up, time.perf_counter(), False

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._began

    def identify(self, caller: Caller) -> None:
        self.caller, self.record.caller, self.record.identity = caller, caller.name, caller.identity

    def abandon(self) -> None:
        """The caller no longer reads its stream."""
        if self._hang_up:
            self._hang_up()
        else:
            self.close()

    def close(self) -> None:
        if self.last_read and not self.last_read.done():
            self.last_read.add_done_callback(lambda task: self.close())
        elif not self._closed:
            self._closed = True
            self._settle()
            self._report()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _settle(self) -> None:
        """Ends what is left of the request. One that failed with no call made counts against no limit."""
        if self.attempt:
            self.attempt.close(is_whole=False)  # a whole answer has closed it already
            self.attempt = None  # it refers back to us, and a cycle would keep the body until a collection
        if self.debits:
            was_sent = any(attempt.outcome not in NEVER_ARRIVED for attempt in self.record.attempts)
            self.services.pool.state.settle(self.debits, None, counted=was_sent or bool(self.record.target))

    def _report(self) -> None:
        self.record.seconds, self.record.ended = self.elapsed, self.services.clock.now()
        self.services.observers.request_ended(self.record)
