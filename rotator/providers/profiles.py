"""Holds a profile for each built-in provider. Differences between providers belong here, as data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from rotator.model.request import CHAT, COMPLETIONS, EMBEDDINGS, MESSAGES, RESPONSES
from rotator.providers.rules import ChatRules, FieldEdits, RequestRules


@dataclass(frozen=True)
class Profile:
    """One provider's default base URL, routes and quirks."""

    base: str = ""
    also: tuple[str, ...] = ()  # other spellings of its name; litellm's comes first
    wire: Literal["openai", "anthropic", "litellm", "local"] = "openai"
    dialects: tuple[str, ...] = ()  # the dialects that it speaks natively, besides that of its wire
    base_path: str = ""  # added to a base URL that has no path
    litellm_strips: str = ""  # a suffix to strip from the base URL before litellm gets it
    key_header: str = ""  # the header that carries the key, if it is not sent as a Bearer token
    # Non-standard paths, by route. They apply only at the default base URL, or at a relay that mirrors its paths.
    paths: Mapping[str, str] = field(default_factory=dict)
    beside: Mapping[str, str] = field(default_factory=dict)  # paths outside `/v1`, by route; they apply at any base URL
    key_check: str = "models"  # a free GET that needs a valid key; empty if there is none
    families: tuple[str, ...] = ()  # the prefixes of its own models' names
    optional_in_names: str = ""  # a regex for the parts of a model's name that do not change which model it is
    ignores_case: bool = False  # in models' names
    lists_prices: bool = False  # its model list gives prices
    lists_facts: bool = False  # its model list gives facts, such as context windows
    lists_base_models: bool = False  # its model list has base models, and not the deployment names that requests use
    free_variant: str = ""  # the suffix of its free models' names
    free_variants_limit: str = ""  # the text in an error that marks a limit shared by all its free models
    is_self_hosted: bool = False
    chats: bool = True
    has_free_tier: bool = False  # so a key may cost nothing, whatever its models' prices are
    day_zone: str = "UTC"  # the time zone in which its daily quotas reset
    # If set, the provider counts max_tokens against its limits up front, or this many if the request has no max_tokens.
    reserved_tokens: int | None = None
    stream_usage: bool = False  # takes stream_options.include_usage
    ollama_routes: bool = False  # chat and completions go to /api/chat and /api/generate
    rerank_texts: bool = False  # its rerank takes `texts` in place of `documents`
    rules: RequestRules = field(default_factory=RequestRules)

    def is_free_variant(self, model: str) -> bool:
        return bool(self.free_variant) and model.endswith(self.free_variant)


_RESPONSES = ("responses",)
_BOTH = ("responses", "messages")
_IMAGES = frozenset({"image"})
_OPENAI_ONLY = frozenset({"store", "metadata", "safety_identifier", "verbosity"})
_TURN_FIELDS = frozenset({"role", "content", "tool_calls", "tool_call_id"})
_RENAME_TO_MAX_TOKENS = {"max_completion_tokens": "max_tokens"}

_OPENAI_RULES = RequestRules(
    ChatRules(
        media=frozenset({"image", "audio", "document"}),
        call_ids=r".{1,40}",
        opaque_reasoning=False,
        late_system=True,
        renames_cap=True,
    ),
    hosted_tools=frozenset({"web_search", "code_execution"}),
    own_fields=frozenset({"moderation", "prompt_cache_retention"}),
    reasons_on_responses=True,
)
_ALL_HOSTED_TOOLS = frozenset({"web_search", "web_fetch", "code_execution"})
# Groq and Cerebras refuse any field of a message that they do not know.
_STRICT_CHAT = ChatRules(
    media=_IMAGES,
    turn_fields=_TURN_FIELDS | {"name", "reasoning", "function_call"},
    reasoning_field="reasoning",
    opaque_reasoning=False,
)
_IMITATION = RequestRules(stores_responses=False, emulates_dialects=True)

