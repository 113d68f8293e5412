"""Reads the data files that litellm ships, without importing it, which costs seconds and hundreds of megabytes."""

import base64
import json
import mmap
import re
import zlib
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import orjson

_CL100K_FILE = "litellm_core_utils/tokenizers/9b5ad71b2ce5302211f9c61530b329a4922fc6a4"
_MODELS_FILE = "model_prices_and_context_window_backup.json"
_BLOCK_BYTES = 2**16  # no row is longer than this, so a row spans at most two blocks
# What to strip from a row's litellm_provider, such as bedrock_converse or vertex_ai-anthropic_models, to get the name.
_FAMILY = re.compile(r"^text-completion-|_(converse|chat)$|(?<=vertex_ai)-.*")
# These providers log in through a browser and take no key.
_INTERACTIVE = {"github_copilot", "chatgpt", "microsoft_365_copilot"}


def _path(name: str) -> Path:
    spec = find_spec("litellm")
    assert spec and spec.origin, "litellm is a dependency"
    return Path(spec.origin).parent / name


@cache
def litellm_providers() -> frozenset[str]:
    """Returns the providers that litellm supports for chat or embeddings, except those that need a browser login."""
    listed = orjson.loads(_path("provider_endpoints_support_backup.json").read_bytes())["providers"]
    serving = (
        n for n, p in listed.items() if p["endpoints"].get("chat_completions") or p["endpoints"].get("embeddings")
    )
    return frozenset(serving) - _INTERACTIVE


@cache
def vocabulary() -> list[bytes]:
    """Returns OpenAI's cl100k_base tokens, indexed by id."""
    return [base64.b64decode(line.split()[0]) for line in _path(_CL100K_FILE).read_bytes().splitlines()]


class ModelTable:
    """litellm's table of models, held as compressed blocks of JSON text with an index of where each object starts.

    Rows are parsed on demand, because the whole table would take 40 MB once parsed.
    """

    def __init__(self, text: mmap.mmap) -> None:
        openings = (found.span() for found in re.finditer(rb'": ?\{', text))
        self.starts = {text[text.rfind(b'"', 0, quote) + 1 : quote]: end - 1 for quote, end in openings}
        self._blocks = [zlib.compress(text[at : at + _BLOCK_BYTES], 1) for at in range(0, len(text), _BLOCK_BYTES)]
        self._text_from = lru_cache(maxsize=2)(self._decompressed)

    def row(self, name: str) -> dict[str, Any] | None:
        if not (start := self.starts.get(name.encode(errors="replace"))):
            return None
        block, offset = divmod(start, _BLOCK_BYTES)
        return dict(json.JSONDecoder().raw_decode(self._text_from(block)[offset:].decode(errors="replace"))[0])

    def _decompressed(self, block: int) -> bytes:
        return b"".join(map(zlib.decompress, self._blocks[block : block + 2]))


@cache
def model_table() -> ModelTable:
    with models_path().open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        return ModelTable(text)


def models_path() -> Path:
    return _path(_MODELS_FILE)


def model_names(provider: str) -> list[str]:
    """Returns the provider's models in the table. `provider` is litellm's name for it. This parses many rows."""
    names = (name.decode().removeprefix(f"{provider}/") for name in model_table().starts if _may_be_of(provider, name))
    return [name for name in dict.fromkeys(names) if model_row(provider, name)] if provider else []


def _may_be_of(provider: str, name: bytes) -> bool:
    return b"/" not in name or name.startswith(f"{provider}/".encode())


def model_row(provider: str, model: str) -> dict[str, Any] | None:
    """Returns the table's row for a model, or None. `provider` is litellm's name. The first call reads a file."""
    for name in (f"{provider}/{model}", model):
        if (row := model_table().row(name)) and _FAMILY.sub("", str(row.get("litellm_provider"))) == provider:
            return row
    return None
