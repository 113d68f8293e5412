"""Recognises output, tool calls and the end in Responses replies and stream events."""

import re

from rotator.dialects import sse
from rotator.dialects.fields import as_count, as_dict, as_text, dicts_in
from rotator.dialects.form import Json
from rotator.dialects.inspector import Inspector
from rotator.dialects.responses.write_reply import failure
from rotator.errors import RotatorError


class ResponsesInspector(Inspector):
    """Inspects responses. A response has items and a status, and a stream's last event repeats all of it."""

    pending = ("queued", "in_progress")
    call_mark = re.compile(rb'"type": ?"(?:function|custom_tool)_call"')

    def has_answer(self, event: Json) -> bool:
        if event.get("delta"):
            return "reasoning" not in str(event.get("type"))
        items = [*dicts_in((as_dict(event.get("response")) or event).get("output")), as_dict(event.get("item"))]
        if any(item.get("type") not in (None, "message", "reasoning") for item in items):
            return True
        parts = (part for item in items if item.get("type") == "message" for part in dicts_in(item.get("content")))
        return any(part.get("text") or part.get("refusal") for part in parts)

    def has_reasoning(self, event: Json) -> bool:
        return bool(event.get("delta") or event.get("output"))

    def text_of(self, event: Json) -> str:
        if "type" in event:
            return as_text(event.get("delta")) if event["type"] == "response.output_text.delta" else ""
        messages = (item for item in dicts_in(event.get("output")) if item.get("type") == "message")
        return "".join(as_text(part.get("text")) for item in messages for part in dicts_in(item.get("content")))

    def begins_call(self, event: Json) -> bool:
        return as_dict(event.get("item")).get("type") in ("function_call", "custom_tool_call")

    def is_closing(self, event: bytes) -> bool:
        return b'"response":' in event and self.is_end(sse.parse(event))

    def finish_reasons(self, event: Json) -> list[str]:
        if "type" in event and not self.is_end(event):
            return []
        response = as_dict(event.get("response")) or event
        reason = as_dict(response.get("incomplete_details")).get("reason") or response.get("status")
        return [str(reason)] if reason else []

    def is_end(self, event: Json) -> bool:
        return event.get("type") in ("response.completed", "response.incomplete")

    def error_event(self, error: RotatorError, first: Json, last: Json) -> bytes:
        blank = {"id": "resp_failed", "object": "response", "created_at": 0, "output": []}
        response, number = blank | as_dict(first.get("response")), as_count(last.get("sequence_number")) + 1
        events = [{"type": "response.failed", "sequence_number": number, "response": response | failure(error)}]
        if not first:  # the SDKs' helpers refuse a stream that does not begin with response.created
            begun = response | {"status": "in_progress"}
            events.insert(0, {"type": "response.created", "sequence_number": 0, "response": begun})
        return b"".join(sse.encode(event, named=True) for event in events)
