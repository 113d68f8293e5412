"""Recognises output, tool calls and the end in the replies and chunks of chat and of legacy completions."""

import re

from rotator.dialects import sse
from rotator.dialects.fields import as_count, as_dict, as_text, dicts_in
from rotator.dialects.form import Json
from rotator.dialects.inspector import IN_TEXT, Inspector
from rotator.errors import RotatorError

_REASONING = ("reasoning", "reasoning_content", "reasoning_details", "thinking_blocks")
_NOT_ANSWER = frozenset({"role", "index", "channel", "extra_content", "provider_specific_fields", *_REASONING})


class ChatInspector(Inspector):
    """Inspects chat replies. A reply has a list of choices, each with its own finish reason."""

    closing = sse.DONE
    call_mark = re.compile(rb'"tool_calls": ?\[\s*\{')

    def has_answer(self, event: Json) -> bool:
        return any(map(_has_answer, dicts_in(event.get("choices")))) or bool(event.get("promptFeedback"))

    def has_reasoning(self, event: Json) -> bool:
        messages = (as_dict(choice.get("delta") or choice.get("message")) for choice in dicts_in(event.get("choices")))
        return any(fields.get(name) for fields in messages for name in (*_REASONING, "content"))

    def text_of(self, event: Json) -> str:
        return as_text(_first_message(event).get("content"))

    def begins_call(self, event: Json) -> bool:
        return bool(_first_message(event).get("tool_calls"))

    def is_closing(self, event: bytes) -> bool:
        return event.rstrip().endswith(b"[DONE]")

    def finish_reasons(self, event: Json) -> list[str]:
        return [str(reason) for choice in dicts_in(event.get("choices")) if (reason := choice.get("finish_reason"))]

    def choices_asked(self, body: Json) -> int:
        prompts = body.get("prompt")
        is_batch = isinstance(prompts, list) and prompts and not isinstance(prompts[0], int)
        return (as_count(body.get("n")) or 1) * (len(body["prompt"]) if is_batch else 1)

    def choices_finished(self, event: Json) -> set[int]:
        return {
            as_count(choice.get("index")) for choice in dicts_in(event.get("choices")) if choice.get("finish_reason")
        }

    def error_event(self, error: RotatorError, first: Json, last: Json) -> bytes:
        return sse.encode(error.body())


class CompletionInspector(ChatInspector):
    """Inspects legacy completions, whose choices have `text` where chat's have `delta`."""

    delta_text = IN_TEXT


def _first_message(event: Json) -> Json:
    choices = dicts_in(event.get("choices"))
    return as_dict(choices[0].get("delta") or choices[0].get("message")) if choices else {}


def _has_answer(choice: Json) -> bool:
    if choice.get("text"):
        return True
    for name, value in as_dict(choice.get("delta") or choice.get("message")).items():
        if name == "content" and isinstance(value, list):  # Mistral sends a list of parts
            value = any(part.get("type") != "thinking" for part in dicts_in(value))
        elif isinstance(value, dict):  # some hosts fill unused fields with blanks
            value = any(value.values())
        if value and name not in _NOT_ANSWER:
            return True
    return False


def without_usage_chunk(block: bytes) -> bytes:
    """Returns a block of events without its usage chunk, for a client that did not ask for usage.

    That chunk has no choices, which makes some clients fail.
    """
    if (last_count := block.rfind(b'_tokens"')) < 0:
        return block
    start, end = block.rfind(b"\n\n", 0, last_count), block.index(b"\n\n", last_count) + 2
    start = start + 2 if start >= 0 else 0
    return block[:start] + block[end:] if sse.parse(block[start:end]).get("choices") == [] else block
