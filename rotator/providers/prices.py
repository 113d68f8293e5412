"""List prices, from the table that litellm ships."""

import re
from typing import Any

from rotator.model.price import FREE, Price, Rates, Tariff
from rotator.providers.bundled import model_row
from rotator.providers.profiles import PROFILES

_TIER = re.compile(r"input_cost_per_token(_above_(\d+)k_tokens)")
_RATE_FIELDS = (
    "input_cost_per_token",
    "output_cost_per_token",
    "cache_read_input_token_cost",
    "cache_creation_input_token_cost",
)
_UNIT_FIELDS = {
    "image_generation": ("output_cost_per_image", "input_cost_per_image"),
    "image_edit": ("output_cost_per_image", "input_cost_per_image"),
    "audio_speech": ("input_cost_per_character",),
    "rerank": ("input_cost_per_query",),
}
_UNMEASURED = ("input_cost_per_second", "output_cost_per_second", "input_cost_per_pixel", "output_cost_per_pixel")


def listed_tariff(provider: str, model: str) -> Tariff:
    if provider == "openrouter" and model.endswith(":free"):
        return Tariff(FREE)
    for spelling in (provider, *(PROFILES[provider].also if provider in PROFILES else ())):
        if row := model_row(spelling, model):
            longest = row.get("max_output_tokens")
            return Tariff(_price(row), longest if isinstance(longest, int) else 0)
    return Tariff()


def _price(row: dict[str, Any]) -> Price | None:
    per_unit = next((row[name] for name in _UNIT_FIELDS.get(row.get("mode", ""), ()) if row.get(name)), 0.0)
    if row.get("mode") in ("image_generation", "image_edit") and "output_cost_per_image_token" in row:
        row["output_cost_per_token"] = row["output_cost_per_image_token"]
    ranges = [(int(tier["range"][0]), _rates(tier)) for tier in row.get("tiered_pricing", ()) if "range" in tier]
    named = [(int(tier[2]) * 1000, _rates(row, tier[1])) for tier in map(_TIER.fullmatch, row) if tier]
    tiers = sorted(((above, rates) for above, rates in [*ranges, *named] if rates), reverse=True)
    rates = _rates(row) or next((rates for above, rates in tiers if not above), None)
    if rates and not any(rates) and (per_unit or any(map(row.get, _UNMEASURED))):
        rates = None  # these zeros stand for "not by the token"
    return Price(rates, tuple(tiers), per_unit) if rates or per_unit else None


def _rates(row: dict[str, Any], suffix: str = "") -> Rates | None:
    fresh, output, read, written = (row.get(name + suffix, row.get(name)) for name in _RATE_FIELDS)
    if not isinstance(fresh, int | float):
        return None
    return Rates(fresh, output or 0.0, read or fresh, written or fresh)
