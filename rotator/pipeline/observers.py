"""Those who are told what happened: usage, the log, the metrics and the dashboard."""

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
    """Tells each observer in turn. One that fails harms neither the request nor the others."""

    def __init__(self, observers: Iterable[Observer]) -> None:
        self._observers = tuple(observers)

    def attempt_ended(self, attempt: AttemptRecord) -> None:
        for observer in self._observers:
            try:
                observer.attempt_ended(attempt)
            except Exception:
                log.exception("The observer %s failed.", type(observer).__name__)

    def request_ended(self, record: Record) -> None:
        for observer in self._observers:
            try:
                observer.request_ended(record)
            except Exception:
                log.exception("The observer %s failed.", type(observer).__name__)


class UsageTotals(Observer):
    """Adds each served request to the stored totals by day, client and model."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def request_ended(self, record: Record) -> None:
        if record.target:
            self._journal.count(record.ended, record.caller, record.target, record.usage)
