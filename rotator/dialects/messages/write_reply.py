"""Writes neutral events as a Messages reply, whole or streamed.

Every thinking block gets an `opaque` token as its signature, even an empty token, so that the block is recognised as
ours when the client sends it back.

Reasoning with no text becomes a redacted block, if the client asked for thinking. Such a block ends a reply only after
tool calls, because clients take the last block of any other reply as its result.
"""

from typing import Self

from rotator.dialects import media, opaque, sse
from rotator.dialects.events import (
    Answer,
    ArgumentsDelta,
    CallStart,
    Citation,
    Event,
    Finish,
    ReasoningDelta,
    Start,
    TextDelta,
    Tokens,
)
from rotator.dialects.fields import as_count, as_dict, as_text
from rotator.dialects.form import Json, Media, Reasoning, Text, ToolUse
from rotator.dialects.opaque import OpaqueState
from rotator.dialects.writing import Recipient, arguments_object, new_id
from rotator.errors import RotatorError

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", "filtered": "refusal"}
# Anthropic's message for blocked content. After a 400 without it, Claude Code resends the request up to three times.
_BLOCKED = "Output blocked by content filtering policy"
SEARCH_MARK = "srvtoolu_rotator"  # the id prefix of the search blocks that this module writes
_SIGNED = "signed"  # a value of `_open`: a thinking block that has its signature, and lacks only its stop event
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


def write_reply(answer: Answer, recipient: Recipient) -> Json:
    blocks: list[Json] = []
    hidden: list[OpaqueState] = []
    for part in answer.parts:
        if isinstance(part, Reasoning) and not part.text:
            hidden += [part.opaque_state] if part.opaque_state and recipient.prompt.echoes_reasoning else []
            continue
        if hidden:
            blocks.append(_redacted(hidden))
            hidden = []
        match part:
            case Text():
                blocks.append(_text(part.text))
            case Reasoning():
                signature = opaque.pack([part.opaque_state] if part.opaque_state else [])
                blocks.append({"type": "thinking", "thinking": part.text, "signature": signature})
            case ToolUse():
                blocks.append(_tool_use(part.id, part.name, arguments_object(part.arguments)))
            case Media():
                blocks.append(_text(_markdown(part)))
    finish = answer.finish
    if finish.citations and (texts := [block for block in blocks if block["type"] == "text"]):
        texts[-1]["citations"] = [_citation(cited) for cited in finish.citations]
    if hidden and finish.stop == "tool_calls":
        blocks.append(_redacted(hidden))
    first_text = next((place for place, block in enumerate(blocks) if block["type"] == "text"), 0)
    blocks[first_text:first_text] = _search_blocks(finish.citations, recipient)
    return _message(answer.start, recipient) | {"content": blocks, **_outcome(finish), "usage": _usage(finish.tokens)}


