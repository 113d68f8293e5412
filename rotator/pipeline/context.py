"""The one owner of a request: its first phase, identify, and its last two, settle and report."""

import time
from collections.abc import Callable
from typing import Any, Self

from rotator.limits.estimate import microdollars
from rotator.limits.windows import Debit
from rotator.model.caller import DEFAULT_CALLER, Caller
from rotator.model.price import FREE, Price
from rotator.model.record import Record
from rotator.pipeline.attempt import Attempt
from rotator.pipeline.services import Services
from rotator.routing.tariffs import tariff_of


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
        self.reservation: list[Debit] = []  # against the caller's limits
        self.attempt: Attempt[Any] | None = None  # the one that won
        self._hang_up, self._began, self._closed = hang_up, time.perf_counter(), False

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._began

    def identify(self, caller: Caller) -> None:
        self.caller, self.record.caller = caller, caller.name

    def abandon(self) -> None:
        """The caller no longer reads its stream."""
        if self._hang_up:
            self._hang_up()
        else:
            self.close()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._settle()
            self._report()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _settle(self) -> None:
        """Replace what was reserved with what was used."""
        record = self.record
        if self.attempt:
            self.attempt.close(record.usage, is_whole=False)  # a whole answer has closed it already
            price = self.attempt.lease.price
            self.attempt = None  # it refers back to us, and a cycle would keep the body until a collection
        else:
            price = self._price_of_shared_or_lost_calls()
        record.cost = price and price.cost(record.usage)
        if self.reservation:
            self.services.pool.state.settle(self.reservation, record.usage.total, microdollars(price, record.usage))

    def _price_of_shared_or_lost_calls(self) -> Price | None:
        if not self.record.usage.total or not self.record.attempts:
            return FREE
        last = self.record.attempts[-1]
        provider = self.snapshot.providers.get(last.provider)
        return tariff_of(provider, last.model).price if provider else None

    def _report(self) -> None:
        self.record.seconds, self.record.ended = self.elapsed, self.services.clock.now()
        self.services.observers.request_ended(self.record)
