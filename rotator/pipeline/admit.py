"""Admit: reserve a request against its caller's limits, on the same windows as provider keys use."""

from collections.abc import Sequence
from math import inf

from rotator.errors import BadRequestError, RateLimitError, RotatorError
from rotator.limits.declared import Limit, Unit, caller_limits
from rotator.limits.estimate import CostEstimate, Span, estimate_cost
from rotator.model.price import FREE, Tariff
from rotator.model.usage import Size
from rotator.pipeline.context import Context
from rotator.pipeline.errors import unknown_price
from rotator.routing.provider import Target
from rotator.routing.tariffs import tariff_of

MAX_TRIES = 3


async def admit(context: Context, size: Size, targets: Sequence[Target], *, free: bool = False) -> list[Target]:
    """The targets that the caller's limits have room for. A caller over its limit does not wait."""
    caller, store, state = context.caller, context.services.store, context.services.pool.state
    if not caller.limits:
        return list(targets)
    limits = caller_limits(caller)
    estimates = {target: estimate_cost(size, Tariff(FREE) if free else tariff_of(*target)) for target in targets}
    # A store that refuses also says what other processes have spent, so the next look can name the limit.
    for _ in range(MAX_TRIES):
        now = state.now()
        waits = {target: state.windows.free_at(limits, 1, size.prompt, now, estimates[target]) for target in estimates}
        soonest = min(waits, key=lambda target: waits[target][0])
        free_at, full = waits[soonest]
        if full:
            raise _over_limit(caller.name, full, soonest, estimates[soonest], free_at - now)
        admitted = [target for target, (_, full) in waits.items() if not full]
        debits = state.windows.debit(limits, 1, size.prompt, now, _largest([estimates[target] for target in admitted]))
        if await store.reserve(debits):
            context.reservation = debits
            return admitted
    message = f"The client key '{caller.name}' has reached its limit."
    raise RateLimitError(message, code="client_limit_exceeded", retry_after=0.1)


def _largest(estimates: list[CostEstimate]) -> CostEstimate:
    """Any of the targets may be the one that answers."""
    tokens: Span = max(estimate.tokens for estimate in estimates)
    money = max((estimate.money for estimate in estimates), key=lambda money: money.most)
    return CostEstimate(tokens, money, estimates[0].capped)


def _over_limit(caller: str, limit: Limit, target: Target, estimate: CostEstimate, wait: float) -> RotatorError:
    named, is_money = f"{limit.name} limit of {limit.shown(limit.amount)}", limit.unit is Unit.MONEY
    certain, least, _ = limit.need(1, int(estimate.tokens.prompt), estimate)
    if least == inf:
        return unknown_price(target)
    size = f"which may cost {limit.shown(least)}" if is_money else f"of about {least:.0f} tokens"
    advice = " A lower max_tokens reserves less." if least > certain else ""
    if wait == inf:
        message = f"This request, {size}, is larger than the client key's {named}.{advice}"
        return BadRequestError(message, status=413, code="request_too_large")
    message = f"The client key '{caller}' has reached its {named}. Try again in {wait:.0f} s.{advice}"
    return RateLimitError(message, code="client_limit_exceeded", retry_after=max(wait, 0.1))
