"""Describes each provider's embeddings API: its batch limits and field names."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any


@dataclass(frozen=True)
class EmbeddingProfile:
    """A provider's limits on one embedding call, and its field names. The defaults suit an unknown server."""

    inputs: int = 2048  # per call; a lower cap is learned from upstream errors
    tokens: int = 300_000
    parallel: int = 16  # calls at once, for each lane
    input_is_request: bool = False  # each input counts against the request limits
    takes_token_ids: bool = False
    takes_empty: bool = True
    base64: Mapping[str, str] = field(default_factory=lambda: {"encoding_format": "base64"})  # fields that ask for it
    dimensions: str = "dimensions"
    task: str = "input_type"  # empty where the provider has no such field
    query: str = "query"  # this and `document` are the values of the task field
    document: str = "document"
    native_base: str = ""  # the base URL for calls with a task, if the OpenAI-compatible route takes none
    sizes_apart: bool = False  # a call's time grows with its size, so small requests get lanes of their own


_UNKNOWN = EmbeddingProfile()
_OPENAI = EmbeddingProfile(task="", takes_token_ids=True, takes_empty=False)
_NO_TASK = EmbeddingProfile(task="")

_PROFILES = {
    "openai": _OPENAI,
    "azure": _OPENAI,
    "gemini": EmbeddingProfile(inputs=100, base64={}, task="", takes_empty=False, input_is_request=True),
    "openrouter": EmbeddingProfile(takes_token_ids=True),
    "mistral": EmbeddingProfile(inputs=512, tokens=16_384, dimensions="output_dimension", task=""),
    "together": EmbeddingProfile(base64={}, task=""),
    "fireworks": _NO_TASK,
    "cohere": EmbeddingProfile(inputs=96, task="", takes_empty=False),
    "voyage": EmbeddingProfile(inputs=1000, tokens=120_000, dimensions="output_dimension", takes_empty=False),
    "jina": EmbeddingProfile(
        inputs=512,
        base64={"embedding_type": "base64"},
        task="task",
        query="retrieval.query",
        document="retrieval.passage",
    ),
    "nvidia": EmbeddingProfile(inputs=50, document="passage"),
    "ollama": _NO_TASK,
    "vllm": _NO_TASK,
    "llamacpp": _NO_TASK,
    "infinity": _NO_TASK,
    "tei": EmbeddingProfile(inputs=32, task="", takes_empty=False),
}
# One call at a time: the model uses every core, and waiting makes the next batch larger.
_IN_PROCESS = EmbeddingProfile(inputs=64, tokens=8192, parallel=1, base64={}, sizes_apart=True)

# The task field and its values on providers' native routes. litellm takes the same ones.
_GOOGLE_TASKS: dict[str, Any] = {"task": "task_type", "query": "RETRIEVAL_QUERY", "document": "RETRIEVAL_DOCUMENT"}
_COHERE_TASKS = {"task": "input_type", "query": "search_query", "document": "search_document"}
_NATIVE_TASKS = {
    "gemini": _GOOGLE_TASKS,
    "vertex_ai": _GOOGLE_TASKS,
    "cohere": _COHERE_TASKS,
    "bedrock": _COHERE_TASKS,
}
# The suffix of each OpenAI-compatible base URL. A base URL without it is taken to be a relay with no native routes.
_COMPATIBLE_ENDS = {"gemini": "/openai", "cohere": "/compatibility/v1"}

# At these providers, a name with one of these prefixes can only mean OpenAI's or Google's model of that name.
_PUBLIC_PROVIDERS = ("openai", "azure", "openrouter", "gemini", "vertex_ai")
_PUBLIC_NAMES = ("text-embedding-3-", "text-embedding-ada-", "gemini-embedding-")


@lru_cache(maxsize=256)
def embedding_profile(provider: str, wire: str, base: str) -> EmbeddingProfile:
    """Returns the provider's embedding profile, adjusted for the wire and the base URL in use."""
    if wire == "local":
        return _IN_PROCESS
    profile = _PROFILES.get(provider, _UNKNOWN)
    tasks: dict[str, Any] = _NATIVE_TASKS.get(provider, {})
    if wire == "litellm":  # litellm takes OpenAI's names for everything but the task
        return replace(profile, base64={}, dimensions="dimensions", **tasks)
    base, end = base.rstrip("/"), _COMPATIBLE_ENDS.get(provider)
    if wire == "gemini":
        return replace(_PROFILES["gemini"], native_base=base.removesuffix("/openai"), **_GOOGLE_TASKS)
    if end and base.endswith(end):
        return replace(profile, native_base=base.removesuffix(end), **tasks)
    return profile


def public_name(provider: str, model: str) -> str | None:
    """Returns the model's provider-independent name, or None unless it is certain to be a well-known model."""
    name = model.rpartition("/")[2].lower()
    return name if provider in _PUBLIC_PROVIDERS and name.startswith(_PUBLIC_NAMES) else None
