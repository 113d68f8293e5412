"""What a call must find room for in a limit, and what it reserves there until its usage is known."""

from math import inf
from typing import NamedTuple

from rotator.model.price import MICRODOLLARS, Price, Tariff
from rotator.model.usage import Size, Usage

UNKNOWN_OUTPUT = 4096  # tokens reserved where neither the request nor the table of models has a cap


class Span(NamedTuple):
    """In one unit, what a call's prompt comes to, and what the whole call may."""

    prompt: float
    most: float


class CostEstimate(NamedTuple):
    """What a call may use. Money is in microdollars, and is infinite if the price is unknown."""

    tokens: Span
    money: Span
    capped: bool  # the request itself states its most output


def estimate_cost(size: Size, tariff: Tariff) -> CostEstimate:
    if size.output is None:
        output = tariff.longest_output or UNKNOWN_OUTPUT
    else:
        output = min(size.output, tariff.longest_output or size.output)
    prompt, most = Usage(size.prompt, units=size.units), Usage(size.prompt, output * size.answers, units=size.units)
    costs = [inf if (cost := microdollars(tariff.price, usage)) is None else cost for usage in (prompt, most)]
    return CostEstimate(Span(prompt.total, most.total), Span(*costs), size.output is not None)


def microdollars(price: Price | None, usage: Usage) -> int | None:
    """None if it is unknown. Nothing that has a price is rounded to nothing."""
    dollars = price and price.cost(usage)
    return None if dollars is None else max(round(dollars * MICRODOLLARS), dollars > 0)
