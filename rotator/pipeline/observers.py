"""Reports ended requests and calls to the observers: usage and the history, the log, the metrics and the dashboard."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from rotator.model.record import AttemptRecord, Record
from rotator.pool.pool import Pool
from rotator.usage.totals import Tally, Totals, UsageRow, make_storable

log = logging.getLogger("rotator")

GATHER = 0.2  # seconds for which records are collected before the observers get them
_kind_of = attrgetter("route", "provider", "outcome", "purpose")


class Ended(NamedTuple):
    """The requests and upstream calls that have ended since the observers were last told."""

    records: list[Record]
    usage: dict[UsageRow, Totals]  # of those records and calls
    attempts: Counter[tuple[str, str, str, str]]  # by route, provider, outcome and purpose


class Observer(ABC):
    """Receives batches of ended requests and calls. It runs on the event loop, so it must be quick."""

    @abstractmethod
    def observe(self, ended: Ended) -> None: ...


class Observers:
    """Passes records to the observers in batches, which costs much less than one request at a time.

    Call `flush` before reading what an observer has counted. An observer that raises affects neither the requests nor
    the other observers.
    """

    def __init__(self, observers: Iterable[Observer]) -> None:
        self._observers, self._tally = tuple(observers), Tally()
        self._calls: list[AttemptRecord] = []
        self._records: list[Record] = []
        self._timer: asyncio.TimerHandle | None = None

    def call_ended(self, attempt: AttemptRecord) -> None:
        self._calls.append(attempt)
        self._timer = self._timer or asyncio.get_running_loop().call_later(GATHER, self.flush)

    def request_ended(self, record: Record) -> None:
        self._records.append(record)
        self._timer = self._timer or asyncio.get_running_loop().call_later(GATHER, self.flush)

    def flush(self) -> None:
        if self._timer is None:
            return
        self._timer.cancel()
        attempts, records = self._calls, self._records
        self._calls, self._records, self._timer = [], [], None
        make_storable(records)
        ended = Ended(records, self._tally.rows(records, attempts), Counter(map(_kind_of, attempts)))
        for observer in self._observers:
            try:
                observer.observe(ended)
            except Exception:
                log.exception("The observer %s failed.", type(observer).__name__)


class Bookkeeper(Observer):
    """Adds usage and request history to the journal, which writes them to the store."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def observe(self, ended: Ended) -> None:
        journal = self._pool.state.journal
        journal.count(ended.usage)
        # Only the proxy's requests have ids. The library's would crowd them out of a store that both use.
        identified = [record for record in ended.records if record.id]
        journal.remember(identified, most=self._pool.snapshot.settings.history_requests)
