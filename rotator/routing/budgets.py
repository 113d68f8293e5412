"""Finds the budgets that a provider's calls count against."""

from rotator.config.settings import Limits
from rotator.limits.declared import Limit, limits_of
from rotator.model.key import Key
from rotator.routing.provider import Provider


def has_budget(provider: Provider) -> bool:
    settings = provider.settings
    return any(section.budgets() for section in (settings, *settings.models.values(), *settings.keys.values()))


def budgets_of(provider: Provider, key: Key, model: str) -> list[Limit]:
    """Returns every budget that a call counts against."""
    shared = [limit for limit, glob in shared_budgets(provider).items() if not glob or provider.matches(model, glob)]
    return shared + own_budgets(provider, key)


def own_budgets(provider: Provider, key: Key) -> list[Limit]:
    own = provider.settings.keys.get(key.name)
    return limits_of(key.fingerprint, "", own.budgets(), "UTC") if own else []


def shared_budgets(provider: Provider) -> dict[Limit, str]:
    """Returns the budgets that a provider's keys share, each mapped to its model glob, or to "" for all models."""
    sections: dict[str, Limits] = {"": provider.settings, **provider.settings.models}
    return {
        limit: glob
        for glob, section in sections.items()
        for limit in limits_of(f"provider:{provider.name}", glob, section.budgets(), "UTC")
    }
