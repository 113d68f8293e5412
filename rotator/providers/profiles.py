"""What is known about each provider. Differences between providers belong here, as data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from rotator.model.request import CHAT, COMPLETIONS, EMBEDDINGS, MESSAGES, RESPONSES
from rotator.providers.rules import ChatRules, FieldEdits, RequestRules


@dataclass(frozen=True)
class Profile:
    """One provider's address, routes and habits."""

    base: str = ""
    also: tuple[str, ...] = ()  # other spellings of its name; litellm's comes first
    wire: Literal["openai", "anthropic", "litellm", "local"] = "openai"
    dialects: tuple[str, ...] = ()  # spoken natively, besides its wire's own
    base_path: str = ""  # added to a base URL that has no path
    litellm_strips: str = ""  # the end of the base URL that litellm must not be given
    key_header: str = ""  # in place of a Bearer token
    paths: Mapping[str, str] = field(default_factory=dict)  # routes that lie elsewhere, at its address or a mirror
    beside: Mapping[str, str] = field(default_factory=dict)  # routes that lie beside `/v1`, at any address
    key_check: str = "models"  # a free GET that needs a valid key; empty if there is none
    families: tuple[str, ...] = ()  # how its own models' names begin
    optional_in_names: str = ""  # a pattern for what may be added to a model's name, and leave it the same model
    ignores_case: bool = False  # in models' names
    lists_prices: bool = False
    lists_facts: bool = False  # such as each model's context
    lists_base_models: bool = False  # which are not the names that requests use
    free_variant: str = ""  # how the names of its free models end
    free_variants_limit: str = ""  # how an error names a limit that all of those share
    is_self_hosted: bool = False
    chats: bool = True
    has_free_tier: bool = False  # so a key may cost nothing, whatever its models' prices are
    day_zone: str = "UTC"
    reserved_tokens: int | None = None  # max_tokens counts on admission; this many if it is absent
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
_OLD_CAP = {"max_completion_tokens": "max_tokens"}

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
_IMITATION = RequestRules(stores_responses=False, imitates=True)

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
                FieldEdits(_OPENAI_ONLY | {"user", "stream_options"}, _OLD_CAP | {"seed": "random_seed"}),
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
            edits={CHAT: FieldEdits(rename=_OLD_CAP)},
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
            edits={CHAT: FieldEdits(rename=_OLD_CAP)},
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

CUSTOM = Profile(also=("custom_openai",), stream_usage=True)  # one that refuses the field is asked again without
# A server that the user declares to speak one of the fuller dialects is taken to have that dialect's hosted tools.
NATIVE_RULES = RequestRules(hosted_tools=_ALL_HOSTED_TOOLS)
# litellm is given chat, and fits it to the provider itself.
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
    name = name.lower()
    return _SPELLINGS.get(name, name)
