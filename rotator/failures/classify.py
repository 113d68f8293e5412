"""Classifies a failed call from the content of the reply, in the same way for every provider."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import orjson

from rotator.failures import rules
from rotator.failures.echo import Echo
from rotator.failures.reply import ErrorReply, error_alone
from rotator.failures.retry_after import next_midnight, next_month, reset_wait, stated_wait
from rotator.failures.rules import CALLER_FAULTS, KEY_FAULTS, LIMITS, Certainty, ClientError, Kind
from rotator.model.redaction import Secrets, redact

SHORT_WAIT = 120  # seconds; a daily quota does not return this soon, unless it refills steadily
MIN_QUOTA_WAIT_SECONDS = 3600
# Error fields that are passed on to the caller: the tool call that Groq could not parse, OpenAI's explanation of a
# block, and Azure's filter results.
PASSED_ON = ("failed_generation", "misalignment", "innererror")
ERROR_BYTES = 65536
_NEVER_THE_KEY = (Kind.UNREACHABLE, Kind.LOADING, Kind.STALE, Kind.OVER_TOKEN_LIMIT, Kind.FOREIGN, Kind.UNAFFORDABLE)


class Failure(Exception):
    """The exception that a transport raises for a failed call.

    It holds the provider's reply or, if `kind` is set, our own description of what went wrong.
    """

    was_accepted = False  # it came after a 200, so the provider may bill the call
    reply = b""  # the body of that 200, if it differs from `body`

    def __init__(
        self, status: int, body: bytes, headers: Mapping[str, str] | None = None, kind: Kind | None = None
    ) -> None:
        super().__init__(status)
        if len(body) > ERROR_BYTES:
            body = error_alone(bytes(body))
        self.status, self.body, self.kind = status, bytes(body[:ERROR_BYTES]), kind
        self.headers = {name.lower(): value for name, value in (headers or {}).items()}

    @classmethod
    def of(cls, kind: Kind, message: str, code: str | None = None) -> "Failure":
        """Returns a failure that we detected ourselves, such as a timeout."""
        status = 400 if kind in CALLER_FAULTS else 502
        if kind is Kind.TIMEOUT:
            status = 504
        return cls(status, orjson.dumps({"message": message, "code": code}), kind=kind)


@dataclass(frozen=True, slots=True)
class ClassifiedError:
    """A failure with its kind and details. The kind is a first guess, which attribution may overrule."""

    kind: Kind
    status: int
    message: str  # redacted
    wait: float | None = None
    code: str | None = None
    param: str | None = None
    summary: str = ""  # for a key fault, the message without any text from the request, safe to store and show
    certainty: Certainty = Certainty.CERTAIN
    client_error: ClientError | None = None
    replied: bool = True  # False if we detected the failure ourselves, as with a timeout
    until_reset: bool = False  # the wait lasts until the limit fully resets, so it may be too long
    unit: Literal["tokens", "requests"] | None = None  # the unit of the limit that was hit
    room: int | None = None  # the tokens that are left, by the reply's own figures
    extra: dict[str, Any] | None = None  # fields that are passed on to the caller

    @property
    def is_final(self) -> bool:
        """Whether the content was certainly rejected on policy, so that the request must not be sent anywhere again."""
        return self.client_error is ClientError.POLICY and self.certainty is Certainty.CERTAIN

    @property
    def blames_the_key(self) -> bool:
        """Whether the reply itself says that the key is at fault."""
        return self.kind in KEY_FAULTS and self.certainty is not Certainty.GUESS

    @property
    def is_unexplained(self) -> bool:
        """Whether it could be either the key's fault or the request's."""
        return not self.blames_the_key and self.kind not in _NEVER_THE_KEY

    @property
    def has_hung(self) -> bool:
        """Whether the call hit our own timeout."""
        return self.kind is Kind.TIMEOUT and not self.replied

    @property
    def may_be_limit(self) -> bool:
        """Whether it is a 503, which some rate limiters, such as nginx's, send instead of 429."""
        return self.kind is Kind.DOWN and self.status == 503

    def may_be_the_keys_fault(self, *, is_small: bool) -> bool:
        """Returns whether the key may be at fault, so that only trying another key can tell.

        That includes a key that calls a small prompt too large, since the key may have no token quota.
        """
        return (self.is_unexplained and not self.is_final) or (self.kind is Kind.OVER_TOKEN_LIMIT and is_small)

    def is_like(self, other: "ClassifiedError") -> bool:
        """Returns whether the two errors are the same, apart from ids and numbers."""
        return self.status == other.status and _wording(self.message) == _wording(other.message)


