"""What is known about each provider. Differences between providers belong here, as data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Embedding:
    inputs: int = 2048  # per call; a lower cap is learned from the rejection
    tokens: int = 300_000
    encoding: Mapping[str, str] = field(default_factory=lambda: {"encoding_format": "base64"})
    dimensions: str = "dimensions"
    task: str = "input_type"  # empty where the provider has no such field
    query: str = "query"
    document: str = "document"
    takes_token_ids: bool = False
    takes_empty: bool = True
    input_is_request: bool = False  # each input counts against the request limits
    parallel: int = 16


@dataclass(frozen=True)
class Profile:
    base: str = ""
    also: tuple[str, ...] = ()  # other spellings of its name; litellm's comes first
    wire: Literal["openai", "litellm", "local"] = "openai"
    dialects: tuple[str, ...] = ()  # spoken natively, besides chat
    base_path: str = ""  # added to a base URL that has no path
    litellm_strips: str = ""  # the end of the base URL that litellm must not be given
    key_header: str = ""  # in place of a Bearer token
    paths: Mapping[str, str] = field(default_factory=dict)  # routes that lie elsewhere than under `base`
    key_check: str = "models"  # a free GET that needs a valid key; empty if there is none
    families: tuple[str, ...] = ()  # how its own models' names begin
    day_zone: str = "UTC"
    reserved_tokens: int | None = None  # max_tokens counts on admission; this many if it is absent
    stream_usage: bool = False  # takes stream_options.include_usage
    loose_tool_calls: bool = False  # no index, the wrong finish reason, and signatures to send back
    drop_fields: frozenset[str] = frozenset()
    rename_fields: Mapping[str, str] = field(default_factory=dict)
    drop_message_fields: frozenset[str] = frozenset()
    tool_turn_defaults: Mapping[str, Any] = field(default_factory=dict)
    embedding: Embedding = Embedding()


_R = ("responses",)
_OPENAI_ONLY = frozenset({"store", "metadata", "safety_identifier", "prompt_cache_retention"})
_OPENAI_EMBEDDING = Embedding(task="", takes_token_ids=True, takes_empty=False)
_FLOATS: dict[str, str] = {}
_OWN_SERVER = Embedding(task="")

PROFILES = {
    "openai": Profile(
        "https://api.openai.com/v1",
        dialects=_R,
        families=("gpt-", "chatgpt-", "o1", "o3", "o4", "text-embedding-3", "text-embedding-ada"),
        stream_usage=True,
        embedding=_OPENAI_EMBEDDING,
    ),
    "azure": Profile(
        also=("azure", "azure_openai"),
        dialects=_R,
        base_path="/openai/v1",
        litellm_strips="/openai/v1",
        key_header="api-key",
        reserved_tokens=0,
        stream_usage=True,
        embedding=_OPENAI_EMBEDDING,
    ),
    "gemini": Profile(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        also=("gemini", "google"),
        litellm_strips="/openai",
        families=("gemini-",),
        day_zone="America/Los_Angeles",
        loose_tool_calls=True,
        drop_fields=_OPENAI_ONLY | {"prompt_cache_key"},
        embedding=Embedding(100, encoding=_FLOATS, task="", takes_empty=False, input_is_request=True),
    ),
    "anthropic": Profile(
        "https://api.anthropic.com/v1",
        wire="litellm",
        dialects=("messages",),
        base_path="/v1",
        litellm_strips="/v1",
        key_header="x-api-key",
        paths={"models": "models?limit=1000"},
        families=("claude-",),
        stream_usage=True,
    ),
    "openrouter": Profile(
        "https://openrouter.ai/api/v1", dialects=_R, key_check="key", embedding=Embedding(takes_token_ids=True)
    ),
    "groq": Profile("https://api.groq.com/openai/v1", reserved_tokens=0),
    "mistral": Profile(
        "https://api.mistral.ai/v1",
        families=("mistral-", "codestral-", "ministral-", "magistral-", "devstral-"),
        drop_fields=_OPENAI_ONLY | {"user", "stream_options", "prompt_cache_key"},
        rename_fields={"max_completion_tokens": "max_tokens", "seed": "random_seed"},
        drop_message_fields=frozenset({"reasoning_content", "reasoning", "thinking_blocks"}),
        embedding=Embedding(512, 16_384, dimensions="output_dimension", task=""),
    ),
    "deepseek": Profile(
        "https://api.deepseek.com",
        families=("deepseek-",),
        stream_usage=True,
        tool_turn_defaults={"reasoning_content": ""},
    ),
    "together": Profile(
        "https://api.together.xyz/v1", ("together_ai", "togetherai"), embedding=Embedding(encoding=_FLOATS, task="")
    ),
    "fireworks": Profile("https://api.fireworks.ai/inference/v1", ("fireworks_ai",), embedding=Embedding(task="")),
    "cerebras": Profile("https://api.cerebras.ai/v1", reserved_tokens=16_384, stream_usage=True),
    "xai": Profile("https://api.x.ai/v1", dialects=_R, key_check="api-key", families=("grok-",)),
    "cohere": Profile(
        "https://api.cohere.ai/compatibility/v1",
        also=("cohere", "co"),
        paths={"models": "/v1/models", "rerank": "/v2/rerank"},
        families=("command-",),
        embedding=Embedding(96, task="", takes_empty=False),
    ),
    "voyage": Profile(
        "https://api.voyageai.com/v1",
        key_check="",
        families=("voyage-",),
        drop_fields=frozenset({"user"}),
        rename_fields={"top_n": "top_k"},
        embedding=Embedding(1000, 120_000, dimensions="output_dimension", takes_empty=False),
    ),
    "jina": Profile(
        "https://api.jina.ai/v1",
        also=("jina_ai",),
        key_check="",
        families=("jina-",),
        embedding=Embedding(
            512,
            encoding={"embedding_type": "base64"},
            task="task",
            query="retrieval.query",
            document="retrieval.passage",
        ),
    ),
    "nvidia": Profile(
        "https://integrate.api.nvidia.com/v1",
        ("nvidia_nim",),
        key_check="",
        embedding=Embedding(50, document="passage"),
    ),
    "huggingface": Profile(
        "https://router.huggingface.co/v1",
        also=("huggingface", "hf"),
        dialects=_R,
        paths={"whoami": "https://huggingface.co/api/whoami-v2"},
        key_check="whoami",
    ),
    "ollama": Profile(
        "http://localhost:11434/v1",
        ("custom_openai",),
        dialects=_R,
        base_path="/v1",
        stream_usage=True,
        embedding=_OWN_SERVER,
    ),
    "vllm": Profile(also=("hosted_vllm",), base_path="/v1", stream_usage=True, embedding=_OWN_SERVER),
    "llamacpp": Profile(also=("custom_openai", "llama_cpp"), base_path="/v1", key_check="", embedding=_OWN_SERVER),
    "tei": Profile(
        also=("custom_openai",), base_path="/v1", key_check="", embedding=Embedding(32, task="", takes_empty=False)
    ),
    "infinity": Profile(embedding=_OWN_SERVER),
    # One call at a time: the model uses every core, and waiting makes the next batch larger.
    "local": Profile(wire="local", key_check="", embedding=Embedding(64, 8192, task="", parallel=1)),
}

CUSTOM = Profile(also=("custom_openai",))

_SPELLINGS = {other: name for name, profile in PROFILES.items() for other in profile.also if other != "custom_openai"}


def canonical(name: str) -> str:
    name = name.lower()
    return _SPELLINGS.get(name, name)
