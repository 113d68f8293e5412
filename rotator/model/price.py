"""What a model charges."""

from typing import NamedTuple

from rotator.model.usage import Usage

MICRODOLLARS = 10**6  # in a dollar; budgets count in these


class Rates(NamedTuple):
    """Dollars for one token."""

    input: float
    output: float
    cache_read: float
    cache_write: float


class Price(NamedTuple):
    """By the token, or by the unit that `Usage.units` counts, or either."""

    rates: Rates | None
    long_context: tuple[tuple[int, Rates], ...] = ()  # for a prompt above so many tokens, the longest first
    per_unit: float = 0.0

    def cost(self, usage: Usage) -> float | None:
        """Dollars. None if the usage is not in the unit that the model is priced in."""
        sent, received, cached, written, units = usage
        if units and self.per_unit:
            return units * self.per_unit
        if not sent + received + units:
            return 0.0
        if (rates := self.rates) is None or (not sent + received and any(rates)):
            return None
        for above, dearer in self.long_context:
            if sent > above:
                rates = dearer
                break
        fresh = max(sent - cached - written, 0)
        return fresh * rates.input + cached * rates.cache_read + written * rates.cache_write + received * rates.output


FREE = Price(Rates(0.0, 0.0, 0.0, 0.0))


class Tariff(NamedTuple):
    """What it takes to tell the most that a call to one model can come to."""

    price: Price | None = None  # None if unknown
    longest_output: int = 0  # tokens; 0 if unknown
