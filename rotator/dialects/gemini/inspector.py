"""Recognises output, tool calls and the end in Gemini replies and stream events."""

import re

from rotator.dialects import sse
from rotator.dialects.fields import as_count, as_dict, as_text, dicts_in
from rotator.dialects.form import Json
from rotator.dialects.gemini.write_reply import error_body
from rotator.dialects.inspector import IN_TEXT, Inspector
from rotator.errors import RotatorError


class GeminiInspector(Inspector):
    """Inspects Gemini replies. Each candidate has its own finish reason, and a blocked prompt has no candidates."""

    keep_alive = b"\n"  # Google's SDKs cannot parse SSE comments
    delta_text = IN_TEXT
    call_mark = re.compile(rb'"functionCall"')

    def has_answer(self, event: Json) -> bool:
        answer_parts = (part for part in _parts(event) if not part.get("thought"))
        return any(value for part in answer_parts for name, value in part.items() if name != "thoughtSignature")

    def has_reasoning(self, event: Json) -> bool:
        return any(part.get("text") for part in _parts(event))

    def text_of(self, event: Json) -> str:
        return "".join(as_text(part.get("text")) for part in _parts(event) if not part.get("thought"))

    def begins_call(self, event: Json) -> bool:
        return any("functionCall" in part for part in _parts(event))

    def finish_reasons(self, event: Json) -> list[str]:
        if as_dict(event.get("promptFeedback")).get("blockReason"):
            return ["SAFETY"]
        return [str(reason) for item in dicts_in(event.get("candidates")) if (reason := item.get("finishReason"))]

    def choices_asked(self, body: Json) -> int:
        config = as_dict(body.get("generationConfig") or body.get("generation_config"))
        return as_count(config.get("candidateCount") or config.get("candidate_count")) or 1

    def choices_finished(self, event: Json) -> set[int]:
        return {as_count(item.get("index")) for item in dicts_in(event.get("candidates")) if item.get("finishReason")}

    def error_event(self, error: RotatorError, first: Json, last: Json) -> bytes:
        return sse.encode(error_body(error))


def _parts(event: Json) -> list[Json]:
    contents = (as_dict(candidate.get("content")) for candidate in dicts_in(event.get("candidates")))
    return [part for content in contents for part in dicts_in(content.get("parts"))]
