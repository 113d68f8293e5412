"""Reads list prices, from the table that litellm ships and from providers' own lists of models."""

import contextlib
import re
from collections.abc import Iterable
from functools import cache
from math import isfinite
from typing import Any

from rotator.model.price import FREE, PART_OF, Price, Rates, Tariff
from rotator.model.usage import Item
from rotator.providers.bundled import model_names, model_row
from rotator.providers.profiles import PROFILES

Row = dict[str, Any]

_LONG_CONTEXT = re.compile(r"input_cost_per_token(_above_(\d+)k_tokens)")
_TIER = re.compile(r"input_cost_per_token_(?!above|batches|cache)([a-z]+)")
_RATE_FIELDS = {
    "input": "input_cost_per_token",
    "output": "output_cost_per_token",
    "cache_read": "cache_read_input_token_cost",
    "cache_write": "cache_creation_input_token_cost",
}
_ITEM_FIELDS = {
    "input_cost_per_audio_token": Item.AUDIO_INPUT,
    "input_cost_per_image_token": Item.IMAGE_INPUT,
    "input_cost_per_video_token": Item.VIDEO_INPUT,
    "cache_read_input_audio_token_cost": Item.CACHED_AUDIO,
    "cache_read_input_image_token_cost": Item.CACHED_IMAGE,
    "cache_creation_input_token_cost_above_1hr": Item.LONG_CACHE_WRITE,
    "cache_creation_input_token_cost_above_12hr": Item.LONG_CACHE_WRITE,
    "output_cost_per_reasoning_token": Item.REASONING,
    "output_cost_per_audio_token": Item.AUDIO_OUTPUT,
    "output_cost_per_image_token": Item.IMAGE_OUTPUT,
}
_UNIT_FIELDS = {
    "image_generation": ("output_cost_per_image", "input_cost_per_image"),
    "image_edit": ("output_cost_per_image", "input_cost_per_image"),
    "audio_speech": ("input_cost_per_character",),
    "rerank": ("input_cost_per_query",),
}
# Prices in units that we do not count.
_UNMEASURED = ("input_cost_per_second", "output_cost_per_second", "input_cost_per_pixel", "output_cost_per_pixel")
# Maps each field of `pricing` in a provider's model list to its name in litellm's table.
_LISTED_FIELDS = {
    **dict.fromkeys(("prompt", "input"), "input_cost_per_token"),
    **dict.fromkeys(("completion", "output"), "output_cost_per_token"),
    "input_cache_read": "cache_read_input_token_cost",
    "input_cache_write": "cache_creation_input_token_cost",
    "audio": "input_cost_per_audio_token",
    "internal_reasoning": "output_cost_per_reasoning_token",
    "image_output": "output_cost_per_image_token",
    "request": "input_cost_per_request",
}


def table_tariff(provider: str, model: str) -> Tariff:
    """Returns a model's tariff from litellm's table. It is free for a free variant, and empty if there is no row."""
    if provider in PROFILES and PROFILES[provider].is_free_variant(model):
        return Tariff(FREE)
    for spelling in _spellings(provider):
        if row := model_row(spelling, model):
            sizes = (row.get(name) for name in ("max_output_tokens", "max_input_tokens"))
            longest, context = (size if isinstance(size, int) else 0 for size in sizes)
            return Tariff(_price(row), longest, context)
    return Tariff()


def listed_price(pricing: Row) -> Price | None:
    """Parses the `pricing` of a row in a provider's model list. Returns None if it has no usable price.

    OpenRouter gives strings in dollars per token, and Together gives numbers in dollars per million tokens.
    """
    row: Row = {}
    for name, field in _LISTED_FIELDS.items():
        with contextlib.suppress(KeyError, TypeError, ValueError):
            is_for_a_million = name in ("input", "output") and not isinstance(pricing[name], str)
            rate = float(pricing[name]) / (10**6 if is_for_a_million else 1)
            if not isfinite(rate) or rate < 0:  # a router's price depends on the model that it picks
                return None
            if rate or field in ("input_cost_per_token", "output_cost_per_token"):
                row[field] = rate
    return _price(row)


