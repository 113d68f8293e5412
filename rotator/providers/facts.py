"""Defines a model's limits and capabilities, and reads them from the table that litellm ships.

A model that is not in the table is assumed to be capable of anything.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rotator.providers.bundled import model_row

COMMON_EFFORTS = frozenset({"low", "medium", "high"})
_RARER_EFFORTS = ("none", "minimal", "xhigh", "max")
_INPUT_FLAGS = {
    "image": "supports_vision",
    "audio": "supports_audio_input",
    "video": "supports_video_input",
    "file": "supports_pdf_input",
}
_MODALITY_FACTS = {"image": "images", "audio": "audio", "video": "video", "file": "files"}
_OUTPUTS = {
    **dict.fromkeys(("chat", "responses", "completion", "audio_transcription"), ("text",)),
    "embedding": ("embedding",),
    "image_generation": ("image",),
    "audio_speech": ("audio",),
}


@dataclass(frozen=True, slots=True)
class ModelFacts:
    """One model's limits and abilities. Zero and None mean that nothing is known."""

    context: int = 0  # input tokens
    output: int = 0
    images: bool | None = None
    audio: bool | None = None
    video: bool | None = None
    files: bool | None = None
    tools: bool | None = None
    schemas: bool | None = None  # can constrain its answer to a JSON schema
    chats: bool | None = None
    reasons: bool | None = None
    efforts: frozenset[str] = COMMON_EFFORTS
    adaptive_thinking: bool | None = None  # this and the next three tell Claude's generations apart
    thinking_budget: bool = True
    takes_effort: bool = True
    late_system: bool = True  # takes a system message in mid-conversation
    developer_role: bool = True  # not in the table; learned only from upstream errors
    always_thinks: bool = False
    between_tools: bool = False  # takes the thinking type "between_tools", its closest to disabled
    forced_tools: bool = True  # can be made to call a tool
    # The next three are not in the table, and are learned only from upstream errors.
    named_tools: bool = True  # can be made to call one particular tool
    unpaired_calls: bool = True  # takes a history with a tool call that has no result, or the reverse
    loose_turns: bool = True  # takes turns in any order
    sampling: bool = True  # takes temperature, top_p and top_k
    output_schema: bool = True
    responses_only: bool = False
    inputs: tuple[str, ...] = ()  # this and `outputs` are modalities
    outputs: tuple[str, ...] = ()
    retires: str = ""  # an ISO date, which may have passed

    def input_modalities(self) -> list[str]:
        """Returns `inputs`, corrected by the flags for images, audio, video and files."""
        stated = {modality: getattr(self, fact) for modality, fact in _MODALITY_FACTS.items()}
        usual = [modality for modality in self.inputs if stated.get(modality) is not False]
        media = [modality for modality, is_taken in stated.items() if is_taken]
        return list(dict.fromkeys([*(usual or ["text"] * bool(media)), *media]))


UNKNOWN = ModelFacts()


@lru_cache(maxsize=4096)
def model_facts(provider: str, model: str) -> ModelFacts:
    """Returns the bundled table's facts for a model, or UNKNOWN. It may read a file.

    `provider` is litellm's name for the provider, or "" if it has none.
    """
    row = model_row(provider, model) if provider else None
    return _facts_from(row) if row else UNKNOWN


def facts_of_inputs(modalities: Sequence[object]) -> dict[str, Any]:
    """Returns the ModelFacts fields that follow from a complete list of a model's input modalities."""
    inputs = tuple(name for name in ("text", *_MODALITY_FACTS) if name in modalities)
    return {"inputs": inputs} | {fact: modality in inputs for modality, fact in _MODALITY_FACTS.items()}


def _facts_from(row: dict[str, Any]) -> ModelFacts:
    """Converts a row of the table to ModelFacts.

    The table mostly omits a capability that a model lacks. An omission is read as False only in a row that lists
    capabilities, and otherwise as unknown.
    """
    described = "supports_function_calling" in row

    def ability(name: str) -> bool | None:
        return bool(row.get(name)) if described or name in row else None

    def tokens(name: str) -> int:
        return row[name] if isinstance(row.get(name), int) else 0

    rarer = {effort for effort in _RARER_EFFORTS if row.get(f"supports_{effort}_reasoning_effort")}
    is_claude = row.get("litellm_provider") == "anthropic"
    adaptive = bool(row.get("supports_adaptive_thinking")) if is_claude else None
    # OpenAI's models take no temperature while they reason.
    openais = row.get("litellm_provider") in ("openai", "azure")
    reasons_unasked = row.get("supports_reasoning") and row.get("default_reasoning_effort") != "none"
    return ModelFacts(
        context=tokens("max_input_tokens"),
        output=tokens("max_output_tokens"),
        images="image" in row.get("supported_modalities", ()) or ability("supports_vision"),
        audio=ability("supports_audio_input") if openais else None,  # other providers' rows often omit it
        files=row.get("supports_pdf_input") or (False if ability("supports_vision") is False else None),
        schemas=row.get("supports_response_schema"),
        chats=row.get("mode") in ("chat", "responses"),
        tools=ability("supports_function_calling"),
        reasons=ability("supports_reasoning"),
        efforts=frozenset(row.get("reasoning_effort_levels") or COMMON_EFFORTS | rarer),
        adaptive_thinking=adaptive,
        thinking_budget=not adaptive or bool(row.get("supports_legacy_thinking")),
        takes_effort=not is_claude or bool(row.get("supports_output_config")),
        late_system=not is_claude or bool(row.get("supports_mid_conversation_system")),
        always_thinks=bool(row.get("thinking_always_on")),
        between_tools=bool(row.get("supports_between_tools_thinking")),
        forced_tools=row.get("supports_forced_tool_use") is not False,
        sampling=row.get("supports_sampling_params") is not False and not (openais and reasons_unasked),
        output_schema=not is_claude or bool(row.get("supports_native_structured_output")),
        responses_only=row.get("mode") == "responses",
        inputs=_inputs(row),
        outputs=tuple(row.get("supported_output_modalities") or _OUTPUTS.get(row.get("mode", ""), ())),
        retires=row.get("deprecation_date") or "",
    )


def _inputs(row: dict[str, Any]) -> tuple[str, ...]:
    usual = ["audio" if row.get("mode") == "audio_transcription" else "text"]
    flagged = [modality for modality, flag in _INPUT_FLAGS.items() if row.get(flag)]
    return tuple(dict.fromkeys([*row.get("supported_modalities", usual), *flagged]))
