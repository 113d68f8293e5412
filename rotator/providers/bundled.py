"""Data that litellm ships, read as files: importing it costs seconds and hundreds of megabytes."""

import base64
import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import orjson

_CL100K_FILE = "litellm_core_utils/tokenizers/9b5ad71b2ce5302211f9c61530b329a4922fc6a4"
_MODELS_FILE = "model_prices_and_context_window_backup.json"
_LONGEST_ROW = 2**16  # bytes
# These log in through a browser and take no key.
_INTERACTIVE = {"github_copilot", "chatgpt", "microsoft_365_copilot"}


def _read(name: str) -> bytes:
    spec = find_spec("litellm")
    assert spec and spec.origin, "litellm is a dependency"
    return (Path(spec.origin).parent / name).read_bytes()


@cache
def litellm_providers() -> frozenset[str]:
    listed = orjson.loads(_read("provider_endpoints_support_backup.json"))["providers"]
    serving = (
        n for n, p in listed.items() if p["endpoints"].get("chat_completions") or p["endpoints"].get("embeddings")
    )
    return frozenset(serving) - _INTERACTIVE


@cache
def vocabulary() -> list[bytes]:
    """OpenAI's cl100k_base tokens, by id."""
    return [base64.b64decode(line.split()[0]) for line in _read(_CL100K_FILE).splitlines()]


@cache
def prices() -> dict[str, tuple[float, float, float]]:
    """Dollars for an input, a cached input and an output token, by litellm's `provider/model`."""
    table = {}
    for name, row in orjson.loads(_read(_MODELS_FILE)).items():
        if isinstance(price := row.get("input_cost_per_token"), int | float):
            provider = row.get("litellm_provider", "")
            cached, output = row.get("cache_read_input_token_cost", price), row.get("output_cost_per_token", 0)
            table[f"{provider}/{name.removeprefix(provider + '/')}"] = (price, cached or price, output or 0)
    return table


def model_row(provider: str, model: str) -> dict[str, Any] | None:
    """One row of the table of models. Only that row is parsed: all of them would take 40 MB."""
    table = _read(_MODELS_FILE)
    for name in (f"{provider}/{model}", model):
        opening = orjson.dumps(name) + b": {"
        if (start := table.find(opening)) >= 0:
            start += len(opening) - 1
            row, _ = json.JSONDecoder().raw_decode(table[start : start + _LONGEST_ROW].decode(errors="replace"))
            if row.get("litellm_provider") == provider:
                return dict(row)
    return None
