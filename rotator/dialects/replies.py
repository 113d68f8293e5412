"""What counts as output, an end, an error and usage in each API's replies and streams."""

import re
from typing import Any

from rotator.dialects import sse
from rotator.dialects.fields import as_count, as_dict, dicts_in
from rotator.errors import RotatorError
from rotator.model.request import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from rotator.model.usage import Usage

Event = dict[str, Any]

_STRING = rb'"(?!")([^"\\]*+(?:\\.[^"\\]*+)*+)"'
# Each begins with a literal, which keeps the search fast.
_DELTA_FIELDS = rb"(?:content|text|thinking|reasoning|arguments|partial_json|refusal)"
_IN_DELTA = re.compile(rb'delta": ?(?:\{[^\n]*?' + _DELTA_FIELDS + rb'": ?)?' + _STRING)
_IN_TEXT = re.compile(rb'text": ?' + _STRING)
_REASONING = ("reasoning", "reasoning_content", "reasoning_details", "thinking_blocks")
_NOT_ANSWER = frozenset({"role", "index", "channel", "extra_content", "provider_specific_fields", *_REASONING})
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
    if block.rfind(b'error"') >= 0:  # CPython searches backwards twice as fast
        events = sse.events(block)
        for position, event in enumerate(events):
            if b'error"' in event and is_error(sse.parse(event)):
                return b"".join(events[:position]), sse.payload(event)
    return block, b""


def without_usage_chunk(block: bytes) -> bytes:
    """Some clients fail on a chunk with no choices, so one that they did not ask for is taken out."""
    if (last_count := block.rfind(b'_tokens"')) < 0:
        return block
    start, end = block.rfind(b"\n\n", 0, last_count), block.index(b"\n\n", last_count) + 2
    start = start + 2 if start >= 0 else 0
    return block[:start] + block[end:] if sse.parse(block[start:end]).get("choices") == [] else block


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
    """OpenAI's chat."""

    closing = sse.DONE
    delta_text = _IN_DELTA  # finds the text that an event adds, without parsing it
    # The reasons for which an answer may be empty: the model chose to stop, reached a limit, or was blocked.
    explained = frozenset(
        {"stop", "eos", "eos_token", "end_turn", "stop_sequence", "length", "max_tokens", "model_length"}
        | {"content_filter", "sensitive", "refusal", "safety", "recitation", "prohibited_content", "blocklist", "spii"}
    )

    def says(self, event: Event) -> bool:
        """Whether a reply or an event holds some of the answer itself."""
        return any(map(_says, dicts_in(event.get("choices")))) or bool(event.get("promptFeedback"))

    def thinks(self, event: Event) -> bool:
        """Whether it holds reasoning. It is asked only of one that says nothing."""
        said = (as_dict(choice.get("delta") or choice.get("message")) for choice in dicts_in(event.get("choices")))
        return any(fields.get(name) for fields in said for name in (*_REASONING, "content"))

    def finish_reasons(self, event: Event) -> list[str]:
        return [str(reason) for choice in dicts_in(event.get("choices")) if (reason := choice.get("finish_reason"))]

    def is_end(self, event: Event) -> bool:
        return bool(self.finish_reasons(event))

    def choices_asked(self, body: Event) -> int:
        prompts = body.get("prompt")
        is_batch = isinstance(prompts, list) and prompts and not isinstance(prompts[0], int)
        return (as_count(body.get("n")) or 1) * (len(body["prompt"]) if is_batch else 1)

    def choices_finished(self, event: Event) -> set[int]:
        return {
            as_count(choice.get("index")) for choice in dicts_in(event.get("choices")) if choice.get("finish_reason")
        }

    def is_output(self, event: Event) -> bool:
        """Whether a reply is an answer, or an event is the first that is worth sending on."""
        if self.says(event):
            return True
        if self.finish_reasons(event):
            return not self.unexplained(event)
        return self.thinks(event)

    def unexplained(self, event: Event) -> str:
        """A finish reason that makes a failure of an empty answer, such as a malformed function call."""
        # Gemini's chat route adds its own word, as in "content_filter: OTHER".
        reasons = self.finish_reasons(event)
        return next((reason for reason in reasons if reason.partition(":")[0].lower() not in self.explained), "")

    def error_body(self, error: RotatorError) -> Event:
        return error.body()

    def error_event(self, error: RotatorError, first: Event, last: Event) -> bytes:
        return sse.encode(error.body())


def _says(choice: Event) -> bool:
    if choice.get("text"):
        return True
    for name, value in as_dict(choice.get("delta") or choice.get("message")).items():
        if name == "content" and isinstance(value, list):  # Mistral's parts
            value = any(part.get("type") != "thinking" for part in dicts_in(value))
        elif isinstance(value, dict):  # some hosts fill unused fields with blanks
            value = any(value.values())
        if value and name not in _NOT_ANSWER:
            return True
    return False


class Completions(Dialect):
    """OpenAI's legacy completions."""

    delta_text = _IN_TEXT


class Messages(Dialect):
    """Anthropic's Messages."""

    closing = b""
    explained = Dialect.explained | {"model_context_window_exceeded", "pause_turn", "compaction"}

    def says(self, event: Event) -> bool:
        blocks = [*dicts_in(event.get("content")), as_dict(event.get("content_block"))]
        if any(block.get("type") not in (None, "text", "thinking", "redacted_thinking") for block in blocks):
            return True
        return any(block.get("text") for block in (*blocks, as_dict(event.get("delta"))))

    def thinks(self, event: Event) -> bool:
        blocks = (*dicts_in(event.get("content")), as_dict(event.get("content_block")), as_dict(event.get("delta")))
        return any(block.get("thinking") or block.get("signature") or block.get("data") for block in blocks)

    def finish_reasons(self, event: Event) -> list[str]:
        reason = event.get("stop_reason") or as_dict(event.get("delta")).get("stop_reason")
        return [str(reason)] if reason else []

    def is_end(self, event: Event) -> bool:
        return event.get("type") == "message_stop"

    def choices_asked(self, body: Event) -> int:
        return 1

    def error_body(self, error: RotatorError) -> Event:
        kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)}}

    def error_event(self, error: RotatorError, first: Event, last: Event) -> bytes:
        return sse.encode(self.error_body(error), named=True)


class Responses(Dialect):
    """OpenAI's Responses."""

    closing = b""
    explained = Dialect.explained | {"completed", "complete", "max_output_tokens", "queued", "in_progress"}

    def says(self, event: Event) -> bool:
        if event.get("delta"):
            return "reasoning" not in str(event.get("type"))
        items = [*dicts_in((as_dict(event.get("response")) or event).get("output")), as_dict(event.get("item"))]
        if any(item.get("type") not in (None, "message", "reasoning") for item in items):
            return True
        parts = (part for item in items if item.get("type") == "message" for part in dicts_in(item.get("content")))
        return any(part.get("text") or part.get("refusal") for part in parts)

    def thinks(self, event: Event) -> bool:
        return bool(event.get("delta") or event.get("output"))

    def finish_reasons(self, event: Event) -> list[str]:
        if "type" in event and not self.is_end(event):
            return []
        response = as_dict(event.get("response")) or event
        reason = as_dict(response.get("incomplete_details")).get("reason") or response.get("status")
        return [str(reason)] if reason else []

    def is_end(self, event: Event) -> bool:
        return event.get("type") in ("response.completed", "response.incomplete")

    def choices_asked(self, body: Event) -> int:
        return 1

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
DIALECTS = {CHAT: OPENAI, COMPLETIONS: Completions(), MESSAGES: ANTHROPIC, RESPONSES: Responses()}