def _wording(message: str) -> list[str]:
    return [word for word in message[:300].split() if not re.search(r"\d", word)]


def classify(
    failure: Failure,
    now: float,
    *,
    secrets: Secrets = (),
    day_zone: str = "UTC",
    sent: Callable[[], bytes] = bytes,
) -> ClassifiedError:
    """Returns what a failure seems to mean. Text that the provider copied from the request, `sent`, is ignored."""
    reply, echo = ErrorReply(failure.status, failure.body, failure.headers), Echo(sent)
    words = " ".join([reply.message, *reply.quota_ids])
    stated = stated_wait(reply.headers, reply.text, now, echo.could_be)
    wait = reset_wait(reply.headers, now) if stated is None else stated
    kind, certainty = (failure.kind, Certainty.GUESS) if failure.kind else _first_guess(reply, words, echo)
    if _is_short_limit(kind, reply, words, wait):
        kind, certainty = Kind.RATE, Certainty.CERTAIN
    if kind is Kind.QUOTA:
        wait = _quota_wait(reply, words, wait, now, day_zone)
    elif kind is Kind.RATE and wait == 86400 and re.search("(token|call) rate limit", words):
        wait = 60  # Azure states a wait of a day for its per-minute limit
    elif kind is Kind.RATE and (wait or 0) > SHORT_WAIT and not rules.LIMIT.search(" ".join([words, *reply.codes])):
        certainty = Certainty.LIKELY  # the wait is long, and the message does not mention a limit

    message = redact(reply.message, secrets)[:2000]
    unit = _unit(reply, words) if kind in LIMITS else None
    client_error = _client_error(reply, failure) if kind in CALLER_FAULTS else None
    code = _field(reply, "code", secrets)
    if client_error is ClientError.POLICY:
        code = code if (code or "").lower() == reply.policy_code else reply.policy_code or code
    return ClassifiedError(
        kind,
        reply.status,
        message,
        wait,
        code=code,
        param=_field(reply, "param", secrets),
        summary=echo.without_quotes(message[:300]) if kind in KEY_FAULTS else "",
        certainty=certainty,
        client_error=client_error,
        replied=failure.kind is None,
        until_reset=stated is None and wait is not None,
        unit=unit,
        room=_room(words) if unit == "tokens" else None,
        extra=_passed_on(reply, secrets),
    )


def _passed_on(reply: ErrorReply, secrets: Secrets) -> dict[str, Any]:
    return {name: _redacted(reply.fields[name], secrets) for name in PASSED_ON if reply.fields.get(name)}


def _redacted(value: Any, secrets: Secrets, depth: int = 8) -> Any:
    """Returns the value with the secrets removed. What is nested too deeply becomes None."""
    if isinstance(value, str):
        return redact(value, secrets)
    if isinstance(value, dict) and depth:
        return {redact(name, secrets): _redacted(item, secrets, depth - 1) for name, item in value.items()}
    if isinstance(value, list) and depth:
        return [_redacted(item, secrets, depth - 1) for item in value]
    return value if isinstance(value, int | float) else None


def _field(reply: ErrorReply, name: str, secrets: Secrets) -> str | None:
    value = reply.fields.get(name)
    return redact(value, secrets)[:100] if isinstance(value, str) else None


def _first_guess(reply: ErrorReply, words: str, echo: Echo) -> tuple[Kind, Certainty]:
    if reply.policy_code:
        return Kind.CALLER, Certainty.CERTAIN
    for code in reply.codes:
        if kind := rules.CODES.get(code):
            # The request chooses the model, so an unknown model is never certainly the key's fault.
            return kind, Certainty.LIKELY if kind is Kind.NO_MODEL else Certainty.CERTAIN
    if reply.status == 403 and not reply.fields and "<" in reply.text:
        return Kind.BLOCKED, Certainty.LIKELY
    # No check for echoed text is needed: a caller who plants these words fails only its own request.
    if rules.CONTENT_REFUSED.search(reply.message):
        return Kind.CALLER, Certainty.CERTAIN
    if reply.status == 429 and reply.headers.get("x-ratelimit-limit-req-minute") == "0":
        return Kind.NO_ACCESS, Certainty.CERTAIN
    return _by_phrase(reply.status, words, echo) or _by_status(reply)


