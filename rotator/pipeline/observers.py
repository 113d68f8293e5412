"""Those who are told what happened: usage, the log, the metrics and the dashboard."""

import asyncio
import logging
from collections.abc import Iterable

from rotator.model.record import AttemptRecord, Record
from rotator.pool.journal import Journal

log = logging.getLogger("rotator")


class Observer:
    """Hears of each upstream call and each request as it ends. It runs on the event loop, so it must be quick."""

    def attempt_ended(self, attempt: AttemptRecord) -> None:
        return None

    def request_ended(self, record: Record) -> None:
        return None


class Observers(Observer):
    """Tells each observer of all that ended in one turn of the event loop, since code runs faster in a tight loop.

    One that fails harms neither the requests nor the other observers.
    """

    def __init__(self, observers: Iterable[Observer]) -> None:
        self._observers = tuple(observers)
        self._attempts: list[AttemptRecord] = []
        self._records: list[Record] = []

    def attempt_ended(self, attempt: AttemptRecord) -> None:
        self._flush_soon()
        self._attempts.append(attempt)

    def request_ended(self, record: Record) -> None:
        self._flush_soon()
        self._records.append(record)

    def flush(self) -> None:
        attempts, records = self._attempts, self._records
        self._attempts, self._records = [], []
        for observer in self._observers:
            try:
                for attempt in attempts:
                    observer.attempt_ended(attempt)
                for record in records:
                    observer.request_ended(record)
            except Exception:
                log.exception("The observer %s failed.", type(observer).__name__)

    def _flush_soon(self) -> None:
        if not self._attempts and not self._records:
            asyncio.get_running_loop().call_soon(self.flush)


class UsageTotals(Observer):
    """Sends each request on its way to the stored totals and the history."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def request_ended(self, record: Record) -> None:
        self._journal.note(record)
