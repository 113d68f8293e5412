"""Searches the request history, newest first."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Any

from rotator.model.record import NO_FAILURE, Record
from rotator.model.words import in_words
from rotator.pipeline.observers import GATHER
from rotator.pipeline.services import Services
from rotator.replication.link import FLUSH_EVERY, TICK
from rotator.store.base import Archive, Retention
from rotator.usage.description import described
from rotator.usage.segments import MAX_RECORDS, records_in

READ_AT_ONCE = 500  # requests, which take a few milliseconds to parse
NOTABLE_WAIT = 0.1  # seconds
SAVED_WITHIN = GATHER + FLUSH_EVERY + TICK  # seconds from the end of a request until it is in the store


@dataclass(frozen=True)
class Filters:
    """The conditions of a search. A request must meet all that are set.

    It matches a model, provider or key if any of its attempts does.
    """

    q: str = ""  # in lower case; each of its words is a part of some name, status, code or reason
    id: str = ""
    client: str = ""
    route: str = ""
    model: str = ""  # as the caller named it, or provider/model
    provider: str = ""
    key: str = ""
    status: str = ""  # such as 429 or 4xx; or ok, error or trouble
    error: str = ""  # the request's code, or an attempt's outcome
    since: float = 0
    until: float = inf

    def admit(self, record: Record) -> bool:
        """Returns whether the request meets every condition."""
        attempts = record.attempts
        return (
            self.since <= record.ended < self.until
            and self.id in ("", record.id)
            and self.client in ("", record.caller)
            and self.route in ("", record.route)
            and (not self.model or self.model in [record.model, *_targets(record)])
            and (not self.provider or any(name.startswith(f"{self.provider}/") for name in _targets(record)))
            and (not self.key or any(attempt.key == self.key for attempt in attempts))
            and (not self.status or self.status in _statuses(record))
            and (not self.error or self.error in [record.error, *(attempt.outcome for attempt in attempts)])
            and (not self.q or all(map(_searchable(record).__contains__, self.q.split())))
        )

    def may_admit_any(self, segment: bytes) -> bool:
        """Returns False if a search of the segment's raw text shows that no request in it matches, to save parsing it.

        This is safe because no request id, client name or key label has a character that JSON escapes.
        """
        return all(name.encode() in segment for name in (self.id, self.client, self.key))


def _searchable(record: Record) -> str:
    parts = [record.id, record.route, record.caller, record.model, record.target, record.status, record.error]
    for attempt in record.attempts:
        parts += [attempt.key, attempt.target, attempt.outcome, attempt.status, attempt.code, attempt.reason]
    parts += [in_words(code) for code in (record.error, *(attempt.outcome for attempt in record.attempts))]
    if record.status == 401 and record.caller != "-":
        parts.append(in_words("client_revoked"))
    return " ".join(str(part) for part in parts if part).lower()


def _targets(record: Record) -> list[str]:
    return [record.target, *(attempt.target for attempt in record.attempts)]


def _statuses(record: Record) -> list[str]:
    """Returns the values of the `status` filter that the request matches.

    A stream that broke has the status 200, but is an `error`. `trouble` is any failure, retry or delay.
    """
    is_ok = not record.error and record.status < 400
    was_retried = any(attempt.outcome not in NO_FAILURE for attempt in record.attempts)
    words = {"ok": is_ok, "error": record.error, "trouble": not is_ok or was_retried or record.waited >= NOTABLE_WAIT}
    return [str(record.status), f"{record.status // 100}xx", *(word for word, applies in words.items() if applies)]


@dataclass
class Page:
    """Some requests, and the cursor that leads to older ones if there are any."""

    requests: list[dict[str, Any]] = field(default_factory=list)
    next: int | None = None


async def find_requests(services: Services, filters: Filters, limit: int, cursor: int | None = None) -> Page:
    services.observers.flush()
    return await services.store.read_history(partial(_search, filters, limit, cursor, services.clock.now()))


async def find_request(services: Services, id: str) -> dict[str, Any] | None:
    """Returns the newest request with this id, or None.

    If none is found and other processes are running, it waits and looks again, since one may not have saved it yet.
    """
    page = await find_requests(services, Filters(id=id), limit=1)
    if not page.requests and await services.store.members.others():
        await asyncio.sleep(SAVED_WITHIN)
        page = await find_requests(services, Filters(id=id), limit=1)
    return page.requests[0] if page.requests else None


async def _search(
    filters: Filters, limit: int, cursor: int | None, now: float, archive: Archive, retention: Retention
) -> Page:
    page, last = Page(), await archive.last_segment()
    numbers = range(max(last - retention.requests, 0) + 1, min(cursor or last, last) + 1)
    async for number, record in _newest_first(archive, numbers, filters):
        if record.ended > now - retention.seconds and filters.admit(record):
            if len(page.requests) == limit:
                page.next = number
                break
            page.requests.append(described(record))
    page.requests.sort(key=lambda request: request["time"], reverse=True)  # processes' segments overlap in time
    return page


async def _newest_first(archive: Archive, numbers: range, filters: Filters) -> AsyncIterator[tuple[int, Record]]:
    """Yields each record in the range with its number, newest first.

    A segment's last record has the segment's number, and the earlier ones count down from it.
    """
    for stop in range(numbers.stop + MAX_RECORDS, numbers.start, -READ_AT_ONCE):
        segments = await archive.segments(range(max(stop - READ_AT_ONCE, numbers.start), stop))
        for last in sorted(segments, reverse=True):
            records = records_in(segments[last]) if filters.may_admit_any(segments[last]) else []
            for back, record in enumerate(reversed(records)):
                if last - back in numbers:
                    yield last - back, record
        await asyncio.sleep(0)
