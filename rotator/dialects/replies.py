"""What counts as output, an end, an error and usage in each API's replies and streams."""

from typing import Any

from rotator.dialects import sse
from rotator.dialects.fields import as_count, as_dict, dicts_in
from rotator.errors import RotatorError
from rotator.model.request import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from rotator.model.usage import Usage

Event = dict[str, Any]

_NOT_OUTPUT = frozenset({"role", "index"})
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


def is_error(event: Event) -> bool:
    return bool(
        event.get("error")
        or event.get("type") in ("error", "response.failed")
        or event.get("object") == "error"
        or as_dict(event.get("x_groq")).get("error")
        or any(
            choice.get("error") or choice.get("finish_reason") == "error" for choice in dicts_in(event.get("choices"))
        )
    )


def split_at_error(block: bytes) -> tuple[bytes, bytes]:
    """The events before the first error event, and that event's data."""
    if b'error"' in block:
        events = sse.events(block)
        for position, event in enumerate(events):
            if b'error"' in event and is_error(sse.parse(event)):
                return b"".join(events[:position]), sse.payload(event)
    return block, b""


def usage_in(event: Event) -> Usage | None:
    usage = event.get("usage")
    if not usage:
        holder = event.get("message") or event.get("response") or event.get("x_groq")
        usage = holder.get("usage") if isinstance(holder, dict) else None
    if not usage or not isinstance(usage, dict):
        return None
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    cached = as_count(details.get("cached_tokens")) if isinstance(details, dict) else 0
    if "prompt_tokens" in usage:
        prompt = as_count(usage["prompt_tokens"])
        # Gemini's thinking shows only in the total.
        return Usage(
            prompt, max(as_count(usage.get("completion_tokens")), as_count(usage.get("total_tokens")) - prompt), cached
        )
    if "input_tokens" not in usage and "output_tokens" not in usage:
        return Usage(as_count(usage.get("total_tokens")))
    read, written = as_count(usage.get("cache_read_input_tokens")), as_count(usage.get("cache_creation_input_tokens"))
    return Usage(
        as_count(usage.get("input_tokens")) + read + written, as_count(usage.get("output_tokens")), cached + read
    )


class Dialect:
    """OpenAI's chat and legacy completions."""

    closing = sse.DONE

    def is_answer(self, reply: Event) -> bool:
        """A stated safety block or length stop is an answer, however empty."""
        choices = reply.get("choices")
        return (isinstance(choices, list) and any(map(_has_output, choices))) or bool(reply.get("promptFeedback"))

    def is_output(self, event: Event) -> bool:
        return self.is_answer(event)

    def is_end(self, event: Event) -> bool:
        return any(choice.get("finish_reason") for choice in dicts_in(event.get("choices")))

    def error_body(self, error: RotatorError) -> Event:
        return error.body()

    def error_event(self, error: RotatorError, first: Event, last: Event) -> bytes:
        return sse.encode(error.body())


def _has_output(choice: Any) -> bool:
    if not isinstance(choice, dict):
        return False
    if choice.get("finish_reason") or choice.get("text"):
        return True
    said = as_dict(choice.get("delta") or choice.get("message"))
    return any(value for name, value in said.items() if name not in _NOT_OUTPUT)


class Messages(Dialect):
    closing = b""

    def is_answer(self, reply: Event) -> bool:
        return bool(reply.get("content") or reply.get("stop_reason"))

    def is_output(self, event: Event) -> bool:
        if event.get("type") == "content_block_delta":
            return any(value for name, value in as_dict(event.get("delta")).items() if name != "type")
        block = as_dict(event.get("content_block")).get("type")
        return block not in (None, "text", "thinking") or event.get("type") in ("message_delta", "message_stop")

    def is_end(self, event: Event) -> bool:
        return event.get("type") == "message_stop"

    def error_body(self, error: RotatorError) -> Event:
        kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)}}

    def error_event(self, error: RotatorError, first: Event, last: Event) -> bytes:
        return sse.encode(self.error_body(error), named=True)


class Responses(Dialect):
    closing = b""

    def is_answer(self, reply: Event) -> bool:
        return bool(reply.get("output")) or reply.get("status") in ("completed", "incomplete", "queued", "in_progress")

    def is_output(self, event: Event) -> bool:
        item = as_dict(event.get("item")).get("type")
        return bool(event.get("delta")) or item not in (None, "message", "reasoning") or self.is_end(event)

    def is_end(self, event: Event) -> bool:
        return event.get("type") in ("response.completed", "response.incomplete")

    def error_event(self, error: RotatorError, first: Event, last: Event) -> bytes:
        blank = {"id": "resp_failed", "object": "response", "created_at": 0, "output": []}
        response, number = blank | as_dict(first.get("response")), as_count(last.get("sequence_number")) + 1
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
        failed = response | {"status": "failed", "error": {"code": code, "message": str(error)}}
        # The SDKs' helpers refuse a stream that does not begin with response.created.
        opening = {"type": "response.created", "sequence_number": 0, "response": response | {"status": "in_progress"}}
        events = [
            *([] if first else [opening]),
            {"type": "response.failed", "sequence_number": number, "response": failed},
        ]
        return b"".join(sse.encode(event, named=True) for event in events)


OPENAI = Dialect()
ANTHROPIC = Messages()
# The routes that generate, and so can stream.
DIALECTS = {CHAT: OPENAI, COMPLETIONS: OPENAI, MESSAGES: ANTHROPIC, RESPONSES: Responses()}