@cache
def table_prices(provider: str, *, embeds: bool) -> list[Price]:
    """Returns the prices of the provider's chat models, or its embedding models. It reads many rows."""
    modes, prices = ("embedding",) if embeds else ("chat", "responses"), []
    for spelling in _spellings(provider):
        rows = filter(None, (model_row(spelling, name) for name in model_names(spelling)))
        prices += [price for row in rows if row.get("mode") in modes and (price := _price(row))]
    return prices


def most_expensive(prices: Iterable[Price]) -> Price | None:
    """Returns the price with the highest sum of input and output rates, or None if none is per token."""
    by_token = {price.rates.input + price.rates.output: price for price in prices if price.rates}
    return by_token[max(by_token)] if by_token else None


def _spellings(provider: str) -> list[str]:
    return list(dict.fromkeys((provider, *(PROFILES[provider].also if provider in PROFILES else ()))))


def _price(row: Row) -> Price | None:
    """Returns the price in a row of the table, with its service tiers, or None if the row has none."""
    per_unit = next((row[name] for name in _UNIT_FIELDS.get(row.get("mode", ""), ()) if row.get(name)), 0.0)
    if row.get("mode") in ("image_generation", "image_edit") and "output_cost_per_image_token" in row:
        row = row | {"output_cost_per_token": row["output_cost_per_image_token"]}
    price = _on_tier(row, "")._replace(per_unit=per_unit, per_call=row.get("input_cost_per_request") or 0.0)
    if price.rates and not any(price.rates[:4]) and (per_unit or any(map(row.get, _UNMEASURED))):
        price = price._replace(rates=None)  # zero rates here mean "not priced per token", and not "free"
    tiers = {found[1]: _on_tier(row, f"_{found[1]}") for found in map(_TIER.fullmatch, row) if found}
    factors = {
        name: factor for name, factor in row.get("provider_specific_entry", {}).items() if name in ("fast", "us")
    }
    if "priority" in tiers and "fast" not in factors:
        tiers["fast"] = tiers["priority"]  # OpenAI's other name for it
    return price._replace(tiers=tiers, factors=factors) if price.rates or per_unit else None


def _on_tier(row: Row, tier: str) -> Price:
    """Returns a row's rates for one service tier, with their long-context steps. `tier` is a field-name suffix."""
    ranges = [
        (int(part["range"][0]), _rates(part, "", "")) for part in row.get("tiered_pricing", ()) if "range" in part
    ]
    named = [
        (int(found[2]) * 1000, _rates(row, found[1], tier)) for found in map(_LONG_CONTEXT.fullmatch, row) if found
    ]
    steps = sorted(((above, rates) for above, rates in [*ranges, *named] if rates), key=lambda step: -step[0])
    return Price(_rates(row, "", tier) or next((rates for above, rates in steps if not above), None), tuple(steps))


def _rates(row: Row, length: str, tier: str) -> Rates | None:
    """Returns the rates for one prompt length and service tier, or None if the row has no input rate.

    `length` and `tier` are suffixes of the table's field names, such as "_above_200k_tokens" and "_priority".
    """

    def rate(field: str, like: str) -> float:
        """Returns one rate. If the row omits it for this length or tier, it is scaled as the field `like` is."""
        endings = [(length + tier, ()), (length, (tier,)), (tier, (length,)), ("", (length, tier))]
        stated, missing = next(((row[field + end], rest) for end, rest in endings if row.get(field + end)), (0.0, ()))
        for ending in missing:
            stated *= row[like + ending] / row[like] if row.get(like + ending) and row.get(like) else 1
        return float(stated)

    sent, received, read, written = _RATE_FIELDS.values()
    if not isinstance(row.get(sent), int | float):
        return None
    likes = {item: received if part == "output" else sent for item, part in PART_OF.items()}
    items = {item: rate(field, likes[item]) for field, item in _ITEM_FIELDS.items() if row.get(field)}
    if fee := row.get("search_context_cost_per_query", {}).get("search_context_size_medium"):
        is_by_call = (
            row.get("litellm_provider", "").startswith(("gemini", "vertex")) and "web_search_billing_unit" not in row
        )
        items[Item.SEARCHING_CALL if is_by_call else Item.SEARCH] = fee
    fresh = rate(sent, sent)
    return Rates(fresh, rate(received, received), rate(read, sent) or fresh, rate(written, sent) or fresh, items)