PROFILES = {
    "openai": Profile(
        "https://api.openai.com/v1",
        dialects=_RESPONSES,
        families=("gpt-", "chatgpt-", "o1", "o3", "o4", "text-embedding-3", "text-embedding-ada"),
        stream_usage=True,
        rules=_OPENAI_RULES,
    ),
    "azure": Profile(
        also=("azure", "azure_openai"),
        dialects=_RESPONSES,
        base_path="/openai/v1",
        litellm_strips="/openai/v1",
        key_header="api-key",
        lists_base_models=True,
        ignores_case=True,
        reserved_tokens=0,
        stream_usage=True,
        # A deployment's name does not tell its model, and every model takes the newer name.
        rules=replace(_OPENAI_RULES, edits={CHAT: FieldEdits(rename={"max_tokens": "max_completion_tokens"})}),
    ),
    "gemini": Profile(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        also=("gemini", "google"),
        dialects=("gemini",),
        litellm_strips="/openai",
        families=("gemini-",),
        optional_in_names="^(models/)+",
        day_zone="America/Los_Angeles",
        lists_facts=True,
        stream_usage=True,
        rules=RequestRules(
            ChatRules(opaque_reasoning=False, signatures="extra_content"),
            {CHAT: FieldEdits(_OPENAI_ONLY | {"prompt_cache_key", "frequency_penalty", "logit_bias"})},
            hosted_tools=_ALL_HOSTED_TOOLS,
        ),
        has_free_tier=True,
    ),
    "anthropic": Profile(
        "https://api.anthropic.com/v1",
        wire="anthropic",
        dialects=("messages",),
        base_path="/v1",
        litellm_strips="/v1",
        key_header="x-api-key",
        paths={"models": "models?limit=1000"},
        families=("claude-",),
        lists_facts=True,
        stream_usage=True,
        rules=RequestRules(hosted_tools=_ALL_HOSTED_TOOLS, signs_thinking=True),
    ),
    "openrouter": Profile(
        "https://openrouter.ai/api/v1",
        dialects=_RESPONSES,
        key_check="key",
        optional_in_names=":(nitro|floor|exacto|online)",
        ignores_case=True,
        lists_prices=True,
        lists_facts=True,
        free_variant=":free",
        free_variants_limit="free-models-per-",
        rules=RequestRules(
            ChatRules(fetches_documents=True, cache_markers=True, web_search=True),
            hosted_tools=frozenset({"web_search"}),
            own_fields=frozenset({"provider", "models", "route", "preset", "plugins", "transforms"}),
            stores_responses=False,
        ),
    ),
    "groq": Profile(
        "https://api.groq.com/openai/v1",
        dialects=_RESPONSES,
        lists_facts=True,
        reserved_tokens=0,
        rules=replace(
            _IMITATION,
            chat=_STRICT_CHAT,
            edits={
                CHAT: FieldEdits(frozenset({"prompt_cache_key", "safety_identifier", "verbosity"})),
                RESPONSES: FieldEdits(frozenset({"include", "prompt_cache_key", "safety_identifier", "truncation"})),
            },
        ),
        has_free_tier=True,
    ),
    "mistral": Profile(
        "https://api.mistral.ai/v1",
        dialects=_RESPONSES,
        families=("mistral-", "codestral-", "ministral-", "magistral-", "devstral-"),
        lists_facts=True,
        rules=replace(
            _IMITATION,
            chat=ChatRules(
                media=frozenset({"image", "audio", "document"}),
                document_part="document_url",
                fetches_documents=True,
                call_ids=r"[A-Za-z0-9]{9}",
                turn_fields=_TURN_FIELDS | {"prefix"},
                developer_role=False,
                fixed_order=True,
            ),
            edits=dict.fromkeys(
                (CHAT, COMPLETIONS, EMBEDDINGS),
                FieldEdits(_OPENAI_ONLY | {"user", "stream_options"}, _RENAME_TO_MAX_TOKENS | {"seed": "random_seed"}),
            ),
        ),
        has_free_tier=True,
    ),
    "deepseek": Profile(
        "https://api.deepseek.com",
        dialects=_BOTH,
        beside={MESSAGES: "anthropic/v1/messages"},
        families=("deepseek-",),
        stream_usage=True,
        rules=replace(
            _IMITATION,
            chat=ChatRules(
                media=_IMAGES,
                reasoning_field="reasoning_content",
                needs_reasoning=True,
                json_schema=False,
                opaque_reasoning=False,
                developer_role=False,
            ),
            edits={CHAT: FieldEdits(rename=_RENAME_TO_MAX_TOKENS)},
        ),
    ),
    "together": Profile(
        "https://api.together.xyz/v1", ("together_ai", "togetherai"), lists_prices=True, lists_facts=True
    ),
    "fireworks": Profile(
        "https://api.fireworks.ai/inference/v1",
        ("fireworks_ai",),
        dialects=("messages",),
        rules=_IMITATION,
    ),
    "cerebras": Profile(
        "https://api.cerebras.ai/v1",
        reserved_tokens=16_384,
        stream_usage=True,
        rules=RequestRules(_STRICT_CHAT, {CHAT: FieldEdits(_OPENAI_ONLY | {"prompt_cache_key"})}),
        has_free_tier=True,
    ),
    "xai": Profile(
        "https://api.x.ai/v1",
        dialects=_RESPONSES,
        key_check="api-key",
        families=("grok-",),
        stream_usage=True,
        rules=RequestRules(
            ChatRules(media=_IMAGES, opaque_reasoning=False), hosted_tools=frozenset({"web_search", "code_execution"})
        ),
    ),
    "cohere": Profile(
        "https://api.cohere.ai/compatibility/v1",
        also=("cohere", "co"),
        paths={"models": "/v1/models?page_size=1000", "rerank": "/v2/rerank"},
        families=("command-",),
        lists_facts=True,
        rules=RequestRules(
            ChatRules(media=_IMAGES, opaque_reasoning=False),
            {CHAT: FieldEdits(_OPENAI_ONLY | {"parallel_tool_calls", "prompt_cache_key", "logit_bias"})},
        ),
        has_free_tier=True,
    ),
    "voyage": Profile(
        "https://api.voyageai.com/v1",
        key_check="",
        families=("voyage-",),
        chats=False,
        rules=RequestRules(
            edits=dict.fromkeys((EMBEDDINGS, "rerank"), FieldEdits(frozenset({"user"}), {"top_n": "top_k"}))
        ),
    ),
    "jina": Profile(
        "https://api.jina.ai/v1",
        also=("jina_ai",),
        key_check="",
        families=("jina-",),
        chats=False,
    ),
    "nvidia": Profile(
        "https://integrate.api.nvidia.com/v1",
        ("nvidia_nim",),
        key_check="",
        has_free_tier=True,
    ),
    "chutes": Profile("https://llm.chutes.ai/v1", ("custom_openai",), key_check="", stream_usage=True),
    "nanogpt": Profile("https://nano-gpt.com/api/v1", ("custom_openai",), key_check="", stream_usage=True),
    "huggingface": Profile(
        "https://router.huggingface.co/v1",
        also=("huggingface", "hf"),
        dialects=_BOTH,
        paths={"whoami": "https://huggingface.co/api/whoami-v2"},
        key_check="whoami",
        rules=_IMITATION,
    ),
    "ollama": Profile(
        "http://localhost:11434/v1",
        ("custom_openai",),
        base_path="/v1",
        stream_usage=True,
        ollama_routes=True,
        is_self_hosted=True,
        optional_in_names=":latest$",
        ignores_case=True,
        rules=replace(
            _IMITATION,
            chat=ChatRules(media=_IMAGES, reasoning_field="reasoning"),
            edits={CHAT: FieldEdits(rename=_RENAME_TO_MAX_TOKENS)},
        ),
    ),
    "vllm": Profile(also=("hosted_vllm",), base_path="/v1", stream_usage=True, is_self_hosted=True, lists_facts=True),
    "llamacpp": Profile(
        also=("custom_openai", "llama_cpp"),
        base_path="/v1",
        key_check="",
        is_self_hosted=True,
        rules=RequestRules(ChatRules(named_tools=False)),
    ),
    "tei": Profile(
        also=("custom_openai",),
        base_path="/v1",
        beside={"rerank": "rerank"},
        key_check="",
        rerank_texts=True,
        chats=False,
    ),
    "infinity": Profile(chats=False),
    "local": Profile(wire="local", key_check=""),
}