def _by_phrase(status: int, words: str, echo: Echo) -> tuple[Kind, Certainty] | None:
    for kind, statuses, pattern in rules.PHRASES:
        if (statuses and status not in statuses) or not (found := pattern.search(words)):
            continue
        if kind in CALLER_FAULTS:  # a caller who plants these words fails only its own request
            return kind, Certainty.LIKELY
        if echo.could_be(found[0]):
            continue
        status_agrees = status in rules.KEY_STATUSES and rules.STATUSES[status] is kind
        if kind in (Kind.QUOTA, Kind.LOADING) or status_agrees:
            return kind, Certainty.CERTAIN
        # The phrase may have been copied from the part of a long request that was not searched.
        may_hide = echo.partial and status not in (*rules.KEY_STATUSES, 429)
        return kind, Certainty.GUESS if may_hide else Certainty.LIKELY
    return None


def _by_status(reply: ErrorReply) -> tuple[Kind, Certainty]:
    status = reply.status
    if "model_not_found" in reply.codes or (status == 404 and "model" in reply.message.lower()):
        return Kind.NO_ACCESS if status == 403 else Kind.NO_MODEL, Certainty.LIKELY
    if status == 413 and "rate_limit_exceeded" in reply.codes:
        return Kind.OVER_TOKEN_LIMIT, Certainty.CERTAIN
    if status == 429:
        return Kind.RATE, Certainty.CERTAIN
    if kind := rules.STATUSES.get(status):
        return kind, Certainty.LIKELY if status in rules.KEY_STATUSES else Certainty.GUESS
    if status < 400:
        return Kind.BLOCKED, Certainty.GUESS  # a redirect
    return Kind.CALLER if status < 500 else Kind.DOWN, Certainty.GUESS


def _is_short_limit(kind: Kind, reply: ErrorReply, words: str, wait: float | None) -> bool:
    """Returns whether a 429 about a quota or credit also names a per-minute limit. If so, the short wait is used."""
    if reply.status != 429 or kind not in (Kind.QUOTA, Kind.NO_CREDIT) or reply.quota_ids:
        return False  # Google lists only the quotas that are spent
    return (wait or 0) <= SHORT_WAIT and bool(rules.SHORT_WINDOW.search(words))


def _quota_wait(reply: ErrorReply, words: str, stated: float | None, now: float, day_zone: str) -> float:
    """Returns the seconds until a spent quota is expected to reset."""
    if reply.quota_ids:  # Google's quotas reset at midnight Pacific time, whatever wait it states
        return next_midnight(now, "America/Los_Angeles") - now
    hours = rules.HOURS.search(words)
    refills_steadily = hours or re.search(r"\([RT]PD\)", words)
    if stated is not None and (refills_steadily or stated > SHORT_WAIT):
        return stated
    if hours:  # the period's start is unknown, so assume that it has just begun
        return 3600 * int(hours[1] or hours[2] or 1)
    if "month" in words.lower():
        return next_month(now) - now
    if "week" in words.lower():  # the week's start is unknown, so the key is tried once a day
        return max(next_midnight(now, day_zone) - now, MIN_QUOTA_WAIT_SECONDS)
    return next_midnight(now, day_zone) - now


def _client_error(reply: ErrorReply, failure: Failure) -> ClientError | None:
    """Returns what the provider found wrong with the request, or None if a broken key could give the same error."""
    if reply.policy_code or rules.CONTENT_REFUSED.search(reply.message):
        return ClientError.POLICY
    if client_error := next(filter(None, map(rules.CLIENT_ERROR_CODES.get, reply.codes)), None):
        return client_error
    if rules.POLICY.search(reply.message):
        return ClientError.POLICY
    if failure.kind or rules.UNSUITED.search(reply.message):
        return ClientError.UNSUITED
    if "invalid_prompt" in reply.codes:
        return ClientError.MALFORMED
    param = reply.fields.get("param")
    names_a_field = (isinstance(param, str) and param) or rules.REQUEST_FIELD.search(reply.message)
    if rules.MALFORMED.search(reply.message) and (names_a_field or "invalid_request_error" in reply.codes):
        return ClientError.MALFORMED
    return ClientError.UNSUITED if names_a_field else None


def _unit(reply: ErrorReply, words: str) -> Literal["tokens", "requests"] | None:
    said = " ".join(reply.quota_ids or [words, *reply.codes])
    tokens, requests = rules.TOKENS.search(said), rules.REQUESTS.search(said)
    if tokens and not requests:
        return "tokens"
    return "requests" if requests and not tokens else None


def _room(words: str) -> int | None:
    """Returns the tokens left in the limit, if the message gives figures as in "Limit 6000, Used 5000, Requested"."""
    figures = rules.FIGURES.search(words)
    return max(int(figures["limit"]) - int(figures["used"] or 0), 0) if figures else None
