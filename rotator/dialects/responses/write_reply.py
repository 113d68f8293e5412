"""Writes neutral events as a Responses reply, whole or streamed."""

from dataclasses import dataclass, field

from rotator.dialects import media, opaque, sse
from rotator.dialects.chat.write_reply import citation_fields
from rotator.dialects.events import (
    Answer,
    AnswerPart,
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
from rotator.dialects.fields import as_dict, dicts_in, present
from rotator.dialects.form import Json, Media, Reasoning, Text, ToolUse
from rotator.dialects.opaque import OpaqueState
from rotator.dialects.responses.ids import ITEM_MARK
from rotator.dialects.writing import Recipient, arguments_object, new_id
from rotator.errors import RotatorError, StreamError

# The fields of a request that its response repeats, with their defaults.
_ECHOED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "max_tool_calls", "safety_identifier", "prompt_cache_key")),
    **{"tool_choice": "auto", "parallel_tool_calls": True, "truncation": "disabled", "metadata": {}},
    **{"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0, "top_logprobs": 0},
}
_INCOMPLETE = {"length": "max_output_tokens", "filtered": "content_filter"}
# Codex gives up or compacts on these codes, and on `invalid_prompt`. On any other code it retries.
_FINAL_CODES = ("context_length_exceeded", "insufficient_quota")


def write_reply(answer: Answer, recipient: Recipient) -> Json:
    finish, last = answer.finish, next((part for part in reversed(answer.parts) if not _is_only_state(part)), None)
    output = [_item(part, _item_id(part), finish if part is last else None) for part in answer.parts]
    return _response(answer.start, recipient) | _outcome(finish, output, recipient)


def _is_only_state(part: AnswerPart) -> bool:
    """Returns whether the part holds only opaque state, such as the signature that Gemini sends after its text."""
    return isinstance(part, Reasoning) and not part.text


def error_body(error: RotatorError) -> Json:
    return error.body()


def failure(error: RotatorError) -> Json:
    """Returns the `status` and `error` fields of a failed response."""
    code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
    has_provider_code = isinstance(error, StreamError) and error.code != StreamError.code
    if has_provider_code or error.content_refused or error.code in _FINAL_CODES:
        code = error.code
    return {"status": "failed", "error": {**error.extra, "code": code, "message": str(error)}}


@dataclass(slots=True)
class _OpenItem:
    """The item that is being streamed."""

    part: AnswerPart
    place: Json  # the id and indexes that identify the item in each of its events
    delta_type: str
    pieces: list[str] = field(default_factory=list)


