"""Builds the error for a request that has failed. It says what happened and what to do."""

from collections import Counter
from math import inf
from typing import TypeVar, cast

from rotator.dialects.overflow import is_overflow
from rotator.dialects.reply_reader import UnknownBlockError, UntranslatableReplyError
from rotator.errors import (
    BadRequestError,
    ModelNotFoundError,
    NoUsableKeyError,
    ProviderError,
    RateLimitError,
    RotatorError,
    StreamError,
)
from rotator.failures.attempt_log import AttemptLog, FailedCall, NoKey, last_of_each_key
from rotator.failures.classify import ClassifiedError, Failure
from rotator.failures.rules import CALLER_FAULTS, PROVIDER_FAULTS, SET_ASIDE, ClientError, Kind
from rotator.limits.errors import budget_unknown, too_large_for, unknown_price
from rotator.limits.waits import when
from rotator.pool.upstream import Candidate
from rotator.routing.provider import Target

E = TypeVar("E", bound=RotatorError)

LOADING_RETRY_SECONDS = 5

KEY_WORDS = {
    Kind.RATE: "rate limited",
    Kind.QUOTA: "out of daily or monthly quota or budget",
    Kind.BUSY: "busy",
    Kind.NO_CREDIT: "out of credit",
    Kind.BAD_KEY: "rejected",
    Kind.NO_ACCESS: "without access to the model",
    Kind.NO_MODEL: "without such a model",
    Kind.FAILING: "failing",
    Kind.HANGING: "not answering",
    Kind.PAUSED: "paused",
    Kind.OVER_TOKEN_LIMIT: "with a token limit below this request's size",
    Kind.UNAFFORDABLE: "with a budget below what this request may cost",
    Kind.UNPRICED: "with a budget",
    Kind.UNCOUNTED: "with a budget",
}


def from_call(call: FailedCall[Candidate]) -> RotatorError:
    """Returns the error for a failure that ends the request. A provider's 401 or 429 is never passed on as ours."""
    cause, target = call.error, call.view.target
    kind, detail = cause.kind, cause.message
    if cause.code == "rotator_loop":
        advice = f"{target.provider.name.upper()}_API_BASE leads back to this proxy. Unset it where the proxy runs."
        return ProviderError(advice, status=508, code="rotator_loop")
    if kind in PROVIDER_FAULTS or kind is Kind.STALE:
        status = _outage_status(cause)
        return ProviderError(f"{target} failed.", status=status, code=kind.value, detail=detail, retry_after=cause.wait)
    if kind is Kind.LOADING:
        message, wait = f"{target} is still loading its model.", cause.wait or LOADING_RETRY_SECONDS
        return ProviderError(message, status=503, code=kind.value, detail=detail, retry_after=wait)
    if kind is Kind.NO_MODEL:
        return ModelNotFoundError(
            f"{target} was not found; GET /v1/models lists the names.", param="model", detail=detail
        )
    if kind is Kind.FOREIGN:
        advice = "The request refers to a response or reasoning that no configured key issued. Send the whole history."
        return BadRequestError(advice, code=cause.code, detail=detail)
    if kind is Kind.NO_ROUTE:
        advice = (
            f"{target.provider.name} has no such route. If it should, check {target.provider.name.upper()}_API_BASE."
        )
        return BadRequestError(advice, status=404, code=kind.value, detail=detail)
    if kind is Kind.OVER_TOKEN_LIMIT:
        return too_large_for("key", f"The request needs more tokens than {target} allows in a minute.", detail)
    if kind is Kind.UNAFFORDABLE:
        return BadRequestError("", status=402, code=kind.value, detail=detail)
    if cause.client_error is ClientError.POLICY:  # always a 400: Codex sends a request again after any other status
        return _as_content_refusal(BadRequestError("", detail=detail), cause)
    status = cause.status if cause.status in (403, 404, 409, 413, 415, 422) else 400
    return BadRequestError("", status=status, code=cause.code, param=cause.param, detail=detail, extra=cause.extra)