# The profile of a server that the user defines. If it rejects stream_options, the call is retried without that field.
CUSTOM = Profile(also=("custom_openai",), stream_usage=True)
# A user-defined server whose wire is Anthropic, Gemini or Responses is assumed to have that dialect's hosted tools.
NATIVE_RULES = RequestRules(hosted_tools=_ALL_HOSTED_TOOLS)
# litellm is given a chat request, and adapts it to the provider itself.
LITELLM_RULES = RequestRules(
    ChatRules(fetches_documents=True, cache_markers=True, signatures="provider_specific_fields"),
    own_fields=frozenset({"guardrailConfig"}),
)
_GENERATION = """stream stream_options temperature top_p max_tokens n stop seed presence_penalty frequency_penalty
    logit_bias logprobs user"""
_CHAT = """messages max_completion_tokens top_logprobs top_k response_format tools tool_choice parallel_tool_calls
    functions function_call reasoning_effort thinking modalities audio prediction verbosity service_tier
    web_search_options safety_settings guardrailConfig"""
# The only fields that litellm is given: it takes hundreds more, and some of them choose where the key is sent.
LITELLM_FIELDS = {
    CHAT: frozenset(f"{_GENERATION} {_CHAT}".split()),
    COMPLETIONS: frozenset(f"{_GENERATION} prompt suffix echo".split()),
    EMBEDDINGS: frozenset({"input", "dimensions", "input_type", "task_type", "user"}),
}

_SPELLINGS = {other: name for name, profile in PROFILES.items() for other in profile.also if other != "custom_openai"}


def canonical(name: str) -> str:
    """Returns our name for a provider, given any of its spellings. An unknown name is only lower-cased."""
    name = name.lower()
    return _SPELLINGS.get(name, name)
