"""Converts a request's record to the JSON that the admin API and the JSON log show."""

from typing import Any

from rotator.model.record import AttemptRecord, Record
from rotator.usage.segments import MAX_ATTEMPTS


def described(record: Record) -> dict[str, Any]:
    return {
        "id": record.id,
        "time": round(record.ended, 3),
        "route": record.route,
        "client": record.caller,
        "model": record.model,
        "target": record.target or None,
        "key": record.last_attempt.key if record.attempts else None,
        "status": record.status,
        "error": record.error,
        "ms": _ms(record.seconds),
        "first_output_ms": None if record.first_output is None else _ms(record.first_output),
        "wait_ms": _ms(record.waited),
        **_usage_of(record),
        "dropped": record.dropped,
        "attempts": [_described_attempt(attempt) for attempt in record.attempts[-MAX_ATTEMPTS:]],
    }


def _described_attempt(attempt: AttemptRecord) -> dict[str, Any]:
    return {
        "provider": attempt.provider,
        "key": attempt.key,
        "model": attempt.model,
        "outcome": attempt.outcome,
        "purpose": attempt.purpose or None,
        "status": attempt.status,
        "code": attempt.code,
        "reason": attempt.reason,
        "ms": _ms(attempt.seconds),
        "wait_ms": _ms(attempt.waited),
        **_usage_of(attempt),
    }


def _usage_of(record: Record | AttemptRecord) -> dict[str, Any]:
    return {
        "input_tokens": record.usage.input,
        "output_tokens": record.usage.output,
        "cached_tokens": record.usage.cached,
        "cost": None if record.cost is None else round(record.cost, 9),
        "estimated": record.estimated,
    }


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 1)
