"""Writes neutral events as a Gemini reply, whole or streamed.

Gemini's clients drop thought parts from their history, but keep the signatures on other parts. So opaque state is
attached to the next function call, or else to the reply's last part.
"""

import math
from typing import Self

from rotator.dialects import opaque, sse
from rotator.dialects.events import (
    Answer,
    ArgumentsDelta,
    CallStart,
    Event,
    Finish,
    ReasoningDelta,
    Start,
    TextDelta,
    Tokens,
)
from rotator.dialects.fields import present
from rotator.dialects.form import Json, Media, Reasoning, Text, ToolUse
from rotator.dialects.gemini.write_request import media_part
from rotator.dialects.opaque import OpaqueState
from rotator.dialects.writing import Recipient, arguments_object, new_id
from rotator.errors import RotatorError

_FINISH_REASONS = {"stop": "STOP", "tool_calls": "STOP", "length": "MAX_TOKENS", "filtered": "SAFETY"}
_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    408: "DEADLINE_EXCEEDED",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    501: "UNIMPLEMENTED",
    504: "DEADLINE_EXCEEDED",
}


def write_reply(answer: Answer, recipient: Recipient) -> Json:
    parts: list[Json] = []
    pending: list[OpaqueState] = []
    for part in answer.parts:
        match part:
            case Text():
                parts.append({"text": part.text})
            case Reasoning():
                pending += [part.opaque_state] if part.opaque_state else []
                if part.text and _shows_thoughts(recipient):
                    parts.append({"text": part.text, "thought": True})
            case ToolUse():
                parts.append(_call(part.id, part.name, part.arguments) | _signature(pending))
                pending = []
            case Media():
                parts.append(media_part(part))
    if not parts or (_signature(pending) and "thoughtSignature" in parts[-1]):
        parts.append({"text": ""})
    parts[-1] |= _signature(pending)
    return _reply(parts, _envelope(answer.start, recipient), answer.finish)


def error_body(error: RotatorError) -> Json:
    status = _STATUSES.get(error.status, "INVALID_ARGUMENT" if error.status < 500 else "UNAVAILABLE")
    cause = {"reason": error.code.upper(), "domain": "rotator"} | present(metadata=error.extra)
    details: list[Json] = [{"@type": "type.googleapis.com/google.rpc.ErrorInfo", **cause}]
    if error.retry_after is not None:
        delay = f"{math.ceil(error.retry_after)}s"
        details.append({"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": delay})
    return {"error": {"code": error.status, "message": str(error), "status": status, "details": details}}


class GeminiWriter:
    """Writes one reply as a stream. Gemini sends arguments as an object, so a call is held until it is complete."""

    def __init__(self, recipient: Recipient) -> None:
        self._recipient = recipient
        self._envelope: Json = {}
        self._pending: list[OpaqueState] = []
        self._call: CallStart | None = None
        self._arguments: list[str] = []

    @classmethod
    def after(cls, recipient: Recipient, sent: list[Json]) -> Self:
        """Returns a writer that continues a stream of which the caller already has the events in `sent`."""
        writer = cls(recipient)
        writer._envelope = {name: sent[-1][name] for name in ("modelVersion", "responseId") if name in sent[-1]}
        return writer

    def write(self, event: Event) -> bytes:
        if isinstance(event, ArgumentsDelta):
            self._arguments.append(event.text)
            return b""
        written = self._end_call() if self._call else b""
        match event:
            case TextDelta():
                written += self._event({"text": event.text})
            case ReasoningDelta() if _shows_thoughts(self._recipient):
                written += self._event({"text": event.text, "thought": True})
            case CallStart():
                self._call = event
            case OpaqueState():
                self._pending.append(event)
            case Media():
                written += self._event(media_part(event))
            case Start():
                self._envelope = _envelope(event, self._recipient)
            case Finish():
                written += sse.encode(_reply([{"text": "", **_signature(self._pending)}], self._envelope, event))
        return written

    def fail(self, error: RotatorError) -> bytes:
        return sse.encode(error_body(error))

    def _end_call(self) -> bytes:
        assert self._call
        part = _call(self._call.id, self._call.name, "".join(self._arguments)) | _signature(self._pending)
        self._call, self._arguments, self._pending = None, [], []
        return self._event(part)

    def _event(self, part: Json) -> bytes:
        return sse.encode(_reply([part], self._envelope, None))


def _shows_thoughts(recipient: Recipient) -> bool:
    return bool(recipient.prompt.thinking and recipient.prompt.thinking.shown)


def _signature(pending: list[OpaqueState]) -> Json:
    needed = [opaque_state for opaque_state in pending if opaque_state.holds_state]
    return {"thoughtSignature": opaque.pack(needed, url_safe=False)} if needed else {}


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"functionCall": {"id": call_id, "name": name, "args": arguments_object(arguments)}}


def _envelope(start: Start, recipient: Recipient) -> Json:
    return {"modelVersion": start.model or recipient.model, "responseId": start.id or new_id("")}


def _reply(parts: list[Json], envelope: Json, finish: Finish | None) -> Json:
    candidate: Json = {"content": {"role": "model", "parts": parts}, "index": 0}
    if not finish:
        return {"candidates": [candidate], **envelope}
    candidate["finishReason"] = _FINISH_REASONS[finish.stop]
    if pages := [{"web": {"uri": cited.url, "title": cited.title}} for cited in finish.citations]:
        candidate["groundingMetadata"] = {"groundingChunks": pages}
    return {"candidates": [candidate], "usageMetadata": _usage(finish.tokens), **envelope}


def _usage(tokens: Tokens) -> Json:
    return {
        "promptTokenCount": tokens.input,
        "candidatesTokenCount": max(tokens.output - tokens.reasoning, 0),
        "totalTokenCount": tokens.input + tokens.output,
        **present(thoughtsTokenCount=tokens.reasoning, cachedContentTokenCount=tokens.cache_read),
    }
