"""Judging a failed attempt by what the reply says, whoever sent it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import orjson

from rotator.dialects import sse
from rotator.dialects.fields import as_dict, dicts_in
from rotator.failures.retry_after import next_midnight, next_month, stated_wait
from rotator.failures.rules import CALLER_FAULTS, CODE_STATUS, CODES, KEY_FAULTS, PHRASES, STATUSES, Kind
from rotator.model.redaction import redact

ERROR_BYTES = 65536


class Failure(Exception):
    """What a transport raises: the provider's reply, or with `kind`, our own account of what went wrong."""

    def __init__(
        self, status: int, body: bytes, headers: Mapping[str, str] | None = None, kind: Kind | None = None
    ) -> None:
        super().__init__(status)
        self.status, self.body, self.kind = status, bytes(body[:ERROR_BYTES]), kind
        self.headers = {name.lower(): value for name, value in (headers or {}).items()}

    @classmethod
    def of(cls, kind: Kind, message: str) -> "Failure":
        status = 400 if kind in CALLER_FAULTS else 504 if kind is Kind.TIMEOUT else 502
        return cls(status, orjson.dumps({"message": message}), kind=kind)


@dataclass(frozen=True, slots=True)
class Verdict:
    kind: Kind
    status: int
    message: str  # redacted
    wait: float | None = None
    code: str | None = None
    param: str | None = None
    summary: str = ""  # of a key's fault, to store and show: it quotes nothing from the request


def judge(
    failure: Failure,
    now: float,
    *,
    secret: str = "",
    day_zone: str = "UTC",
    sent: Callable[[], bytes] = bytes,
) -> Verdict:
    """`sent` gives the request, so that a phrase which the provider merely quotes back blames no key."""
    text = failure.body.decode(errors="replace")
    error = _error_in(failure.body)
    metadata = as_dict(error.get("metadata"))
    headers = {name.lower(): str(value) for name, value in as_dict(metadata.get("headers")).items()} | failure.headers
    codes = _codes(error)
    message = _message(error) or _plain(text) or f"HTTP {failure.status} with no message"
    status = failure.status if failure.status >= 300 else _status_within(error, codes)
    quota_ids = re.findall(r'quotaId\\?": ?\\?"([\w-]+)', text)
    words = " ".join([message, *quota_ids])

    kind = failure.kind or next((CODES[code] for code in codes if code in CODES), None)
    if kind is None and status == 403 and not error and "<" in text:
        kind = Kind.BLOCKED
    if kind is None and status == 429 and headers.get("x-ratelimit-limit-req-minute") == "0":
        kind = Kind.NO_ACCESS
    if kind is None:
        kind = _by_phrase(words, status, sent) or _by_status(status, codes)

    wait = stated_wait(headers, text, now)
    if kind is Kind.QUOTA:
        wait = _quota_wait(words, wait, now, "America/Los_Angeles" if quota_ids else None, day_zone)
    elif kind is Kind.RATE and wait == 86400 and re.search("(token|call) rate limit", words):
        wait = 60  # Azure names a day for its per-minute limit
    code, param = (redact(v, secret)[:100] if isinstance(v := error.get(f), str) else None for f in ("code", "param"))
    message = redact(message, secret)[:2000]
    return Verdict(
        kind, status, message, wait, code, param, _unquoted(message[:300], sent) if kind in KEY_FAULTS else ""
    )


def _unquoted(message: str, sent: Callable[[], bytes]) -> str:
    """The message up to the first three words in a row that open or close the request too."""
    request = sent()
    ends = request[:16384] + request[-16384:]
    for run in re.finditer(r"\b(?=(\w+ \w+ \w+|[^\x00-\x7f]{6}))", message):
        if run[1].encode() in ends:
            return message[: run.start()] + "..."
    return message


def _error_in(body: bytes) -> dict[str, Any]:
    """The error object, from any of the wrappings that providers use."""
    try:
        data = orjson.loads(body)
    except orjson.JSONDecodeError:
        data = [event for event in map(sse.parse, sse.events(body.replace(b"\r", b""))) if event.get("error")]
    outer = next(iter(dicts_in(data)), as_dict(data))
    for holder in (as_dict(outer.get("response")), as_dict(outer.get("x_groq")), outer):
        if inner := holder.get("error"):
            return outer | (inner if isinstance(inner, dict) else {"message": inner})
    return outer


def _message(error: dict[str, Any]) -> str:
    said = error.get("message") or error.get("detail") or error.get("title") or ""
    parts = [said, as_dict(error.get("metadata")).get("raw") or ""]
    return " ".join(part if isinstance(part, str) else orjson.dumps(part).decode() for part in parts).strip()


def _plain(text: str) -> str:
    title = re.search(r"<title>([^<]*)", text)
    return " ".join((title[1] if title else text).split())


def _codes(error: dict[str, Any]) -> list[str]:
    metadata, details = as_dict(error.get("metadata")), error.get("details")
    found = [metadata.get("limit_source"), metadata.get("error_type"), as_dict(details).get("error_code")]
    found += [detail.get("reason") for detail in dicts_in(details)]
    found += [error.get(field) for field in ("code", "type", "status", "name")]
    if metadata.get("reasons") or metadata.get("patterns"):
        found.append("moderated")
    return [str(code).lower() for code in found if isinstance(code, str | int)]


def _status_within(error: dict[str, Any], codes: list[str]) -> int:
    for code in [str(error.get("status_code")), *codes]:
        if re.fullmatch(r"[45]\d\d", code):
            return int(code)
    known = (CODE_STATUS.get(code) or CODES.get(code) for code in codes)
    first = next(filter(None, known), 502)
    return first if isinstance(first, int) else 400 if first in CALLER_FAULTS else 502


def _by_phrase(words: str, status: int, sent: Callable[[], bytes]) -> Kind | None:
    for kind, statuses, pattern in PHRASES:
        if (status in statuses or not statuses) and (found := pattern.search(words)):
            may_quote = status not in (401, 402, 429) and kind not in CALLER_FAULTS and " " in found[0]
            if not (may_quote and found[0].lower().encode() in sent().lower()):
                return kind
    return None


def _by_status(status: int, codes: list[str]) -> Kind:
    if "model_not_found" in codes:
        return Kind.NO_ACCESS if status == 403 else Kind.NO_MODEL
    if status == 413 and "rate_limit_exceeded" in codes:
        return Kind.TOO_BIG
    return STATUSES.get(status) or (Kind.BLOCKED if status < 400 else Kind.CALLER if status < 500 else Kind.DOWN)


def _quota_wait(words: str, stated: float | None, now: float, own_zone: str | None, day_zone: str) -> float:
    if own_zone:  # Google's stated waits miss its Pacific reset, whether short or long
        return next_midnight(now, own_zone) - now
    refills_steadily = re.search(r"\([RT]PD\)", words)
    if stated is not None and (refills_steadily or stated > 120):
        return stated
    return (next_month(now) if "month" in words.lower() else next_midnight(now, day_zone)) - now
