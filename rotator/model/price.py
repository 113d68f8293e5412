"""Describes what a model charges."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from rotator.model.usage import Bill, Item

MICRODOLLARS = 10**6  # in a dollar; budgets count in these

# The token count that each item is part of. The item is charged at that rate if it has none of its own.
PART_OF = {
    **dict.fromkeys((Item.AUDIO_INPUT, Item.IMAGE_INPUT, Item.VIDEO_INPUT), "input"),
    **dict.fromkeys((Item.CACHED_AUDIO, Item.CACHED_IMAGE), "cache_read"),
    Item.LONG_CACHE_WRITE: "cache_write",
    **dict.fromkeys((Item.REASONING, Item.AUDIO_OUTPUT, Item.IMAGE_OUTPUT), "output"),
}


class Rates(NamedTuple):
    """A model's prices in dollars, each for one token or, for the search items, one search."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    items: Mapping[Item, float] = MappingProxyType({})

    def surcharge(self, item: Item) -> float:
        """Returns the extra cost of one such item, beyond the usual rate for the tokens that it is part of."""
        usual: float = getattr(self, PART_OF[item]) if item in PART_OF else 0.0
        return self.items.get(item, usual) - usual

    def max_input_rate(self, items: Iterable[Item]) -> float:
        """Returns the most that one input token may cost, in a call that may use these items."""
        own = (self.items.get(item, 0) for item in items if PART_OF.get(item, "output") != "output")
        return max(self.input, self.cache_write, *own)

    def max_output_rate(self, items: Iterable[Item]) -> float:
        """Returns the most that one output token may cost, in a call that may use these items."""
        return max([self.output, *(self.items.get(item, 0) for item in items if PART_OF.get(item) == "output")])


class Price(NamedTuple):
    """A model's price: by the token, by the unit that `Usage.units` counts, or both.

    If it has both, a call that reports units is charged for those alone.
    """

    rates: Rates | None
    long_context: tuple[tuple[int, Rates], ...] = ()  # rates for prompts above a token count, highest count first
    per_unit: float = 0.0
    per_call: float = 0.0
    tiers: Mapping[str, "Price"] = MappingProxyType({})  # by option, such as a service tier: a price to use instead
    factors: Mapping[str, float] = MappingProxyType({})  # by option: a multiplier on the cost of the tokens

    @property
    def is_free(self) -> bool:
        return self.rates is not None and not any((*self.rates[:4], self.per_unit, self.per_call))

    def rates_for(self, prompt: int, options: Iterable[str]) -> tuple[Rates | None, float]:
        """Returns the rates for a prompt of so many tokens, and the factor that applies to them."""
        price, factor = self, 1.0
        for option in options:
            price, factor = self.tiers.get(option, price), factor * self.factors.get(option, 1)
        for above, dearer in price.long_context:
            if prompt > above:
                return dearer, factor
        return price.rates, factor

    def cost(self, bill: Bill) -> float | None:
        """Returns the bill's cost in dollars, or None if its usage is not in the unit that the model is priced in."""
        sent, received, cached, written, units = bill.usage
        if units and self.per_unit:
            return units * self.per_unit
        if not sent + received + units:
            return 0.0
        rates, factor = self.rates_for(sent, bill.options)
        if rates is None or (not sent + received and any(rates)):
            return None
        fresh, fees = max(sent - cached - written, 0), self.per_call
        tokens = fresh * rates.input + cached * rates.cache_read + written * rates.cache_write + received * rates.output
        for item, count in bill.items.items():
            if item in PART_OF:
                tokens += count * rates.surcharge(item)
            else:
                fees += count * rates.surcharge(item)
        return max(tokens, 0) * factor + fees


FREE = Price(Rates(0.0, 0.0, 0.0, 0.0))


class Tariff(NamedTuple):
    """A model's price and token limits, which together bound what one call can cost."""

    price: Price | None = None  # None if unknown
    max_output: int = 0  # tokens; 0 if unknown
    context: int = 0  # tokens; 0 if unknown
    is_estimate: bool = False  # the model's own price is unknown, so this is its provider's highest


def to_microdollars(dollars: float) -> int:
    """Converts dollars to the unit that budgets count. A positive amount is never rounded down to zero."""
    return max(round(dollars * MICRODOLLARS), dollars > 0)
