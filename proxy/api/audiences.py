"""Adapts errors to each coding agent, so that it stops instead of retrying a refused request or a spent quota.

Once a stream's 200 status has been sent, an error can only be an event, and each agent stops for a different kind.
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
    """The kind of program that reads a reply. Subclasses adapt errors and events to one such program.

    This base class changes nothing. It suits the SDKs, which never retry within a stream.
    """

    # The program reads a 413 as "too many bytes". So it gets a 400 for a request that exceeds these owners' limits.
    misreads_413_for: tuple[str, ...] = ()

    def adapt_error(self, error: RotatorError) -> RotatorError:
        """Returns the error to send in place of this one."""
        if error.too_large_for in self.misreads_413_for:
            # The provider's own message is left out, since it also says "too large".
            return BadRequestError(error.message, code="over_token_limit")
        return error

    def needs_event(self, error: RotatorError) -> bool:
        """Whether the error must be sent as a stream event, even if an error status could still be sent."""
        return False

    def adapt(self, block: bytes) -> bytes:
        """Returns the events to send in place of this block of events."""
        return block

    def error_events(self, error: RotatorError, write: ErrorWriter) -> bytes:
        """Returns the events that end the stream with this error. `write` encodes the dialect's usual error event."""
        return write(error)


class MessagesClient(Audience):
    """A client of Anthropic's Messages API, in which a 413 always means too many bytes."""

    misreads_413_for = ("key",)


class CodingAgent(Audience):
    """A program that shows its user a message of its own for an error, chosen by the status."""

    misreads_413_for = ("key", "client")


class Codex(CodingAgent):
    """OpenAI's Codex CLI.

    It retries most error statuses other than 400, any incomplete response, and a failed response whose code it does not
    know.
    """

    _FINAL_CODES = ("context_length_exceeded", "cyber_policy", "bio_policy", "misalignment_policy_violation")

    def adapt_error(self, error: RotatorError) -> RotatorError:
        """Marks a long rate limit as `usage_limit_reached`. Otherwise Codex silently waits for any Retry-After."""
        if wait := _long_wait(error):
            error.extra |= {"type": "usage_limit_reached", "resets_at": math.ceil(time.time() + wait)}
        return super().adapt_error(error)

    def needs_event(self, error: RotatorError) -> bool:
        """True for a client error whose status Codex would retry, and for a context overflow.

        Codex compacts its history only if the overflow comes as an event, which is how OpenAI sends it.
        """
        is_retried = isinstance(error, BadRequestError) and error.status in (403, 409, 413, 415, 422)
        return is_retried or error.code == "context_length_exceeded"

    def adapt(self, block: bytes) -> bytes:
        return b"".join(map(self._failed_if_filtered, sse.events(block))) if b'"content_filter"' in block else block

    def error_events(self, error: RotatorError, write: ErrorWriter) -> bytes:
        is_final = error.status == 400 or self.needs_event(error) or _long_wait(error)
        if is_final and error.code not in self._FINAL_CODES:
            error = BadRequestError(_with_code(error), extra=error.extra)  # its event has the code invalid_prompt
        return write(error)

    def _failed_if_filtered(self, text: bytes) -> bytes:
        """Returns the event, rewritten as `response.failed` if it says that a content filter stopped the answer."""
        if not INSPECTORS["responses"].is_filtered(event := sse.parse(text)):
            return text
        failure = {"status": "failed", "error": {"code": "invalid_prompt", "message": f"{_FILTERED} (content_filter)"}}
        return sse.encode(event | {"type": "response.failed", "response": event["response"] | failure}, named=True)


class ClaudeCode(CodingAgent):
    """Anthropic's Claude Code.

    It retries after the stop reason `refusal`, and after an error event unless a text block came before it.
    """

    _begun = False
    _block_count = 0

    def adapt(self, block: bytes) -> bytes:
        inspector, events = INSPECTORS["messages"], sse.events(block) if b'"refusal"' in block else []
        for position, event in enumerate(map(sse.parse, events)):
            # Anthropic's own refusals pass unchanged: they have `stop_details`, which Claude Code acts on.
            if inspector.is_filtered(event) and not event.get("delta", {}).get("stop_details"):
                error = BadRequestError(_FILTERED, code="content_filter")
                error.content_refused = True
                before = self._track(b"".join(events[:position]))
                return before + self.error_events(error, lambda sent: inspector.error_event(sent, {}, {}))
        return self._track(block)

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

    def _track(self, block: bytes) -> bytes:
        """Records whether the message has started and how many content blocks it has. Returns the block unchanged."""
        self._begun = self._begun or b'"message_start"' in block
        self._block_count += block.count(b"event: content_block_start\n")
        return block


class GeminiCli(CodingAgent):
    """Google's Gemini CLI. It ignores error events, and retries a stream that lacks text or a finish reason."""

    def adapt(self, block: bytes) -> bytes:
        if b'Reason"' not in block:
            return block
        is_filtered = any(INSPECTORS["generateContent"].is_filtered(sse.parse(event)) for event in sse.events(block))
        return block + _final_gemini_event(_FILTERED, "SAFETY") if is_filtered else block

    def error_events(self, error: RotatorError, write: ErrorWriter) -> bytes:
        return _final_gemini_event(_with_code(error), "SAFETY") if error.content_refused else write(error)


class OpenCode(CodingAgent):
    """The opencode agent. It waits for any Retry-After, and retries any error that looks like a rate limit."""

    def adapt_error(self, error: RotatorError) -> RotatorError:
        if wait := _long_wait(error):
            now = time.time()
            message = f"Every key is spent. Come back {when(now + wait, now)}. `rotator status` has more."
            return BadRequestError(message, status=402, code="spent")
        return super().adapt_error(error)


def audience_of(route: str, headers: Mapping[str, str]) -> Audience:
    """Returns the audience of a request, recognising each coding agent by the headers that it sends."""
    program = headers.get("user-agent", "")
    if route == "responses" and headers.get("originator", "").lower().startswith("codex"):
        return Codex()
    if route == "messages":
        return ClaudeCode() if program.startswith("claude-cli") else MessagesClient()
    if route.endswith("enerateContent") and program.startswith("GeminiCLI"):
        return GeminiCli()
    return OpenCode() if program.startswith("opencode") else Audience()


def _long_wait(error: RotatorError) -> float:
    """Returns a 429's wait in seconds if it is too long for a person to sit through, and otherwise 0."""
    wait = error.retry_after or 0
    return wait if error.status == 429 and wait > LONG_WAIT else 0


def _with_code(error: RotatorError) -> str:
    return f"{error} ({error.code})"


def _final_gemini_event(text: str, reason: str) -> bytes:
    """Returns a Gemini event that adds the text, in brackets, and finishes the answer with this reason."""
    content = {"role": "model", "parts": [{"text": f"\n\n[{text}]"}]}
    return sse.encode({"candidates": [{"index": 0, "content": content, "finishReason": reason}]})
