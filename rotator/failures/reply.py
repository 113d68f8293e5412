"""Parses a provider's error reply, in any of the envelopes that providers use."""

import re
from collections.abc import Mapping
from typing import Any

import orjson

from rotator.dialects import sse
from rotator.dialects.fields import as_dict, dicts_in
from rotator.failures.rules import CALLER_FAULTS, CLIENT_ERROR_CODES, CODE_STATUS, CODES, ClientError

MAX_FIELD_BYTES = 8192


class ErrorReply:
    """The parts of an error reply that classification looks at."""

    def __init__(self, status: int, body: bytes, headers: Mapping[str, str]) -> None:
        self.text = body.decode(errors="replace")
        self.fields = _error_in(body)
        relayed = as_dict(as_dict(self.fields.get("metadata")).get("headers"))  # OpenRouter's copy of its upstream's
        self.headers = {name.lower(): str(value) for name, value in relayed.items()} | dict(headers)
        self.codes = _codes(self.fields)
        self.message = _message(self.fields) or _plain(self.text) or f"HTTP {status} with no message"
        self.status = status if status >= 300 else _status_within(self.fields, self.codes)
        self.quota_ids: list[str] = re.findall(r'quotaId\\?": ?\\?"([\w-]+)', self.text)  # Google's

    @property
    def policy_code(self) -> str | None:
        """The code that marks a content policy rejection, whether it is the provider's own or quoted by a gateway."""
        raw = as_dict(self.fields.get("metadata")).get("raw")
        quoted = _error_in(raw.encode() if isinstance(raw, str) else orjson.dumps(raw))
        codes = [*self.codes, *_codes(quoted), *_codes(as_dict(self.fields.get("innererror")))]
        return next((code for code in codes if CLIENT_ERROR_CODES.get(code) is ClientError.POLICY), None)


def error_alone(body: bytes) -> bytes:
    """Returns a small body with only the error's fields.

    A failed response can be large, because it repeats the request's instructions and tools.
    """
    fields = _error_in(body)
    if not fields:
        return body
    small = {name: value for name, value in fields.items() if len(orjson.dumps(value)) <= MAX_FIELD_BYTES}
    return orjson.dumps({"error": {"message": _message(fields)[:MAX_FIELD_BYTES]} | small})


def _error_in(body: bytes) -> dict[str, Any]:
    """Returns the fields of the error in a JSON body or an event stream, merged over those of its envelope."""
    try:
        data = orjson.loads(body)
    except orjson.JSONDecodeError:
        data = [event for event in map(sse.parse, sse.events(body.replace(b"\r", b""))) if event.get("error")]
    outer = next(iter(dicts_in(data)), as_dict(data))
    for holder in (
        as_dict(outer.get("response")),
        as_dict(outer.get("x_groq")),
        outer,
        *dicts_in(outer.get("choices")),
    ):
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
    found += [metadata.get("provider_code"), error.get("error_type")]
    found += [detail.get("reason") for detail in dicts_in(details)]
    found += [error.get(field) for field in ("code", "type", "status", "name")]
    if metadata.get("reasons") or metadata.get("patterns"):
        found.append("moderated")
    return [str(code).lower() for code in found if isinstance(code, str | int)]


def _status_within(error: dict[str, Any], codes: list[str]) -> int:
    """Returns the HTTP status that an error inside a 200 stands for."""
    for code in [str(error.get("status_code")), *codes]:
        if re.fullmatch(r"[45]\d\d", code):
            return int(code)
    for code in codes:
        if code in CODE_STATUS:
            return CODE_STATUS[code]
        if code in CODES:
            return 400 if CODES[code] in CALLER_FAULTS else 502
    return 502
