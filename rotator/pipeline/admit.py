"""Admit: counts a request against its caller's limits on requests. Tokens and money are reserved by each attempt."""

import asyncio

from rotator.limits.declared import Unit, caller_limits
from rotator.limits.errors import over_limit
from rotator.limits.estimate import estimate_cost
from rotator.limits.windows import CallSize, ShortfallReason
from rotator.model.usage import Size
from rotator.pipeline.context import Context
from rotator.routing.budgets import has_budget
from rotator.routing.provider import Target

_ONE_REQUEST = CallSize(requests=1, tokens=0)


async def admit(context: Context) -> None:
    """Counts the request against its caller's request limits, or raises if one is used up.

    It waits, for up to `max_wait`, only if what is left is reserved by the caller's other requests or has yet to be
    read from the store.
    """
    caller, store, state = context.caller, context.services.store, context.services.pool.state
    limits = [limit for limit in caller_limits(caller) if limit.unit is Unit.REQUESTS]
    deadline = state.now() + context.settings.max_wait
    # When the store denies a reservation, it reports other processes' spending, so the next pass can name the limit.
    while limits and not context.debits:
        now = state.now()
        if (short := state.windows.shortfall(limits, _ONE_REQUEST, now)) is None:
            debits = state.windows.debit(limits, _ONE_REQUEST, now)
            context.debits = debits if await store.reserve(debits) else []
        elif short.why is ShortfallReason.WAITING and now < deadline:
            await asyncio.sleep(short.until - now)
        else:
            raise over_limit(caller.name, short, ("", ""), now)


async def prepare_prices(context: Context, target: Target, size: Size) -> None:
    """Waits for the provider's list of prices, if a budget needs it."""
    if has_budget(target.provider) or any(name.startswith("usd") for name in context.caller.limits):
        await context.services.catalog.load_prices(target, size)


def affordable(context: Context, size: Size, targets: list[Target]) -> list[Target]:
    """Returns the targets at which the caller's limits have room for a request that takes several calls.

    If there are none, it raises the error for the first target.
    """
    state, errors = context.services.pool.state, {}
    limits, now = state.call_limits.get(context.caller.identity, []), state.now()
    for target in targets if limits else ():
        claim = CallSize(0, size.prompt, estimate_cost(size, state.prices.tariffs_for(*target, size)))
        if (short := state.windows.shortfall(limits, claim, now)) and short.why is not ShortfallReason.WAITING:
            errors[target] = over_limit(context.caller.name, short, (target.provider.name, target.model), now)
    if len(errors) == len(targets):
        raise errors[targets[0]]
    return [target for target in targets if target not in errors]
