"""Writes neutral events as a Chat Completions reply, whole or streamed."""

from typing import Self

from rotator.dialects import media, sse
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
from rotator.dialects.fields import as_dict, present
from rotator.dialects.form import Json, Media, Reasoning, Text, ToolKind, ToolUse
from rotator.dialects.writing import Recipient, new_id
from rotator.errors import RotatorError

_FINISH_REASONS = {"stop": "stop", "length": "length", "tool_calls": "tool_calls", "filtered": "content_filter"}


def write_reply(answer: Answer, recipient: Recipient) -> Json:
    parts, finish = answer.parts, answer.finish
    text = "".join(part.text for part in parts if isinstance(part, Text) and not part.refusal)
    refusal = "".join(part.text for part in parts if isinstance(part, Text) and part.refusal)
    calls = [_call(part.id, part.name, part.kind, part.arguments) for part in parts if isinstance(part, ToolUse)]
    content = None if not text and (calls or refusal) else text
    message = {"role": "assistant", "content": content, "refusal": refusal or None} | present(
        reasoning_content="".join(part.text for part in parts if isinstance(part, Reasoning)),
        tool_calls=calls,
        images=[_image(part) for part in parts if isinstance(part, Media)],
        annotations=_annotations(finish.citations),
    )
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _FINISH_REASONS[finish.stop]}
    envelope = _envelope(answer.start, recipient, "chat.completion")
    return envelope | {"choices": [choice], "usage": _usage(finish.tokens)}


def error_body(error: RotatorError) -> Json:
    return error.body()


class ChatWriter:
    """Writes one reply as a stream of `chat.completion.chunk` events."""

    def __init__(self, recipient: Recipient) -> None:
        self._recipient = recipient
        self._envelope: Json = {}
        self._call_index = -1
        self._call_kind: ToolKind = "function"

    @classmethod
    def after(cls, recipient: Recipient, sent: list[Json]) -> Self:
        """Returns a writer that continues a stream of which the caller already has the events in `sent`."""
        writer = cls(recipient)
        named = {name: sent[-1][name] for name in ("id", "created", "model") if name in sent[-1]}
        writer._envelope = _envelope(Start(), recipient, "chat.completion.chunk") | named
        return writer

    def write(self, event: Event) -> bytes:
        match event:
            case TextDelta():
                return self._chunk({"refusal" if event.refusal else "content": event.text})
            case ReasoningDelta():
                return self._chunk({"reasoning_content": event.text})
            case ArgumentsDelta() if self._call_kind == "custom":
                return self._call_chunk({"custom": {"input": event.text}})
            case ArgumentsDelta():
                return self._call_chunk({"function": {"arguments": event.text}})
            case CallStart():
                self._call_index += 1
                self._call_kind = event.kind
                return self._call_chunk(_call(event.id, event.name, event.kind, ""))
            case Media():
                return self._chunk({"images": [_image(event)]})
            case Start():
                self._envelope = _envelope(event, self._recipient, "chat.completion.chunk")
                return self._chunk({"role": "assistant", "content": ""})
            case Finish():
                return self._finish(event)
        return b""  # chat has no field for opaque state, so it travels in the next tool call's id

    def fail(self, error: RotatorError) -> bytes:
        return sse.encode(error_body(error))

    def _finish(self, finish: Finish) -> bytes:
        last = self._chunk(present(annotations=_annotations(finish.citations)), _FINISH_REASONS[finish.stop])
        if as_dict(self._recipient.request.get("stream_options")).get("include_usage"):
            last += sse.encode(self._envelope | {"choices": [], "usage": _usage(finish.tokens)})
        return last + sse.DONE

    def _call_chunk(self, piece: Json) -> bytes:
        return self._chunk({"tool_calls": [{"index": self._call_index, **piece}]})

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> bytes:
        return sse.encode({**self._envelope, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})


def _envelope(start: Start, recipient: Recipient, kind: str) -> Json:
    reply_id = start.id or new_id("chatcmpl-")
    return {"id": reply_id, "object": kind, "created": recipient.now, "model": start.model or recipient.model}


def _call(call_id: str, name: str, kind: ToolKind, arguments: str) -> Json:
    if kind == "custom":
        return {"id": call_id, "type": "custom", "custom": {"name": name, "input": arguments}}
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _image(part: Media) -> Json:
    """Returns an image in the form that OpenRouter and litellm use. OpenAI's own chat replies have no images."""
    return {"type": "image_url", "image_url": {"url": media.address_of(part)}}


def citation_fields(cited: Citation) -> Json:
    return {"url": cited.url, "title": cited.title, "start_index": cited.start, "end_index": cited.end}


def _annotations(citations: list[Citation]) -> list[Json]:
    return [{"type": "url_citation", "url_citation": citation_fields(cited)} for cited in citations]


def _usage(tokens: Tokens) -> Json:
    return {
        "prompt_tokens": tokens.input,
        "completion_tokens": tokens.output,
        "total_tokens": tokens.input + tokens.output,
        "prompt_tokens_details": {"cached_tokens": tokens.cache_read}
        | present(cache_write_tokens=tokens.cache_written),
        "completion_tokens_details": {"reasoning_tokens": tokens.reasoning},
    }