class ResponsesWriter:
    """Writes one reply as a stream. Each part becomes an item, which is added, filled and done before the next."""

    def __init__(self, recipient: Recipient) -> None:
        self._recipient = recipient
        self._response: Json = {}
        self._output: list[Json] = []
        self._open: _OpenItem | None = None
        self._held_state: OpaqueState | None = None  # it followed the open text, which may be the reply's last
        self._sequence = -1

    def write(self, event: Event) -> bytes:
        if state := self._held_state:
            self._held_state = None
            ended = self._end(event if isinstance(event, Finish) else None)
            return ended + self.write(state) + self.write(event)
        part = self._open.part if self._open else None
        match event:
            case TextDelta():
                continues = isinstance(part, Text) and part.refusal == event.refusal
                return (b"" if continues else self._begin(Text("", refusal=event.refusal))) + self._delta(event.text)
            case ReasoningDelta():
                return (b"" if isinstance(part, Reasoning) else self._begin(Reasoning())) + self._delta(event.text)
            case ArgumentsDelta():
                return self._delta(event.text)
            case CallStart():
                return self._begin(ToolUse(event.id, event.name, "", event.kind, event.namespace))
            case OpaqueState() if isinstance(part, Reasoning):
                part.opaque_state = event
                return self._end()
            case OpaqueState() if isinstance(part, Text):
                self._held_state = event
                return b""
            case OpaqueState():
                return self._begin(Reasoning(opaque_state=event)) + self._end()
            case Media():
                return self._begin(event) + self._end()
            case Start():
                self._response = _response(event, self._recipient)
                created = self._event("response.created", response=self._response)
                return created + self._event("response.in_progress", response=self._response)
            case Finish():
                ended = self._end(event)
                response = self._response | _outcome(event, self._output, self._recipient)
                return ended + self._event(f"response.{response['status']}", response=response)

    def fail(self, error: RotatorError) -> bytes:
        # The SDKs' helpers refuse a stream that does not begin with response.created.
        opening = b"" if self._response else self.write(Start())
        response = self._response | {"output": self._output} | failure(error)
        return opening + self._event("response.failed", response=response)

    def _begin(self, part: AnswerPart) -> bytes:
        written = self._end()
        item_id, index = _item_id(part), len(self._output)
        item = _item(part, item_id) | {"status": "in_progress"}
        place: Json = {"item_id": item_id, "output_index": index}
        if isinstance(part, Text):
            item["content"] = []
        written += self._event("response.output_item.added", output_index=index, item=item)
        if isinstance(part, Text):
            place["content_index"] = 0
            written += self._event("response.content_part.added", **place, part=_content_part(part, []))
            place |= {} if part.refusal else {"logprobs": []}
        elif isinstance(part, Reasoning) and not part.opaque_state:
            place["summary_index"] = 0
            written += self._event("response.reasoning_summary_part.added", **place, part=_summary_part(""))
        self._open = _OpenItem(part, place, _delta_type(part))
        return written

    def _delta(self, text: str) -> bytes:
        item = self._open
        assert item, "a delta follows the start of its part"
        item.pieces.append(text)
        return self._event(f"{item.delta_type}.delta", **item.place, delta=text) if item.delta_type else b""

    def _end(self, finish: Finish | None = None) -> bytes:
        if not self._open:
            return b""
        opened, self._open = self._open, None
        part, place, text = opened.part, opened.place, "".join(opened.pieces)
        done, written = f"{opened.delta_type}.done", b""
        if isinstance(part, Text):
            part.text = text
            written = self._event(done, **place, **{"refusal" if part.refusal else "text": text})
            place.pop("logprobs", None)
            content = _content_part(part, finish.citations if finish else [])
            written += self._event("response.content_part.done", **place, part=content)
        elif isinstance(part, Reasoning) and text:
            part.text = text
            written = self._event(done, **place, text=text)
            written += self._event("response.reasoning_summary_part.done", **place, part=_summary_part(text))
        elif isinstance(part, ToolUse):
            part.arguments = text
            if part.kind == "function":
                written = self._event(done, **place, name=part.name, arguments=text)
            elif part.kind == "custom":
                written = self._event(done, **place, input=text)
        self._output.append(item := _item(part, place["item_id"], finish))
        return written + self._event("response.output_item.done", output_index=place["output_index"], item=item)

    def _event(self, kind: str, **fields: object) -> bytes:
        self._sequence += 1
        return sse.encode({"type": kind, "sequence_number": self._sequence, **fields}, named=True)


def _delta_type(part: AnswerPart) -> str:
    match part:
        case Text():
            return "response.refusal" if part.refusal else "response.output_text"
        case Reasoning():
            return "response.reasoning_summary_text"
        case ToolUse(kind="function"):
            return "response.function_call_arguments"
        case ToolUse(kind="custom"):
            return "response.custom_tool_call_input"
    return ""


def _item_id(part: AnswerPart) -> str:
    prefix = {Text: "msg", Reasoning: "rs", ToolUse: "fc", Media: "ig"}[type(part)]
    return new_id(prefix + ITEM_MARK)


