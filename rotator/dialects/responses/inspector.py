"""Progress in responses."""

from rotator.dialects import sse
from rotator.dialects.fields import as_count, as_dict, dicts_in
from rotator.dialects.form import Json
from rotator.dialects.inspector import Inspector
from rotator.dialects.responses.write_reply import failure
from rotator.errors import RotatorError


class ResponsesInspector(Inspector):
    """A response has items and a status, and a stream ends with the whole response."""

    pending = ("queued", "in_progress")

    def says(self, event: Json) -> bool:
        if event.get("delta"):
            return "reasoning" not in str(event.get("type"))
        items = [*dicts_in((as_dict(event.get("response")) or event).get("output")), as_dict(event.get("item"))]
        if any(item.get("type") not in (None, "message", "reasoning") for item in items):
            return True
        parts = (part for item in items if item.get("type") == "message" for part in dicts_in(item.get("content")))
        return any(part.get("text") or part.get("refusal") for part in parts)

    def thinks(self, event: Json) -> bool:
        return bool(event.get("delta") or event.get("output"))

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
