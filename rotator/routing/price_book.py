"""Prices calls. It trusts, in order: the user's own price, the cost that a reply states, the provider's list, litellm's
table, and for a model that none of them knows, the dearest price that the provider is known to have."""

from collections.abc import Mapping
from functools import lru_cache

from rotator.config.settings import PriceSettings
from rotator.model.price import FREE, Price, Rates, Tariff
from rotator.model.usage import Bill, Size
from rotator.providers.prices import dearest, table_prices, table_tariff
from rotator.routing.provider import Provider

MAX_TARIFFS = 4096  # model names come from callers
_NOMINAL = Tariff(Price(None, per_unit=1e-9))  # whatever the model, a call may cost something


class PriceBook:
    """Holds what providers have listed, which outlives a reload."""

    def __init__(self) -> None:
        self._listed: dict[tuple[str, str], Mapping[str, Tariff]] = {}  # by provider and base URL, then by model
        self.known, self.tariff = (lru_cache(MAX_TARIFFS)(self._known), lru_cache(MAX_TARIFFS)(self._tariff))

    def learn(self, provider: Provider, listed: Mapping[str, Tariff]) -> None:
        self._listed[provider.name, provider.base] = listed
        self.known.cache_clear()
        self.tariff.cache_clear()

    def tariffs_for(self, provider: Provider, model: str, size: Size) -> list[Tariff]:
        """Returns those of the models that may serve a call."""
        return [self._tariff_for(provider, name, size) for name in (model, *size.other_models)]

    def cost(self, provider: Provider, model: str, size: Size, bill: Bill) -> tuple[float | None, bool]:
        """Returns the dollars that a call to `model` cost, if that can be told, and whether they are an estimate."""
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
        """A model that is priced by the image or the second is nothing like the dearest one, so it gets no estimate."""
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
        return Tariff(price, listed.longest_output or table.longest_output, listed.context or table.context)

    def _tariff(self, provider: Provider, model: str, embeds: bool) -> Tariff:
        """Returns the tariff that a budget goes by. For a provider's first unknown model, it reads many rows."""
        if (known := self.known(provider, model)).price:
            return known
        listed = [] if embeds else [tariff.price for tariff in self._listed_by(provider).values() if tariff.price]
        price = dearest(table_prices(provider.name, embeds=embeds) + listed)
        return known._replace(price=price, is_estimate=price is not None)

    def _listed_by(self, provider: Provider) -> Mapping[str, Tariff]:
        return self._listed.get((provider.name, provider.base), {})

    def _priced_as(self, provider: Provider, asked: str, served: str, fallbacks: tuple[str, ...]) -> str:
        """Returns the model whose price applies. A reply may name the same model by its date, or without a variant."""
        is_same = served == asked.partition(":")[0] and served not in fallbacks
        if not served or served == asked or is_same:
            return asked
        if fallbacks and not served.startswith(asked):
            return served
        return asked if own_price(provider, asked) or not self.known(provider, served).price else served


def own_price(provider: Provider, model: str) -> Price | None:
    own: PriceSettings | None = provider.model_settings(model).price or provider.settings.price
    if own is None:
        return None
    sent, received, read, written = (
        (own.input if rate is None else rate) / 10**6
        for rate in (own.input, own.output, own.cache_read, own.cache_write)
    )
    return Price(Rates(sent, received, read, written))
