"""What /v1/models says of a model beyond its name. A field that is not known is left out."""

from typing import Any, NamedTuple

from rotator.dialects.fields import as_count, as_dict
from rotator.model.price import Price
from rotator.providers.facts import model_facts
from rotator.providers.prices import listed_price
from rotator.routing.price_book import PriceBook
from rotator.routing.provider import Target

Description = dict[str, Any]

# As OpenRouter, Groq, Mistral, vLLM, Anthropic and Gemini spell them.
_CONTEXT = "context_length context_window max_context_length max_model_len max_input_tokens inputTokenLimit".split()  # noqa: SIM905
_OUTPUT = ("max_completion_tokens", "max_output_tokens", "outputTokenLimit")
_RATES = ("input", "output", "cache_read", "cache_write")
_MODALITIES = ("text", "image", "audio", "video", "file")


class Listed(NamedTuple):
    """What a provider's own list says of a model. It is newer than the bundled table, so it wins."""

    created: int = 0
    context: int = 0
    output: int = 0
    inputs: tuple[str, ...] = ()
    price: Price | None = None


def read_listed(row: dict[str, Any]) -> Listed:
    fields = row | as_dict(row.get("top_provider")) | as_dict(row.get("architecture"))
    inputs = fields.get("input_modalities")
    return Listed(
        as_count(row.get("created")),
        max(as_count(fields.get(name)) for name in _CONTEXT),
        max(as_count(fields.get(name)) for name in _OUTPUT),
        tuple(name for name in _MODALITIES if isinstance(inputs, list) and name in inputs),
        listed_price(as_dict(row.get("pricing"))),
    )


def describe(target: Target, listed: Listed, prices: PriceBook) -> Description:
    facts, price = model_facts(target.provider.table_name, target.model), prices.known(*target).price
    rates = dict(zip(_RATES, price.rates[:4], strict=True)) if price and price.rates else {}
    fields = {
        "context_window": listed.context or facts.context,
        "max_output_tokens": listed.output or facts.output,
        "input_modalities": list(listed.inputs or facts.inputs),
        "output_modalities": list(facts.outputs),
        "price": {name: round(rate * 10**6, 9) for name, rate in rates.items()},  # dollars for a million tokens
        "retirement_date": facts.retires,
    }
    known = {name: value for name, value in fields.items() if value}
    return known if facts.tools is None else known | {"supports_tools": facts.tools}


def describe_alias(targets: list[Description]) -> Description:
    """What holds whichever target serves, as far as is known. Its price is the first target's."""

    def stated(name: str) -> list[Any]:
        return [target[name] for target in targets if name in target]

    fields = {name: min(sizes) for name in ("context_window", "max_output_tokens") if (sizes := stated(name))}
    for name in ("input_modalities", "output_modalities"):
        if lists := stated(name):
            fields[name] = [kind for kind in lists[0] if all(kind in other for other in lists)]
    if len(tools := stated("supports_tools")) == len(targets) or any(tools):
        fields["supports_tools"] = any(tools)  # a target without them is passed over
    return fields | {name: value for name, value in targets[0].items() if name == "price"}
