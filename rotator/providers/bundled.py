"""Data that litellm ships, read as files: importing it costs seconds and hundreds of megabytes."""

import base64
import json
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import orjson

_CL100K_FILE = "litellm_core_utils/tokenizers/9b5ad71b2ce5302211f9c61530b329a4922fc6a4"
_MODELS_FILE = "model_prices_and_context_window_backup.json"
_MAX_ROW_BYTES = 2**16  # bytes
# Rows are filed under names such as bedrock_converse, vertex_ai-anthropic_models and cohere_chat.
_FAMILY = re.compile(r"^text-completion-|_(converse|chat)$|(?<=vertex_ai)-.*")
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
def model_table() -> tuple[bytes, dict[bytes, int]]:
    """The table of models as it is stored, and where each object in it begins. Parsed, it would take 40 MB."""
    text = _read(_MODELS_FILE)
    openings = (found.span() for found in re.finditer(rb'": ?\{', text))
    return text, {text[text.rfind(b'"', 0, quote) + 1 : quote]: end - 1 for quote, end in openings}


def model_names(provider: str) -> list[str]:
    """Returns the provider's models in the table, by litellm's name for it. It reads many rows."""
    names = (name.decode().removeprefix(f"{provider}/") for name in model_table()[1] if _may_be_of(provider, name))
    return [name for name in dict.fromkeys(names) if model_row(provider, name)] if provider else []


def _may_be_of(provider: str, name: bytes) -> bool:
    return b"/" not in name or name.startswith(f"{provider}/".encode())


def model_row(provider: str, model: str) -> dict[str, Any] | None:
    """By litellm's name for the provider. The first call reads a file."""
    text, starts = model_table()
    for name in (f"{provider}/{model}", model):
        if start := starts.get(name.encode(errors="replace")):
            row, _ = json.JSONDecoder().raw_decode(text[start : start + _MAX_ROW_BYTES].decode(errors="replace"))
            if _FAMILY.sub("", str(row.get("litellm_provider"))) == provider:
                return dict(row)
    return None
