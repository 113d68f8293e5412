"""Admit: reserve a request against its caller's limits, on the same windows as provider keys use."""

from math import inf

from rotator.errors import BadRequestError, RateLimitError, RotatorError
from rotator.limits.windows import Limit, limits_of
from rotator.pipeline.context import Context

MOST_TRIES = 3


async def admit(context: Context, tokens: int) -> None:
    """A caller over its limit does not wait."""
    caller, store, state = context.caller, context.services.store, context.services.pool.state
    if not caller.limits:
        return
    limits = limits_of(f"client:{caller.name}", "", dict(caller.limits), "UTC")
    # A store that refuses also says what other processes have spent, so the next look can name the limit.
    for _ in range(MOST_TRIES):
        now = state.now()
        free_at, full = state.windows.free_at(limits, 1, tokens, now)
        if full:
            raise _over_limit(caller.name, full, tokens, free_at - now)
        debits = state.windows.debit(limits, 1, tokens, now)
        if await store.confirm(debits):
            context.reservation = debits
            return
    message = f"The client key '{caller.name}' has reached its limit."
    raise RateLimitError(message, code="client_limit_exceeded", retry_after=0.1)


def _over_limit(caller: str, limit: Limit, tokens: int, wait: float) -> RotatorError:
    named = f"{limit.name} limit of {limit.amount}"
    if wait == inf:
        message = f"This request, of about {tokens} tokens, is larger than the client key's {named}."
        return BadRequestError(message, status=413, code="request_too_large")
    message = f"The client key '{caller}' has reached its {named}. Try again in {wait:.0f} s."
    return RateLimitError(message, code="client_limit_exceeded", retry_after=max(wait, 0.1))
