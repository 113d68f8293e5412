"""Builds the errors for calls that are blocked by a client's limit, an unknown price or an unreachable store."""

from typing import Literal

from rotator.errors import BadRequestError, RateLimitError, RotatorError
from rotator.limits.declared import Unit
from rotator.limits.waits import when
from rotator.limits.windows import Shortfall, ShortfallReason


def over_limit(client: str, shortfall: Shortfall, target: tuple[str, str], now: float) -> RotatorError:
    """Returns the error for a call that the named client's limit blocks. `target` is a provider and a model."""
    why, until, limit, need = shortfall
    if why is ShortfallReason.UNPRICED:
        return unknown_price(*target)
    if why is ShortfallReason.UNKNOWN:
        return budget_unknown()
    named = f"{limit.name} limit of {limit.shown(limit.amount)}"
    advice = (
        " A lower max_tokens reserves less." if need.least > need.prompt and limit.unit is not Unit.REQUESTS else ""
    )
    if why is ShortfallReason.TOO_LARGE:
        size = (
            f"which may cost {limit.shown(need.least)}" if limit.unit is Unit.MONEY else f"of about {need.least} tokens"
        )
        message = f"This request, {size}, is larger than the client key's {named}.{advice}"
        return too_large_for("client", message)
    if why is ShortfallReason.WAITING:
        message = f"Other calls of the client key '{client}' have reserved what is left of its {named}.{advice}"
        return RateLimitError(message, code="client_limit_exceeded", retry_after=1)
    message = f"The client key '{client}' has reached its {named}. Try again {when(until, now)}.{advice}"
    return RateLimitError(message, code="client_limit_exceeded", retry_after=max(until - now, 0.1))


def too_large_for(owner: Literal["key", "client"], message: str, detail: str = "") -> RotatorError:
    """Returns the error for a request that a limit on tokens or money can never admit."""
    error = BadRequestError(message, status=413, code="request_too_large", detail=detail)
    error.too_large_for = owner
    return error


def unknown_price(provider: str, model: str) -> RotatorError:
    message = (
        f"The price of {provider}/{model} is unknown, so a budget cannot count it. Set price = {{ input, output }}"
    )
    return BadRequestError(
        f'{message} under [providers.{provider}.models."{model}"].', code="unknown_price", param="model"
    )


def budget_unknown() -> RotatorError:
    message = "The state store is unreachable, so it cannot be told whether a budget has room for this call."
    return RotatorError(message, status=503, code="store_unavailable", retry_after=5)
