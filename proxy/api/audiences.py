"""Tells each coding agent that its request was refused, or that its quota is spent, in a way that makes it stop.

Once the 200 has gone out, each agent stops for a different kind of event.
"""

import math
import time
from collections.abc import Callable, Mapping

from rotator import BadRequestError, RotatorError
from rotator.hosting import INSPECTORS, sse
from rotator.limits.waits import LONG_WAIT, when

ErrorWriter = Callable[[RotatorError], bytes]
_FILTERED = "The provider's content filter stopped this answer."


class Audience:
    """Whoever reads one reply. The SDKs retry nothing within a stream, so they get each event as it is."""

    misreads_413_for: tuple[str, ...] = ()  # whose limits on tokens it would take for a limit on bytes

    def told(self, error: RotatorError) -> RotatorError:
        """Returns the error to send in place of this one."""
        if error.too_large_for in self.misreads_413_for:
            return BadRequestError(error.message, code="over_token_limit")  # a provider's words say "too large" too
        return error

    def needs_event(self, error: RotatorError) -> bool:
        """Whether the error must come as an event, though its status could still be sent."""
        return False

    def adapt(self, block: bytes) -> bytes:
        """The events to send in place of these."""
        return block

    def error_events(self, error: RotatorError, write: ErrorWriter) -> bytes:
        """The events that end the stream. `write` gives the dialect's ordinary error event."""
        return write(error)


class MessagesClient(Audience):
    """In Anthropic's API a 413 is always about bytes."""

    misreads_413_for = ("key",)


class CodingAgent(Audience):
    """A program that shows errors to a person in words of its own, by their status."""

    misreads_413_for = ("key", "client")


class Codex(CodingAgent):
    """Codex retries most statuses but 400, an incomplete response, and a failed one unless it knows the code."""

    _FINAL_CODES = ("context_length_exceeded", "cyber_policy", "bio_policy", "misalignment_policy_violation")

    def told(self, error: RotatorError) -> RotatorError:
        """Codex waits out any Retry-After in silence, unless the error is of this type."""
        if wait := _long_wait(error):
            error.extra |= {"type": "usage_limit_reached", "resets_at": math.ceil(time.time() + wait)}
        return super().told(error)

    def needs_event(self, error: RotatorError) -> bool:
        """Codex compacts its history on an overflow only if that comes as an event, which is how OpenAI sends it."""
        is_retried = isinstance(error, BadRequestError) and error.status in (403, 409, 413, 415, 422)
        return is_retried or error.code == "context_length_exceeded"

    def adapt(self, block: bytes) -> bytes:
        return b"".join(map(self._failed_if_filtered, sse.events(block))) if b'"content_filter"' in block else block

    def error_events(self, error: RotatorError, write: ErrorWriter) -> bytes:
        is_final = error.status == 400 or self.needs_event(error) or _long_wait(error)
        if is_final and error.code not in self._FINAL_CODES:
            error = BadRequestError(_with_code(error), extra=error.extra)  # which is written as invalid_prompt
        return write(error)

    def _failed_if_filtered(self, text: bytes) -> bytes:
        if not INSPECTORS["responses"].is_filtered(event := sse.parse(text)):
            return text
        failure = {"status": "failed", "error": {"code": "invalid_prompt", "message": f"{_FILTERED} (content_filter)"}}
        return sse.encode(event | {"type": "response.failed", "response": event["response"] | failure}, named=True)


class ClaudeCode(CodingAgent):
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


class GeminiCli(CodingAgent):
    """Gemini CLI retries a stream that lacks either text or a finish reason, and it does not read error events."""

    def adapt(self, block: bytes) -> bytes:
        if b'Reason"' not in block:
            return block
        is_filtered = any(INSPECTORS["generateContent"].is_filtered(sse.parse(event)) for event in sse.events(block))
        return block + _last_words(_FILTERED, "SAFETY") if is_filtered else block

    def error_events(self, error: RotatorError, write: ErrorWriter) -> bytes:
        return _last_words(_with_code(error), "SAFETY") if error.content_refused else write(error)


class OpenCode(CodingAgent):
    """opencode waits out any Retry-After, and retries whatever reads like a rate limit."""

    def told(self, error: RotatorError) -> RotatorError:
        if wait := _long_wait(error):
            now = time.time()
            message = f"Every key is spent. Come back {when(now + wait, now)}. `rotator status` has more."
            return BadRequestError(message, status=402, code="spent")
        return super().told(error)


def audience_of(route: str, headers: Mapping[str, str]) -> Audience:
    """Tells the agents apart by the headers that they send."""
    program = headers.get("user-agent", "")
    if route == "responses" and headers.get("originator", "").lower().startswith("codex"):
        return Codex()
    if route == "messages":
        return ClaudeCode() if program.startswith("claude-cli") else MessagesClient()
    if route.endswith("enerateContent") and program.startswith("GeminiCLI"):
        return GeminiCli()
    return OpenCode() if program.startswith("opencode") else Audience()


def _long_wait(error: RotatorError) -> float:
    """Returns the seconds until a key is free, if that is longer than a person would sit and wait."""
    wait = error.retry_after or 0
    return wait if error.status == 429 and wait > LONG_WAIT else 0


def _with_code(error: RotatorError) -> str:
    return f"{error} ({error.code})"


def _last_words(text: str, reason: str) -> bytes:
    content = {"role": "model", "parts": [{"text": f"\n\n[{text}]"}]}
    return sse.encode({"candidates": [{"index": 0, "content": content, "finishReason": reason}]})
