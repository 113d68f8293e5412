"""Works out which models a glob or a built-in alias stands for, and in what order. It calls no provider."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date
from fnmatch import fnmatchcase

from rotator.catalog.listed import Listed
from rotator.providers import families
from rotator.providers.bundled import model_names
from rotator.providers.facts import ModelFacts, facts_of_inputs, model_facts
from rotator.providers.families import BUILT_IN_ALIASES, Cost, ModelFamily
from rotator.routing.price_book import PriceBook, own_price
from rotator.routing.provider import Provider, Target

NOT_FOR_CHAT, RETIRED, IGNORED = "not for chat", "retired", "ignored by your settings"
# Why a built-in alias skips a model, by the model's cost class.
_COSTS = {Cost.MID_PRICED: "not free", Cost.FLAGSHIP: "has, or may have, a flagship's price"}
_VERSION = re.compile(r"(?<![\d.])(\d{1,2})(?:[.-](\d{1,2}))?(?![\dbk])")


@dataclass(frozen=True, slots=True)
class ModelChoice:
    """One model that an alias could stand for."""

    target: Target
    facts: ModelFacts
    cost: Cost
    family: ModelFamily | None
    skip_reason: str = ""  # why the alias skips it; empty if it is usable


def facts_of(target: Target, listed: Listed | None) -> ModelFacts:
    """Returns a model's facts. The user's settings override the provider's list, which overrides the bundled table.

    It may read a file.
    """
    provider, model = target
    facts = dict(listed.facts if listed else {})
    for section in (provider.settings, provider.model_settings(model)):
        declared = {
            "context": section.context_window,
            "output": section.max_output_tokens,
            "tools": section.supports_tools,
            "schemas": section.supports_structured_output,
        }
        facts |= {name: value for name, value in declared.items() if value is not None}
        facts |= facts_of_inputs(section.input_modalities) if section.input_modalities else {}
    known = model_facts(provider.table_name, provider.model_id(model))
    return replace(known, **facts) if facts else known


def choice_of(target: Target, listed: Listed | None, prices: PriceBook) -> ModelChoice:
    family = families.family_of(target.model)
    return ModelChoice(target, facts_of(target, listed), _cost(target, listed, family, prices), family)


def listed_choices(provider: Provider, models: dict[str, Listed], prices: PriceBook) -> list[ModelChoice]:
    """Returns a provider's models, the newest first.

    The bundled table is used only if `models` is empty. It is not added to models that the user has named, because a
    server that lists no models may have no others.
    """
    if provider.profile.lists_base_models:
        models = dict.fromkeys(provider.settings.list_models, Listed())
    elif not models and provider.has_profile:
        models = dict.fromkeys(filter(families.family_of, model_names(provider.table_name)), Listed())
    by_age = sorted(models, key=lambda model: (models[model].created, _version(model), -len(model)), reverse=True)
    choices = (choice_of(Target(provider, model), models[model], prices) for model in by_age)
    return [replace(choice, skip_reason=_why_unusable(choice)) for choice in choices]


def expand(entry: str, by_provider: dict[Provider, list[ModelChoice]]) -> list[ModelChoice]:
    """Returns the models that one glob or built-in alias stands for, with the skipped ones last."""
    if entry in BUILT_IN_ALIASES:
        found = _ranked([choice for choices in by_provider.values() for choice in choices], BUILT_IN_ALIASES[entry])
    else:
        glob = entry.partition("/")[2].replace("[", "[[]")
        found = [
            choice
            for provider, choices in by_provider.items()
            for choice in choices
            if provider.matches(choice.target.model, glob)
        ]
    return sorted(found, key=lambda choice: bool(choice.skip_reason))


def is_shown(provider: Provider, model: str) -> bool:
    """True unless `ignore_models` matches the model and `whitelist_models` does not."""

    def matches(globs: list[str]) -> bool:
        return any(fnmatchcase(name, glob) for glob in globs for name in (model, f"{provider.name}/{model}"))

    return matches(provider.settings.whitelist_models) or not matches(provider.settings.ignore_models)


def _ranked(choices: Iterable[ModelChoice], groups: list[set[Cost]]) -> list[ModelChoice]:
    """Returns the models sorted by cost group and then by strength. Those in no group are marked as skipped.

    A model of an unknown family sorts last in its group, so a free one is still tried before any paid group. If it is
    itself a paid model, it sorts last of all.
    """
    group_of = {cost: number for number, group in enumerate(groups) for cost in group}

    def place(choice: ModelChoice) -> tuple[int, ...]:
        is_unknown, is_paid = choice.family is None, choice.cost.is_paid
        strength = is_unknown, families.is_small(choice.target.model), choice.family.rank if choice.family else 0
        return is_unknown and is_paid, group_of.get(choice.cost, len(groups)), *strength, is_paid

    return [
        choice if choice.skip_reason or choice.cost in group_of else replace(choice, skip_reason=_COSTS[choice.cost])
        for choice in sorted(choices, key=place)
    ]


def _why_unusable(choice: ModelChoice) -> str:
    provider, model = choice.target
    if choice.facts.chats is False or families.is_for_other_work(model) or not provider.profile.chats:
        return NOT_FOR_CHAT
    if "" < choice.facts.retires <= date.today().isoformat():
        return RETIRED
    return "" if is_shown(provider, model) else IGNORED


def _cost(target: Target, listed: Listed | None, family: ModelFamily | None, prices: PriceBook) -> Cost:
    """Returns the model's cost class. Free tiers seldom include flagships, so a flagship counts as paid even there."""
    provider, model = target
    own = own_price(provider, model)
    stated = own or (listed.price if listed else None)
    is_free = stated.is_free if stated else provider.profile.is_free_variant(model)
    if provider.is_self_hosted and (is_free or not stated):
        return Cost.SELF_HOSTED
    if is_free:
        return Cost.FREE
    has_free_tier = provider.profile.has_free_tier and not own
    price = prices.known(*target).price
    if price is None and family is None and not has_free_tier:
        price = prices.tariff(provider, model, False).price  # the provider's highest known price
    if (family and family.is_flagship) or (price and families.is_above_mid_price(price)):
        return Cost.FLAGSHIP
    return Cost.FREE if has_free_tier else Cost.MID_PRICED


def _version(model: str) -> tuple[int, int]:
    """Returns the version number in a name, to sort lists that give no dates. A size such as `70b` is not a version."""
    found = _VERSION.search(model.rpartition("/")[2].lower())
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)
