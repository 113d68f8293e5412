"""Recognises output, tool calls and the end in Messages replies and stream events."""

import re

from rotator.dialects import sse
from rotator.dialects.fields import as_dict, as_text, dicts_in
from rotator.dialects.form import Json
from rotator.dialects.inspector import Inspector
from rotator.dialects.messages.write_reply import error_body
from rotator.errors import RotatorError


class MessagesInspector(Inspector):
    """Inspects Messages replies. A reply has blocks and one stop reason, and a stream ends with `message_stop`."""

    closing = sse.encode({"type": "message_stop"}, named=True)
    call_mark = re.compile(rb'"tool_use"')

    def has_answer(self, event: Json) -> bool:
        blocks = [*dicts_in(event.get("content")), as_dict(event.get("content_block"))]
        if any(block.get("type") not in (None, "text", "thinking", "redacted_thinking") for block in blocks):
            return True
        return any(block.get("text") for block in (*blocks, as_dict(event.get("delta"))))

    def has_reasoning(self, event: Json) -> bool:
        blocks = (*dicts_in(event.get("content")), as_dict(event.get("content_block")), as_dict(event.get("delta")))
        return any(block.get("thinking") or block.get("signature") or block.get("data") for block in blocks)

    def text_of(self, event: Json) -> str:
        blocks = (*dicts_in(event.get("content")), as_dict(event.get("content_block")), as_dict(event.get("delta")))
        return "".join(as_text(block.get("text")) for block in blocks)

    def begins_call(self, event: Json) -> bool:
        return as_dict(event.get("content_block")).get("type") == "tool_use"

    def is_closing(self, event: bytes) -> bool:
        return b"message_stop" in event and sse.parse(event).get("type") == "message_stop"

    def finish_reasons(self, event: Json) -> list[str]:
        reason = event.get("stop_reason") or as_dict(event.get("delta")).get("stop_reason")
        return [str(reason)] if reason else []

    def is_end(self, event: Json) -> bool:
        return event.get("type") == "message_stop" or super().is_end(event)

    def error_event(self, error: RotatorError, first: Json, last: Json) -> bytes:
        return sse.encode(error_body(error), named=True)
