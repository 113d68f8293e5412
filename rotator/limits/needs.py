"""Computes how much of a limit a call needs, and the output cap for a call that has none.

A call needs room for its estimated prompt and for all the output that it allows. It reserves the most that it could
possibly use. If that is more than is free, it waits until no other call has a reservation, and then reserves all that
is left. So only that one call can exceed a budget, and only by the error in its estimate.
"""

from math import ceil, inf
from typing import NamedTuple

from rotator.limits.declared import Limit, Period, Unit
from rotator.limits.estimate import CostEstimate, UnitCost

USUAL_OUTPUT = 4096  # tokens; a call waits for other calls to end rather than go with a lower cap


class Balance(NamedTuple):
    """What remains of a limit."""

    left: float  # not yet spent
    free: float  # neither spent nor reserved


class Need(NamedTuple):
    """The amounts that a call needs from one limit."""

    prompt: float  # it uses this much, however short its answer
    least: float  # it is refused unless this much is left
    most: float  # it reserves this much
    forfeit: float  # it is charged this much if its process dies


def need_of(limit: Limit, estimate: CostEstimate, output: int) -> Need:
    """Returns what a call with up to `output` tokens of output needs from a limit on tokens or money."""
    prompt, max_prompt, per_output = _span(limit, estimate)
    is_bound = _keeps_its_cap(limit, estimate) or (limit.is_budget and estimate.takes_cap)
    # If no cap binds the call, it needs room for one token of output, or for none in a per-minute limit.
    least = prompt + per_output * (output if is_bound else min(output, limit.period is not Period.MINUTE))
    most = (max_prompt if limit.is_budget else prompt) + per_output * output
    forfeit = prompt + per_output * min(output, USUAL_OUTPUT)
    return Need._make(inf if amount == inf else ceil(round(amount, 3)) for amount in (prompt, least, most, forfeit))


def output_within(limit: Limit, estimate: CostEstimate, balance: Balance) -> int:
    """Returns the tokens of output to allow a call.

    A call that is alone gets a third of what is left, and each further one less, so that many can run at once.
    """
    prompt, _, per_output = _span(limit, estimate)
    if limit.period is Period.MINUTE:
        return estimate.max_output if estimate.is_capped else 0
    if not per_output or prompt == inf or _keeps_its_cap(limit, estimate):
        return estimate.max_output
    left, free = balance
    share = free * free / (left + 2 * free) if left else 0
    usual = min(USUAL_OUTPUT, (left - prompt) / per_output)
    return int(min(max((share - prompt) / per_output, usual, 1), estimate.max_output))


def _keeps_its_cap(limit: Limit, estimate: CostEstimate) -> bool:
    """Returns whether the request's own output cap must fit in the limit, instead of being lowered to fit.

    Agents ask for far more output than they use, so a cap that exceeds a whole token limit is lowered, not rejected.
    """
    if not estimate.is_capped or limit.period is Period.MINUTE:
        return False
    prompt, _, per_output = estimate.tokens
    return limit.unit is Unit.MONEY or prompt + per_output * estimate.max_output <= limit.amount


def _span(limit: Limit, estimate: CostEstimate) -> UnitCost:
    return estimate.money if limit.unit is Unit.MONEY else estimate.tokens