def _item(part: AnswerPart, item_id: str, finish: Finish | None = None) -> Json:
    """Returns a part as an output item. `finish` is passed only for the reply's last part."""
    head = {"id": item_id, "status": "incomplete" if finish and finish.stop in _INCOMPLETE else "completed"}
    match part:
        case Text():
            content = [_content_part(part, finish.citations if finish else [])]
            return {"type": "message", **head, "role": "assistant", "content": content}
        case Reasoning():
            summary = [_summary_part(part.text)] if part.text else []
            token = opaque.pack([part.opaque_state] if part.opaque_state else [])
            return {"type": "reasoning", "id": item_id, "summary": summary, "encrypted_content": token}
        case Media():
            return {"type": "image_generation_call", **head, "result": media.standard_base64(part)}
        case ToolUse(kind="search"):
            search = {"call_id": part.id, "execution": "client", "arguments": arguments_object(part.arguments)}
            return {"type": "tool_search_call", **head, **search}
        case ToolUse():
            call = {**head, "call_id": part.id, "name": part.name, **present(namespace=part.namespace)}
            if part.kind == "custom":
                return {"type": "custom_tool_call", **call, "input": part.arguments}
            return {"type": "function_call", **call, "arguments": part.arguments}


def _content_part(part: Text, citations: list[Citation]) -> Json:
    if part.refusal:
        return {"type": "refusal", "refusal": part.text}
    annotations = [{"type": "url_citation", **citation_fields(cited)} for cited in citations]
    return {"type": "output_text", "text": part.text, "annotations": annotations, "logprobs": []}


def _summary_part(text: str) -> Json:
    return {"type": "summary_text", "text": text}


def _response(start: Start, recipient: Recipient) -> Json:
    """Returns a new response object, in progress and with no output yet."""
    request = recipient.request
    reasoning = as_dict(request.get("reasoning"))
    blank_function = dict.fromkeys(("description", "parameters", "strict"))
    tools = [
        blank_function | tool if tool.get("type") == "function" else tool for tool in dicts_in(request.get("tools"))
    ]
    return {
        "id": new_id("resp" + ITEM_MARK),
        "object": "response",
        "created_at": recipient.now,
        "status": "in_progress",
        "model": start.model or recipient.model,
        "output": [],
        **dict.fromkeys(("completed_at", "error", "incomplete_details", "previous_response_id", "usage")),
        **{name: default if request.get(name) is None else request[name] for name, default in _ECHOED.items()},
        "tools": tools,
        "text": {"format": {"type": "text"}} | as_dict(request.get("text")),
        "reasoning": {"effort": reasoning.get("effort"), "summary": reasoning.get("summary")},
        "store": False,
        "background": False,
        "service_tier": "default",
    }


def _outcome(finish: Finish, output: list[Json], recipient: Recipient) -> Json:
    outcome = {"output": _with_citations(output, finish.citations), "usage": _usage(finish.tokens)}
    if reason := _INCOMPLETE.get(finish.stop):
        return outcome | {"status": "incomplete", "incomplete_details": {"reason": reason}}
    return outcome | {"status": "completed", "completed_at": recipient.now}


def _with_citations(output: list[Json], citations: list[Citation]) -> list[Json]:
    """Returns the output with the citations on its last text.

    Citations arrive at the end of a reply. If a tool call came after the text, its item was written without them.
    """
    if not citations:
        return output
    for index, item in reversed(list(enumerate(output))):
        if item["type"] == "message" and "text" in item["content"][0]:
            cited = item | {"content": [_content_part(Text(item["content"][0]["text"]), citations)]}
            return [*output[:index], cited, *output[index + 1 :]]
    return output


def _usage(tokens: Tokens) -> Json:
    return {
        "input_tokens": tokens.input,
        "input_tokens_details": {"cached_tokens": tokens.cache_read, "cache_write_tokens": tokens.cache_written},
        "output_tokens": tokens.output,
        "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
        "total_tokens": tokens.input + tokens.output,
    }
