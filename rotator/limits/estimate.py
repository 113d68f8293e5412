"""Works out what a call may use, in tokens and in money, from its size and the tariffs of its models."""

from math import inf
from typing import NamedTuple

from rotator.model.price import MICRODOLLARS, Price, Tariff
from rotator.model.usage import Item, Size

UNKNOWN_OUTPUT = 16_384  # the maximum output tokens assumed for a model that has no known maximum
UNKNOWN_CONTEXT = 2**20
MAX_ERROR = 4  # a prompt is estimated at four bytes a token, but a token can be as short as one byte
MAX_SEARCHES = 20  # the most searches that a hosted tool is assumed to make in one call


class UnitCost(NamedTuple):
    """A call's estimated cost in one unit: tokens, or microdollars (infinite if the price is unknown)."""

    prompt: float  # the estimated cost of the prompt
    max_prompt: float  # the most that the prompt could cost
    per_output: float  # the cost of each token of the output cap


class CostEstimate(NamedTuple):
    """What a call may use, in tokens and in money."""

    tokens: UnitCost
    money: UnitCost
    max_output: int  # the request's output cap, or else the model's
    is_capped: bool  # the request sets an output cap
    takes_cap: bool  # we can send it with an output cap of our own


def estimate_cost(size: Size, tariffs: list[Tariff]) -> CostEstimate:
    """Returns the estimate for a call that any of these models may serve, assuming the most expensive."""
    context = max(tariff.context or UNKNOWN_CONTEXT for tariff in tariffs)
    most = context if size.max_prompt is None else min(size.max_prompt or MAX_ERROR * size.prompt, context)
    tokens = UnitCost(size.prompt, size.rounds * max(most, size.prompt), size.rounds * size.answers)
    spans = [_in_money(size, tokens, tariff.price) for tariff in tariffs]
    if size.output is None:
        output = max(tariff.max_output or UNKNOWN_OUTPUT for tariff in tariffs)
    else:
        output = min(size.output, max(tariff.max_output or size.output for tariff in tariffs))
    money = UnitCost._make(max(amounts) for amounts in zip(*spans, strict=True))
    return CostEstimate(tokens, money, output, size.output is not None, size.takes_cap)


def _in_money(size: Size, tokens: UnitCost, price: Price | None) -> UnitCost:
    if price and size.units and price.per_unit:
        cost = size.units * price.per_unit * MICRODOLLARS
        return UnitCost(cost, cost, 0)
    usual, factor = price.rates_for(size.prompt, size.options) if price else (None, 1)
    if not (price and usual):
        return UnitCost(inf, inf, 0)
    # The provider may not serve the cheaper tier that was requested, so the default tier's rates count too.
    longest = int(tokens.max_prompt)
    possible = [rates for options in ((), size.options) if (rates := price.rates_for(longest, options)[0])]
    searches = max(usual.surcharge(Item.SEARCH) * MAX_SEARCHES, usual.surcharge(Item.SEARCHING_CALL))
    fees = price.per_call + (searches if Item.SEARCH in size.items else 0)
    return UnitCost(
        (tokens.prompt * usual.input * factor + price.per_call) * MICRODOLLARS,
        (longest * max(rates.max_input_rate(size.items) for rates in possible) * factor + fees) * MICRODOLLARS,
        tokens.per_output * max(rates.max_output_rate(size.items) for rates in possible) * factor * MICRODOLLARS,
    )
