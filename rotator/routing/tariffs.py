"""What a target charges, by the user's price or else the list price, and the budgets that this counts against."""

from fnmatch import fnmatchcase

from rotator.config.settings import Limits, PriceSettings
from rotator.limits.declared import Limit, limits_of
from rotator.model.key import Key
from rotator.model.price import FREE, Price, Rates, Tariff
from rotator.providers.prices import listed_tariff
from rotator.routing.provider import Provider

_NOMINAL = Tariff(Price(None, per_unit=1e-9))  # whatever the model, a call may cost something


def tariff_of(provider: Provider, model: str) -> Tariff:
    """With no model's name, it is the least that a model which is not free could charge."""
    if not model:
        return _NOMINAL
    listed = Tariff(FREE) if provider.wire == "local" else listed_tariff(provider.name, model)
    own = provider.model_settings(model).price or provider.settings.price
    return listed._replace(price=_own_price(own)) if own else listed


def has_budget(provider: Provider) -> bool:
    settings = provider.settings
    return any(section.budgets() for section in (settings, *settings.models.values(), *settings.keys.values()))


def budgets_of(provider: Provider, key: Key, model: str) -> dict[tuple[str, str], dict[str, int]]:
    """Every budget that a call counts against, by its owner and the models that it covers, if not all."""
    settings, everyone = provider.settings, _owner(provider)
    sections: dict[tuple[str, str], Limits] = {(everyone, ""): settings}
    sections |= {(everyone, glob): section for glob, section in settings.models.items() if fnmatchcase(model, glob)}
    if own := settings.keys.get(key.name):
        sections[key.fingerprint, ""] = own
    return {scope: section.budgets() for scope, section in sections.items()}


def shared_budgets(provider: Provider) -> dict[Limit, str]:
    """The budgets that all of a provider's keys draw on, each with the models that it covers, if not all."""
    sections: dict[str, Limits] = {"": provider.settings, **provider.settings.models}
    return {
        limit: glob
        for glob, section in sections.items()
        for limit in limits_of(_owner(provider), glob, section.budgets(), "UTC")
    }


def _owner(provider: Provider) -> str:
    return f"provider:{provider.name}"


def _own_price(own: PriceSettings) -> Price:
    per_million = (own.input, own.output, own.cache_read, own.cache_write)
    return Price(Rates(*((own.input if rate is None else rate) / 10**6 for rate in per_million)))