def untranslatable(error: UntranslatableReplyError) -> Failure:
    """Returns the failure for a call whose reply cannot be translated for the caller."""
    if isinstance(error, UnknownBlockError):  # another key would get the same block; another target may not
        return Failure.of(Kind.CALLER, str(error), code="unsupported_content")
    return Failure.of(Kind.EMPTY, str(error))


def broken_off(cause: ClassifiedError | None) -> StreamError:
    """Returns the error for a stream that failed after its first output.

    If the request was at fault, the provider's code is kept, because clients act on it.
    """
    error = StreamError("The provider broke off its answer.", detail=cause.message if cause else "")
    if cause and cause.client_error is ClientError.POLICY:
        return _as_content_refusal(error, cause)
    if cause and (cause.status == 400 or cause.kind in CALLER_FAULTS):
        error.code = "context_length_exceeded" if is_overflow(cause.message) else cause.code or error.code
        error.extra = dict(cause.extra or {})
        if cause.client_error and not cause.extra:  # with `extra`, Groq failed to parse a tool call: a retry may work
            error.status = 400
    return error


def _as_content_refusal(error: E, cause: ClassifiedError) -> E:
    error.status, error.code, error.content_refused = 400, cause.code or "content_policy_violation", True
    error.param, error.extra = cause.param, dict(cause.extra or {})
    return error


def _outage_status(cause: ClassifiedError) -> int:
    if cause.kind is Kind.TIMEOUT:
        return 504
    return 503 if cause.status in (429, 503, 529) else 502


def without_a_key(log: AttemptLog[Candidate], now: float) -> RotatorError:
    """Returns the error for a request that no key can take in time."""
    last_wait = next(event for event in reversed(log.events) if isinstance(event, NoKey))
    targets = {cast(Target, target): why for target, why in last_wait.unavailable.items()}
    over_limit = [why.client_error for why in targets.values() if why.client_error]
    if len(over_limit) == len(targets):
        return min(over_limit, key=lambda error: error.retry_after or inf)
    targets = {target: why for target, why in targets.items() if not why.client_error}
    reasons: Counter[Kind] = Counter()
    soonest, summaries = inf, []
    for target, why in targets.items():
        # Also count the errors of keys that failed this request but were not put on a cooldown for it.
        tried = last_of_each_key(log.by_target().get(target, []))
        own = why.reasons | Counter(call.error.kind for call in tried if call.error.kind in SET_ASIDE)
        limited = [call for call in tried if call.error.kind is Kind.RATE]
        if limited and not why.is_temporary:  # the rate limit delayed only this request, not the key
            own[Kind.RATE], soonest = len(limited), min(soonest, limited[-1].ended + (limited[-1].error.wait or 1))
        reasons += own
        soonest = min(soonest, why.until, now + 1 if own[Kind.BUSY] else inf)
        counted = ", ".join(f"{keys} {KEY_WORDS[kind]}" for kind, keys in own.items() if keys)
        summaries.append(f"{target}: {counted or 'none left'}")
    summary, detail = "; ".join(summaries), f"Last reply: {log.calls[-1].error.message}" if log.calls else ""
    if reasons[Kind.UNCOUNTED]:
        return budget_unknown()
    if soonest < inf:
        wait = max(soonest - now, 0.001)
        message = f"No key is free ({summary}). Try again {when(now + wait, now)}, or add keys."
        return RateLimitError(message, retry_after=wait, detail=detail)
    if reasons[Kind.UNPRICED]:
        provider, model = next(target for target, why in targets.items() if why.reasons[Kind.UNPRICED])
        return unknown_price(provider.name, model)
    if reasons[Kind.OVER_TOKEN_LIMIT] or reasons[Kind.UNAFFORDABLE]:
        message = f"No key can ever take this request ({summary}). Shorten it or lower max_tokens."
        return too_large_for("key", message)
    if reasons[Kind.NO_MODEL] or set(reasons) == {Kind.NO_ACCESS}:
        message = f"No key has this model ({summary}). GET /v1/models lists the names."
        return ModelNotFoundError(message, param="model", detail=detail)
    return NoUsableKeyError(f"No key is usable ({summary}). Run `rotator check`, then fix or add keys.", detail=detail)
