"""Describes what a model charges."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from rotator.model.usage import Bill, Item

MICRODOLLARS = 10**6  # in a dollar; budgets count in these

# The rate that each item is charged at if it has none of its own.
PART_OF = {
    **dict.fromkeys((Item.AUDIO_INPUT, Item.IMAGE_INPUT, Item.VIDEO_INPUT), "input"),
    **dict.fromkeys((Item.CACHED_AUDIO, Item.CACHED_IMAGE), "cache_read"),
    Item.LONG_CACHE_WRITE: "cache_write",
    **dict.fromkeys((Item.REASONING, Item.AUDIO_OUTPUT, Item.IMAGE_OUTPUT), "output"),
}


class Rates(NamedTuple):
    """Dollars for one token, or one search."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    items: Mapping[Item, float] = MappingProxyType({})

    def surcharge(self, item: Item) -> float:
        """Returns what one of the item costs beyond the tokens that it is part of."""
        usual: float = getattr(self, PART_OF[item]) if item in PART_OF else 0.0
        return self.items.get(item, usual) - usual

    def dearest_input(self, items: Iterable[Item]) -> float:
        """Returns the most that a token of a prompt may cost, if it may be one of these."""
        own = (self.items.get(item, 0) for item in items if PART_OF.get(item, "output") != "output")
        return max(self.input, self.cache_write, *own)

    def dearest_output(self, items: Iterable[Item]) -> float:
        return max([self.output, *(self.items.get(item, 0) for item in items if PART_OF.get(item) == "output")])


class Price(NamedTuple):
    """By the token, or by the unit that `Usage.units` counts, or either."""

    rates: Rates | None
    long_context: tuple[tuple[int, Rates], ...] = ()  # for a prompt above so many tokens, the longest first
    per_unit: float = 0.0
    per_call: float = 0.0
    tiers: Mapping[str, "Price"] = MappingProxyType({})
    factors: Mapping[str, float] = MappingProxyType({})  # on the tokens' cost, for other options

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
        """Returns dollars, or None if the usage is not in the unit that the model is priced in."""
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
    """What it takes to tell the most that a call to one model can come to."""

    price: Price | None = None  # None if unknown
    max_output: int = 0  # tokens; 0 if unknown
    context: int = 0  # likewise
    is_estimate: bool = False  # the model's own price is unknown, so this is its provider's dearest


def to_microdollars(dollars: float) -> int:
    """Returns the amount that a budget counts. Nothing that has a price is rounded to nothing."""
    return max(round(dollars * MICRODOLLARS), dollars > 0)
