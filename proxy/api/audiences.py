"""How a stream tells each coding agent that its request was refused, so that the agent does not send it again.

Once the 200 has gone out, each agent stops for a different kind of event.
"""

from collections.abc import Callable

from rotator import BadRequestError, RotatorError
from rotator.hosting import INSPECTORS, Request, sse

ErrorWriter = Callable[[RotatorError], bytes]
_FILTERED = "The provider's content filter stopped this answer."


class Audience:
    """Whoever reads one stream. The SDKs retry nothing within a stream, so they get each event as it is."""

    def needs_event(self, error: RotatorError) -> bool:
        """Whether the error must come as an event, though its status could still be sent."""
        return False

    def adapt(self, block: bytes) -> bytes:
        """The events to send in place of these."""
        return block

    def error_events(self, error: RotatorError, write: ErrorWriter) -> bytes:
        """The events that end the stream. `write` gives the dialect's ordinary error event."""
        return write(error)


class Codex(Audience):
    """Codex retries most statuses but 400, an incomplete response, and a failed one unless it knows the code."""

    _FINAL_CODES = ("context_length_exceeded", "cyber_policy", "bio_policy", "misalignment_policy_violation")

    def needs_event(self, error: RotatorError) -> bool:
        """Codex compacts its history on an overflow only if that comes as an event, which is how OpenAI sends it."""
        is_retried = isinstance(error, BadRequestError) and error.status in (403, 409, 413, 415, 422)
        return is_retried or error.code == "context_length_exceeded"

    def adapt(self, block: bytes) -> bytes:
        return b"".join(map(self._failed_if_filtered, sse.events(block))) if b'"content_filter"' in block else block

    def error_events(self, error: RotatorError, write: ErrorWriter) -> bytes:
        if (error.status == 400 or self.needs_event(error)) and error.code not in self._FINAL_CODES:
            error = BadRequestError(_with_code(error), extra=error.extra)  # which is written as invalid_prompt
        return write(error)

    def _failed_if_filtered(self, text: bytes) -> bytes:
        if not INSPECTORS["responses"].is_filtered(event := sse.parse(text)):
            return text
        failure = {"status": "failed", "error": {"code": "invalid_prompt", "message": f"{_FILTERED} (content_filter)"}}
        return sse.encode(event | {"type": "response.failed", "response": event["response"] | failure}, named=True)


class ClaudeCode(Audience):
    """Claude Code asks again after the stop reason `refusal`, and after an error event that no text block precedes."""

    _begun = False
    _block_count = 0

    def adapt(self, block: bytes) -> bytes:
        inspector, events = INSPECTORS["messages"], sse.events(block) if b'"refusal"' in block else []
        for position, event in enumerate(map(sse.parse, events)):
            # Anthropic's own refusals have details, which Claude Code acts on.
            if inspector.is_filtered(event) and not event.get("delta", {}).get("stop_details"):
                error = BadRequestError(_FILTERED, code="content_filter")
                error.content_refused = True
                before = self._noted(b"".join(events[:position]))
                return before + self.error_events(error, lambda told: inspector.error_event(told, {}, {}))
        return self._noted(block)

    def error_events(self, error: RotatorError, write: ErrorWriter) -> bytes:
        if not error.content_refused:
            return write(error)
        message = {"id": "msg_refused", "type": "message", "role": "assistant", "model": "", "content": []}
        start = {"type": "message_start", "message": message | {"usage": {"input_tokens": 0, "output_tokens": 0}}}
        block = {
            "type": "content_block_start",
            "index": self._block_count,
            "content_block": {"type": "text", "text": ""},
        }
        opening = b"" if self._begun else sse.encode(start, named=True)
        return opening + sse.encode(block, named=True) + write(error)

    def _noted(self, block: bytes) -> bytes:
        self._begun = self._begun or b'"message_start"' in block
        self._block_count += block.count(b"event: content_block_start\n")
        return block


class GeminiCli(Audience):
    """Gemini CLI retries a stream that lacks either text or a finish reason, and it does not read error events."""

    def adapt(self, block: bytes) -> bytes:
        if b'Reason"' not in block:
            return block
        is_filtered = any(INSPECTORS["generateContent"].is_filtered(sse.parse(event)) for event in sse.events(block))
        return block + _last_words(_FILTERED, "SAFETY") if is_filtered else block

    def error_events(self, error: RotatorError, write: ErrorWriter) -> bytes:
        return _last_words(_with_code(error), "SAFETY") if error.content_refused else write(error)


def audience_of(request: Request) -> Audience:
    """Tells the agents apart by the headers that they send."""
    program = request.headers.get("user-agent", "")
    if request.route == "responses" and request.headers.get("originator", "").lower().startswith("codex"):
        return Codex()
    if request.route == "messages" and program.startswith("claude-cli"):
        return ClaudeCode()
    if request.route == "generateContent" and program.startswith("GeminiCLI"):
        return GeminiCli()
    return Audience()


def _with_code(error: RotatorError) -> str:
    return f"{error} ({error.code})"


def _last_words(text: str, reason: str) -> bytes:
    content = {"role": "model", "parts": [{"text": f"\n\n[{text}]"}]}
    return sse.encode({"candidates": [{"index": 0, "content": content, "finishReason": reason}]})
