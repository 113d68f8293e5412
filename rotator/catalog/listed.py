"""Parses a provider's list of models. Each provider has its own field names for the same few facts."""

import contextlib
from collections.abc import Mapping
from datetime import datetime
from types import MappingProxyType
from typing import Any, NamedTuple

from rotator.dialects.fields import as_count, as_dict, as_text, dicts_in
from rotator.dialects.form import Json
from rotator.model.price import Price
from rotator.providers.facts import facts_of_inputs
from rotator.providers.prices import listed_price

MAX_LISTED = 20_000
LONG_AGO = "1970-01-01"  # the retirement date of a model that a list marks as retired without giving a date

# The field names used by OpenRouter, Groq, Mistral, vLLM, Anthropic and Gemini.
_CONTEXT = "context_length context_window max_context_length max_model_len max_input_tokens inputTokenLimit".split()  # noqa: SIM905
_OUTPUT = ("max_completion_tokens", "max_output_tokens", "outputTokenLimit")
_RETIRES = ("shutdown_date", "expiration_date", "deprecation", "retirement_date")
_TOGETHERS_TYPES = ("chat", "language", "code", "image", "embedding", "moderation", "rerank", "audio", "transcribe")
# Maps each flag to its ModelFacts field. Mistral and Anthropic put flags in `capabilities`; Fireworks and Gemini put
# them in the row itself.
_FLAGS = {
    **dict.fromkeys(("completion_chat", "supports_chat"), "chats"),
    **dict.fromkeys(("function_calling", "supports_tools"), "tools"),
    **dict.fromkeys(("vision", "image_input", "supports_image_input"), "images"),
    "pdf_input": "files",
    "structured_outputs": "schemas",
    "thinking": "reasons",
}
_EFFORTS = ("low", "medium", "high", "xhigh", "max")


class Listed(NamedTuple):
    """What a provider's list says about one model. The list is newer than the bundled table, so it takes precedence."""

    created: int = 0
    facts: Mapping[str, Any] = MappingProxyType({})  # only the facts that are listed, by ModelFacts field name
    price: Price | None = None


def rows_in(answer: object) -> list[Json]:
    """Returns the rows of a model-list response, which is an array or has one under `data` or `models`."""
    return (dicts_in(answer) or dicts_in(as_dict(answer).get("data") or as_dict(answer).get("models")))[:MAX_LISTED]


def read_list(rows: list[Json]) -> dict[str, Listed]:
    """Parses the rows of a model list, and returns them by model name."""
    named = ((as_text(row.get("id") or row.get("name")), row) for row in rows)
    return {name.removeprefix("models/"): _read(row) for name, row in named if name and name.isprintable()}


def _read(row: Json) -> Listed:
    fields = row | _stated(as_dict(row.get("top_provider"))) | as_dict(row.get("architecture"))
    facts = {**_sizes(fields), **_abilities(fields), **_purpose(fields), **_retirement(fields), **_claude_facts(fields)}
    return Listed(_created(row), facts, listed_price(as_dict(row.get("pricing"))))


def _stated(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _created(row: Json) -> int:
    with contextlib.suppress(ValueError, OverflowError):
        return as_count(row.get("created") or int(datetime.fromisoformat(as_text(row.get("created_at"))).timestamp()))
    return 0


def _sizes(row: Json) -> Json:
    # Only at Anthropic is `max_tokens` the cap on output. Others use the name for the whole context.
    output = (*_OUTPUT, "max_tokens") if row.get("type") == "model" else _OUTPUT
    sizes = {"context": _CONTEXT, "output": output}
    return {fact: size for fact, names in sizes.items() if (size := max(as_count(row.get(name)) for name in names))}


def _abilities(row: Json) -> Json:
    flags = row | as_dict(row.get("capabilities"))
    facts = {fact: flag for name, fact in _FLAGS.items() if (flag := _flag(flags.get(name))) is not None}
    if isinstance(inputs := row.get("input_modalities"), list) and inputs:
        facts |= facts_of_inputs(inputs)
    if isinstance(taken := row.get("supported_parameters"), list) and taken:  # OpenRouter's
        names = {"tools": "tools", "schemas": "structured_outputs", "reasons": "reasoning", "sampling": "temperature"}
        facts |= {fact: name in taken for fact, name in names.items()}
    if isinstance(features := row.get("features"), list) and "endpoints" in row:  # Cohere's
        facts |= {"tools": "tools" in features, "schemas": "json_schema" in features, "images": "vision" in features}
    return facts


def _flag(value: object) -> bool | None:
    flag = as_dict(value).get("supported", value)
    return flag if isinstance(flag, bool) else None


def _purpose(row: Json) -> Json:
    if isinstance(outputs := row.get("output_modalities"), list) and outputs:
        return {"chats": outputs == ["text"], "outputs": tuple(filter(None, map(as_text, outputs)))}
    for name, chat in ("supportedGenerationMethods", "generateContent"), ("endpoints", "chat"):
        if isinstance(row.get(name), list) and all(isinstance(route, str) for route in row[name]):
            return {"chats": chat in row[name]}
    return {"chats": row["type"] == "chat"} if row.get("type") in _TOGETHERS_TYPES else {}


def _retirement(row: Json) -> Json:
    if row.get("active") is False or row.get("lifecycle") == "retired":
        return {"retires": as_text(row.get("retires_at"))[:10] or LONG_AGO}
    if "lifecycle" in row:  # Anthropic says that only this field marks a retirement, and a past date does not
        return {"retires": ""}
    return next(({"retires": date[:10]} for name in _RETIRES if (date := as_text(row.get(name)))), {})


def _claude_facts(row: Json) -> Json:
    """Returns the thinking and output options that a Claude model supports, which differ between generations."""
    capabilities = as_dict(row.get("capabilities"))
    ways, effort = as_dict(as_dict(capabilities.get("thinking")).get("types")), as_dict(capabilities.get("effort"))
    flags = {
        "adaptive_thinking": ways.get("adaptive"),
        "thinking_budget": ways.get("enabled"),
        "takes_effort": effort,
        "output_schema": capabilities.get("structured_outputs"),
    }
    efforts = frozenset(level for level in _EFFORTS if _flag(effort.get(level)))
    return _stated({fact: _flag(value) for fact, value in flags.items()} | {"efforts": efforts or None})
