"""Writes the rows of /v1/models. A field that is not known is left out."""

from typing import Any

from rotator.catalog.choices import ModelChoice
from rotator.providers.facts import ModelFacts
from rotator.routing.price_book import PriceBook
from rotator.routing.provider import Target

Row = dict[str, Any]

_RATES = ("input", "output", "cache_read", "cache_write")


def model_row(target: Target, created: int, facts: ModelFacts, prices: PriceBook) -> Row:
    return _row(str(target), created, target.provider.name) | _described(target, facts, prices)


def alias_row(name: str, choices: list[ModelChoice], prices: PriceBook) -> Row:
    """Returns an alias's row, with the greatest limits and capabilities of its targets and the first one's price.

    The greatest are right because each request is routed to a target that can take it.
    """
    targets = [_described(choice.target, choice.facts, prices) for choice in choices]

    def stated(field: str) -> list[Any]:
        return [target[field] for target in targets if field in target]

    row = _row(name, 0, "rotator") | {"stands_for": list(dict.fromkeys(str(choice.target) for choice in choices))}
    for field in ("context_window", "context_length", "max_output_tokens"):
        if sizes := stated(field):
            row[field] = max(sizes)
    for field in ("input_modalities", "output_modalities"):
        if lists := stated(field):
            row[field] = list(dict.fromkeys(kind for kinds in lists for kind in kinds))
    if len(tools := stated("supports_tools")) == len(targets) or any(tools):
        row["supports_tools"] = any(tools)
    return row | {field: value for field, value in targets[0].items() if field == "price"}


def _row(name: str, created: int, owner: str) -> Row:
    return {"id": name, "object": "model", "created": created, "owned_by": owner}


def _described(target: Target, facts: ModelFacts, prices: PriceBook) -> Row:
    price = prices.known(*target).price
    rates = dict(zip(_RATES, price.rates[:4], strict=True)) if price and price.rates else {}
    fields = {
        "context_window": facts.context,
        "context_length": facts.context,  # OpenRouter's name, which many clients read
        "max_output_tokens": facts.output,
        "input_modalities": facts.input_modalities(),
        "output_modalities": list(facts.outputs),
        "price": {name: round(rate * 10**6, 9) for name, rate in rates.items()},  # dollars for a million tokens
        "retirement_date": facts.retires,
    }
    known = {name: value for name, value in fields.items() if value}
    return known if facts.tools is None else known | {"supports_tools": facts.tools}
