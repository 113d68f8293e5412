"""Classifies the stop reasons of all providers. A reason that is not listed is a failure, never a clean stop."""

from typing import Literal

Outcome = Literal["stop", "tool_calls", "length", "filtered", "failed"]

_REASONS: dict[Outcome, str] = {
    "stop": "stop end_turn stop_sequence stop_sequences eos eos_token end complete completed finished",
    "tool_calls": "tool_calls tool_call tool_use function_call",
    # The answer is sound as far as it goes. Some of these can be resumed, but only in the provider's own dialect.
    "length": """length max_tokens max_output_tokens model_length token_limit model_context_window_exceeded
        pause_turn server_timeout compaction continuation max_messages steered reasoning_deadline_exceeded
        incomplete""",
    "filtered": """content_filter content_filtered guardrail_intervened refusal sensitive error_toxic safety
        recitation language blocklist prohibited_content spii model_armor escalation image_safety
        image_prohibited_content image_recitation""",
    "failed": """error failed cancelled abort network_error insufficient_system_resource schema_enforcement_failed
        malformed_function_call malformed_response malformed_model_output malformed_tool_use unexpected_tool_call
        too_many_tool_calls missing_thought_signature no_image image_other other pup_limited_disabled
        finish_reason_unspecified queued in_progress""",
}
OUTCOMES = {reason: outcome for outcome, reasons in _REASONS.items() for reason in reasons.split()}


def outcome_of(reason: str) -> Outcome:
    """Classifies a stop reason of any dialect. Gemini's chat route adds a word, as in "content_filter: OTHER"."""
    return OUTCOMES.get(reason.partition(":")[0].lower(), "failed")
