"""Encodes the history in segments of many requests each, since storing requests one by one costs far more.

A segment is `{"format": 2, "requests": [...]}`. A request is an array of its `_REQUEST` fields, its usage, its dropped
fields and its attempts. An attempt is an array of its `_ATTEMPT` fields, and then its usage. In format 1, which 0.2
wrote, a segment is the bare array of requests, and an attempt ends at its `reason`.
"""

from operator import attrgetter
from typing import Any, NamedTuple, Self

import orjson

from rotator.model.record import AttemptRecord, Record
from rotator.model.usage import Usage

FORMAT = 2
MAX_RECORDS = 256  # in a segment
RECORD_BYTES = 1024  # this much text counts as one record; an ordinary record takes under a third of it
MAX_ATTEMPTS = 100  # of one request; the last are kept

_REQUEST = (
    *("id", "route", "caller", "model", "target", "status", "error"),
    *("ended", "seconds", "first_output", "waited", "estimated", "cost"),
)
_ATTEMPT = (
    "route",
    "provider",
    "key",
    "model",
    "waited",
    "outcome",
    "status",
    "seconds",
    "code",
    "reason",
    "cost",
    "estimated",
    "purpose",
)
_request_fields, _attempt_fields = attrgetter(*_REQUEST), attrgetter(*_ATTEMPT)


class Segment(NamedTuple):
    """Some requests' records, oldest first."""

    text: bytes
    size: int  # counts against the history's bound: the number of records, or more if they are unusually long
    ended: float  # its last record's time

    @classmethod
    def of(cls, records: list[Record]) -> Self:
        requests = [
            (
                _request_fields(record),
                tuple(record.usage),
                record.dropped,
                [_attempt_fields(attempt) + attempt.usage for attempt in record.attempts[-MAX_ATTEMPTS:]],
            )
            for record in records
        ]
        text = orjson.dumps({"format": FORMAT, "requests": requests})
        return cls(text, max(len(records), len(text) // RECORD_BYTES), records[-1].ended)


def records_in(text: bytes) -> list[Record]:
    """Decodes the text of a segment in either format."""
    segment = orjson.loads(text)
    return [_record(*parts) for parts in (segment if isinstance(segment, list) else segment["requests"])]


def _record(fields: list[Any], usage: list[int], dropped: list[str], attempts: list[list[Any]]) -> Record:
    return Record(
        **dict(zip(_REQUEST, fields, strict=True)),
        usage=Usage(*usage),
        dropped=dropped,
        attempts=[*map(_attempt, attempts)],
    )


def _attempt(fields: list[Any]) -> AttemptRecord:
    named: dict[str, Any] = {"cost": None} | dict(zip(_ATTEMPT, fields, strict=False))
    return AttemptRecord(**named, usage=Usage(*fields[len(_ATTEMPT) :]))