def error_body(error: RotatorError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    message = str(error)
    if error.code == "context_length_exceeded" and "prompt is too long" not in message:
        message = f"prompt is too long: {message}"  # this phrase makes Claude Code compact its history
    elif error.content_refused and _BLOCKED not in message:
        message = f"{_BLOCKED}: {message} ({error.code})"
    details = {"details": {"error_code": error.code, **error.extra}} if error.extra or error.content_refused else {}
    return {"type": "error", "error": {"type": kind, "message": message, **details}}


class MessagesWriter:
    """Writes one reply as a stream. Each block is started, filled and stopped before the next begins."""

    def __init__(self, recipient: Recipient) -> None:
        self._recipient = recipient
        self._index = -1
        self._open = ""  # the type of the block that is being filled
        self._hidden: list[OpaqueState] = []  # reasoning with no text, waiting to be written as a redacted block

    @classmethod
    def after(cls, recipient: Recipient, sent: list[Json]) -> Self:
        """Returns a writer that continues a stream of which the caller already has the events in `sent`."""
        writer = cls(recipient)
        for event in sent:
            if block := as_dict(event.get("content_block")):
                writer._index, writer._open = as_count(event.get("index")), as_text(block.get("type"))
            elif event.get("type") == "content_block_stop":
                writer._open = ""
            elif as_dict(event.get("delta")).get("signature"):
                writer._open = _SIGNED
        return writer

    def write(self, event: Event) -> bytes:
        match event:
            case TextDelta():
                opening = b"" if self._open == "text" else self._begin(_text(""))
                return opening + self._delta({"type": "text_delta", "text": event.text})
            case ReasoningDelta():
                block = {"type": "thinking", "thinking": "", "signature": ""}
                opening = b"" if self._open == "thinking" else self._begin(block)
                return opening + self._delta({"type": "thinking_delta", "thinking": event.text})
            case ArgumentsDelta():
                return self._delta({"type": "input_json_delta", "partial_json": event.text})
            case CallStart():
                return self._begin(_tool_use(event.id, event.name, {}))
            case OpaqueState() if self._open in ("thinking", _SIGNED):
                return self._end([event])
            case OpaqueState():
                self._hidden += [event] if self._recipient.prompt.echoes_reasoning else []
                return b""
            case Media():
                return self._begin(_text("")) + self.write(TextDelta(_markdown(event))) + self._end()
            case Start():
                message = _message(event, self._recipient) | {"usage": _usage(Tokens(event.input_tokens))}
                return _event({"type": "message_start", "message": message})
            case Finish():
                return self._finish(event)

    def fail(self, error: RotatorError) -> bytes:
        return _event(error_body(error))

    def _begin(self, block: Json) -> bytes:
        written = self._end() + self._write_hidden()
        self._index += 1
        self._open = block["type"]
        return written + _event({"type": "content_block_start", "index": self._index, "content_block": block})

    def _write_hidden(self) -> bytes:
        hidden, self._hidden = self._hidden, []
        return self._begin(_redacted(hidden)) + self._end() if hidden else b""

    def _delta(self, delta: Json) -> bytes:
        return _event({"type": "content_block_delta", "index": self._index, "delta": delta})

    def _end(self, signed_with: list[OpaqueState] | None = None) -> bytes:
        kind, self._open = self._open, ""
        if not kind:
            return b""
        stop = _event({"type": "content_block_stop", "index": self._index})
        if kind != "thinking":
            return stop
        return self._delta({"type": "signature_delta", "signature": opaque.pack(signed_with or [])}) + stop

    def _finish(self, finish: Finish) -> bytes:
        cited = finish.citations if self._open == "text" else []
        written = [self._delta({"type": "citations_delta", "citation": _citation(citation)}) for citation in cited]
        written.append(self._end())
        written += [self._begin(block) + self._end() for block in _search_blocks(finish.citations, self._recipient)]
        if finish.stop == "tool_calls":
            written.append(self._write_hidden())
        written.append(_event({"type": "message_delta", "delta": _outcome(finish), "usage": _usage(finish.tokens)}))
        return b"".join([*written, _event({"type": "message_stop"})])


def _event(event: Json) -> bytes:
    return sse.encode(event, named=True)


def _message(start: Start, recipient: Recipient) -> Json:
    message_id = start.id if start.id.startswith("msg_") else new_id("msg_")
    head = {"id": message_id, "type": "message", "role": "assistant", "model": start.model or recipient.model}
    return head | {"content": [], **_outcome(None)}


def _outcome(finish: Finish | None) -> Json:
    reason = _STOP_REASONS[finish.stop] if finish else None
    return {"stop_reason": reason, "stop_sequence": None, "stop_details": None, "container": None}


def _text(text: str) -> Json:
    return {"type": "text", "text": text, "citations": None}


def _tool_use(call_id: str, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments, "caller": {"type": "direct"}}


def _redacted(hidden: list[OpaqueState]) -> Json:
    return {"type": "redacted_thinking", "data": opaque.pack(hidden)}


def _markdown(part: Media) -> str:
    """Returns an image as Markdown, since a Messages reply has no image block."""
    return f"![image]({media.address_of(part)})"


def _citation(cited: Citation) -> Json:
    source = {"url": cited.url, "title": cited.title, "cited_text": "", "encrypted_index": ""}
    return {"type": "web_search_result_location", **source}


def _search_blocks(citations: list[Citation], recipient: Recipient) -> list[Json]:
    """Returns web search blocks that list the cited pages, since that is where Claude Code looks for them."""
    if not (citations and any(tool.kind == "web_search" for tool in recipient.prompt.hosted_tools)):
        return []
    search_id, titles = new_id(SEARCH_MARK), {cited.url: cited.title for cited in citations}
    pages = [
        {"type": "web_search_result", "url": url, "title": title, "encrypted_content": "", "page_age": None}
        for url, title in titles.items()
    ]
    return [
        {"type": "server_tool_use", "id": search_id, "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": search_id, "content": pages},
    ]


def _usage(tokens: Tokens) -> Json:
    return {
        "input_tokens": max(tokens.input - tokens.cache_read - tokens.cache_written, 0),
        "output_tokens": tokens.output,
        "cache_read_input_tokens": tokens.cache_read,
        "cache_creation_input_tokens": tokens.cache_written,
        "output_tokens_details": {"thinking_tokens": tokens.reasoning},
        **dict.fromkeys(("cache_creation", "server_tool_use", "service_tier", "inference_geo")),
    }
