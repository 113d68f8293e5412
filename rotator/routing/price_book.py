"""Works out what calls cost.

The sources of a price are, in order: the user's settings, the cost stated in the reply, the provider's model list and
litellm's table. For a model that none of them knows, the estimate is the provider's highest known price.
"""

from collections.abc import Mapping
from functools import lru_cache

from rotator.config.settings import PriceSettings
from rotator.model.price import FREE, Price, Rates, Tariff
from rotator.model.usage import Bill, Size
from rotator.providers.prices import most_expensive, table_prices, table_tariff
from rotator.routing.provider import Provider

MAX_TARIFFS = 4096  # model names come from callers
_NOMINAL = Tariff(Price(None, per_unit=1e-9))  # for the model "", meaning any model, which may cost something


class PriceBook:
    """Looks up tariffs and prices calls. It holds the prices that providers have listed, and outlives a reload.

    `known` and `tariff` are the cached forms of `_known` and `_tariff`.
    """

    def __init__(self) -> None:
        self._listed: dict[tuple[str, str], Mapping[str, Tariff]] = {}  # by provider and base URL, then by model
        self.known, self.tariff = (lru_cache(MAX_TARIFFS)(self._known), lru_cache(MAX_TARIFFS)(self._tariff))

    def learn(self, provider: Provider, listed: Mapping[str, Tariff]) -> None:
        """Replaces the tariffs from the provider's model list."""
        self._listed[provider.name, provider.base] = listed
        self.known.cache_clear()
        self.tariff.cache_clear()

    def tariffs_for(self, provider: Provider, model: str, size: Size) -> list[Tariff]:
        """Returns the tariff of each model that may serve a call: the one requested, and its fallbacks."""
        return [self._tariff_for(provider, name, size) for name in (model, *size.other_models)]

    def cost(self, provider: Provider, model: str, size: Size, bill: Bill) -> tuple[float | None, bool]:
        """Returns what a call to `model` cost in dollars, or None if unknown, and whether that is an estimate."""
        model = self._priced_as(provider, model, bill.model, size.other_models)
        if bill.cost is not None and not own_price(provider, model):
            return bill.cost, False
        price, _, _, is_estimate = self._tariff_for(provider, model, size)
        dollars = price and price.cost(bill)
        for other in bill.others:
            more, is_more_an_estimate = self.cost(provider, other.model or model, size, other._replace(model=""))
            dollars = None if dollars is None or more is None else dollars + more
            is_estimate |= is_more_an_estimate
        return dollars, is_estimate and dollars is not None

    def _tariff_for(self, provider: Provider, model: str, size: Size) -> Tariff:
        """Returns a call's tariff, with an estimate if its price is unknown.

        A call counted in units such as images gets no estimate, since per-token prices say nothing about its cost.
        """
        return self.known(provider, model) if size.units else self.tariff(provider, model, size.output == 0)

    def _known(self, provider: Provider, model: str) -> Tariff:
        """Returns the model's own tariff, with no estimate in place of a price."""
        if not model:
            return _NOMINAL
        if provider.wire == "local":
            return Tariff(own_price(provider, model) or FREE)
        name = provider.model_id(model)
        listed, table = self._listed_by(provider).get(name, Tariff()), table_tariff(provider.name, name)
        price = own_price(provider, model) or listed.price or table.price
        return Tariff(price, listed.max_output or table.max_output, listed.context or table.context)

    def _tariff(self, provider: Provider, model: str, embeds: bool) -> Tariff:
        """Returns the model's tariff, with the provider's highest price as an estimate if its own is unknown.

        The first estimate for a provider parses many rows of the table.
        """
        if (known := self.known(provider, model)).price:
            return known
        listed = [] if embeds else [tariff.price for tariff in self._listed_by(provider).values() if tariff.price]
        price = most_expensive(table_prices(provider.name, embeds=embeds) + listed)
        return known._replace(price=price, is_estimate=price is not None)

    def _listed_by(self, provider: Provider) -> Mapping[str, Tariff]:
        return self._listed.get((provider.name, provider.base), {})

    def _priced_as(self, provider: Provider, asked: str, served: str, fallbacks: tuple[str, ...]) -> str:
        """Returns the model whose price applies: the one asked for, or the one that the reply says served.

        A reply may name the requested model with a date added, or without a variant suffix such as `:free`.
        """
        is_same = served == asked.partition(":")[0] and served not in fallbacks
        if not served or served == asked or is_same:
            return asked
        if fallbacks and not served.startswith(asked):
            return served
        return asked if own_price(provider, asked) or not self.known(provider, served).price else served


def own_price(provider: Provider, model: str) -> Price | None:
    """Returns the price that the user set for the model or its provider, if any."""
    own: PriceSettings | None = provider.model_settings(model).price or provider.settings.price
    if own is None:
        return None
    sent, received, read, written = (
        (own.input if rate is None else rate) / 10**6
        for rate in (own.input, own.output, own.cache_read, own.cache_write)
    )
    return Price(Rates(sent, received, read, written))
