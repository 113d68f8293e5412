"""Finding past requests, newest first."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Any

import orjson

from rotator.pipeline.services import Services
from rotator.pool.accounts import CHUNK_RECORDS
from rotator.store.base import Archive, Retention

READ_AT_ONCE = 500  # requests, which take a few milliseconds to parse

Stored = dict[str, Any]  # a Record or an AttemptRecord, as JSON


@dataclass(frozen=True)
class Filters:
    """A request must meet all that are set. It has a model, provider or key if any of its attempts had."""

    id: str = ""
    client: str = ""
    route: str = ""
    model: str = ""  # as the caller named it, or provider/model
    provider: str = ""
    key: str = ""
    status: str = ""  # such as 429, 4xx, ok or error
    error: str = ""  # the request's code, or an attempt's outcome
    since: float = 0
    until: float = inf

    def admit(self, record: Stored) -> bool:
        attempts = record["attempts"]
        return (
            self.since <= record["ended"] < self.until
            and self.id in ("", record["id"])
            and self.client in ("", record["caller"])
            and self.route in ("", record["route"])
            and (not self.model or self.model in [record["model"], *_targets(record)])
            and (not self.provider or any(name.startswith(f"{self.provider}/") for name in _targets(record)))
            and (not self.key or any(attempt["key"] == self.key for attempt in attempts))
            and (not self.status or self.status in _statuses(record))
            and (not self.error or self.error in [record["error"], *(attempt["outcome"] for attempt in attempts)])
        )


def _targets(record: Stored) -> list[str]:
    return [record["target"], *(f"{attempt['provider']}/{attempt['model']}" for attempt in record["attempts"])]


def _statuses(record: Stored) -> list[str]:
    names = [str(record["status"]), f"{record['status'] // 100}xx"]
    if record["error"]:
        names.append("error")
    elif record["status"] < 400:
        names.append("ok")
    return names


@dataclass
class Page:
    """Some requests, and the cursor that leads to older ones if there are any."""

    requests: list[dict[str, Any]] = field(default_factory=list)
    next: int | None = None


async def find_requests(services: Services, filters: Filters, limit: int, cursor: int | None = None) -> Page:
    return await services.store.read_history(partial(_search, filters, limit, cursor, services.clock.now()))


async def _search(
    filters: Filters, limit: int, cursor: int | None, now: float, archive: Archive, retention: Retention
) -> Page:
    page, last = Page(), await archive.last_chunk()
    numbers = range(max(last - retention.requests, 0) + 1, min(cursor or last, last) + 1)
    async for number, record in _newest_first(archive, numbers):
        if record["ended"] > now - retention.seconds and filters.admit(record):
            if len(page.requests) == limit:
                page.next = number
                break
            page.requests.append(_described(record))
    page.requests.sort(key=lambda request: request["time"], reverse=True)  # processes' chunks overlap in time
    return page


async def _newest_first(archive: Archive, numbers: range) -> AsyncIterator[tuple[int, Stored]]:
    """A chunk's last record has the chunk's number, and the others count down from it."""
    for stop in range(numbers.stop + CHUNK_RECORDS, numbers.start, -READ_AT_ONCE):
        chunks = await archive.chunks(range(max(stop - READ_AT_ONCE, numbers.start), stop))
        for last in sorted(chunks, reverse=True):
            for back, record in enumerate(reversed(orjson.loads(chunks[last]))):
                if last - back in numbers:
                    yield last - back, record
        await asyncio.sleep(0)


def _described(record: Stored) -> dict[str, Any]:
    sent, received, cached, *_ = record["usage"]
    attempts, first_output = record["attempts"], record["first_output"]
    return {
        "id": record["id"],
        "time": round(record["ended"], 3),
        "route": record["route"],
        "client": record["caller"],
        "model": record["model"],
        "target": record["target"] or None,
        "key": attempts[-1]["key"] if attempts else None,
        "status": record["status"],
        "error": record["error"],
        "ms": _ms(record["seconds"]),
        "first_output_ms": None if first_output is None else _ms(first_output),
        "wait_ms": _ms(record["waited"]),
        "input_tokens": sent,
        "output_tokens": received,
        "cached_tokens": cached,
        "cost": record["cost"],
        "estimated": record["estimated"],
        "dropped": record["dropped"],
        "attempts": [_described_attempt(attempt) for attempt in attempts],
    }


def _described_attempt(attempt: Stored) -> dict[str, Any]:
    as_stored = {name: attempt[name] for name in ("provider", "key", "model", "outcome", "status", "code", "reason")}
    return as_stored | {"ms": _ms(attempt["seconds"]), "wait_ms": _ms(attempt["waited"])}


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 1)
