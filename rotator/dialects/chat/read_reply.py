"""Reads a Chat Completions reply, whole or streamed, into neutral events."""

import orjson

from rotator.dialects import media, opaque
from rotator.dialects.chat.read_request import thinking_state, thought_signature
from rotator.dialects.deltas import assemble_stream
from rotator.dialects.events import Citation, Event, ReasoningDelta, Start, TextDelta
from rotator.dialects.fields import as_count, as_dict, as_text, dicts_in
from rotator.dialects.fitting import Fitting
from rotator.dialects.form import Json, Media
from rotator.dialects.opaque import OpaqueState
from rotator.dialects.reply_reader import OpenCall, ReplyReader
from rotator.dialects.usage import chat_tokens

# The known types of the parts in `content`. A "reference" is Mistral's footnote mark.
_PART_TYPES = (None, "text", "thinking", "reference")


class ChatReader(ReplyReader):
    """Reads the first choice of a reply. A whole completion is read as if it were one chunk."""

    def __init__(self, fitting: Fitting) -> None:
        super().__init__(fitting)
        self._calls: dict[int | str, OpenCall] = {}  # by index and by id
        self._latest_call: OpenCall | None = None
        self._reasoning_field = ""  # the field that the current reasoning came in, until that reasoning ends
        self._thoughts: list[str] = []
        self._details: list[Json] = []

    def read_whole(self, reply: Json) -> None:
        self.read_event(reply)

    def read_event(self, event: Json) -> None:
        if usage := event.get("usage") or ("x_groq" in event and as_dict(event["x_groq"]).get("usage")):
            self._tokens = chat_tokens(as_dict(usage))
        choices = event.get("choices")
        if not choices or not isinstance(choices, list) or not isinstance(choice := choices[0], dict):
            return
        if not self._started:
            self._start(Start(as_text(event.get("id")), as_text(event.get("model"))))
        message = choice.get("delta") or choice.get("message")
        if isinstance(message, dict):
            text = message.get("content")
            if len(message) == 1 and text and isinstance(text, str) and not self._reasoning_field:
                self._emit(TextDelta(text))  # the fast path, which nearly every chunk takes
            else:
                self._read_message(message, is_whole="delta" not in choice)
        if reason := choice.get("finish_reason"):
            self._end_reasoning()
            self._note_reason(str(reason))

    def _read_message(self, message: Json, *, is_whole: bool) -> None:
        self._read_reasoning(message)
        content = message.get("content")
        self._emit_text(as_text(content) or as_text(as_dict(message.get("audio")).get("transcript")))
        for part in dicts_in(content):  # Mistral sends a list of parts
            if part.get("type") not in _PART_TYPES:
                self._note_unknown_block(part["type"])
            thought = "".join(as_text(piece.get("text")) for piece in dicts_in(part.get("thinking")))
            self._emit_reasoning(thought, "content")
            self._emit_text(as_text(part.get("text")))
        self._emit_text(as_text(message.get("refusal")), refusal=True)
        for image in dicts_in(message.get("images")):
            address = as_text(as_dict(image.get("image_url")).get("url"))
            if ";base64," in address[:100] and isinstance(read := media.located(address, "image", ""), Media):
                self._emit(read)
        for annotation in dicts_in(message.get("annotations")):
            if cited := read_citation(as_dict(annotation.get("url_citation"))):
                self._citations.append(cited)
        legacy_calls = [{"function": function}] if (function := as_dict(message.get("function_call"))) else []
        for piece in dicts_in(message.get("tool_calls")) or legacy_calls:
            self._end_reasoning()
            self._add_to_call(self._open_call(OpenCall()) if is_whole else self._call_for(piece), piece)

    def _read_reasoning(self, message: Json) -> None:
        field = "reasoning_content" if message.get("reasoning_content") else "reasoning"
        self._emit_reasoning(as_text(message.get(field)), field)
        if details := dicts_in(message.get("reasoning_details")):
            self._details += details
            self._reasoning_field = "reasoning_details"
        for block in dicts_in(message.get("thinking_blocks")):
            # In a stream, the signature comes in a block of its own after the text.
            if opaque_state := thinking_state(
                {**block, "thinking": block.get("thinking") or "".join(self._thoughts)}, self._issuer
            ):
                self._emit(opaque_state)
                self._reasoning_field, self._thoughts = "", []

    def _emit_reasoning(self, text: str, field: str) -> None:
        if text:
            self._reasoning_field = self._reasoning_field or field
            self._thoughts.append(text)
            self._emit(ReasoningDelta(text))

    def _emit_text(self, text: str, *, refusal: bool = False) -> None:
        if text:
            self._end_reasoning()
            self._emit(TextDelta(text, refusal))

    def _end_reasoning(self) -> None:
        """Ends the current reasoning, if any, by emitting its opaque state.

        The state records the provider and the field that the reasoning came in. It also holds any `reasoning_details`,
        which OpenRouter needs back on the next turn.
        """
        if not self._reasoning_field:
            return
        data = ""
        if self._details:
            joined = assemble_stream([{"choices": [{"delta": {"reasoning_details": self._details}}]}], done=True)
            data = orjson.dumps(joined["choices"][0]["message"]["reasoning_details"]).decode()
        self._emit(OpaqueState("chat", data, self._issuer, self._reasoning_field))
        self._reasoning_field, self._thoughts, self._details = "", [], []

    def _call_for(self, piece: Json) -> OpenCall:
        """Returns the tool call that a streamed piece belongs to, and opens a new call if there is none."""
        index, call_id = piece.get("index"), as_text(piece.get("id"))
        name = _function(piece).get("name")
        if isinstance(index, int):
            call = self._calls.get(index)
            if call and name and call.name and (call_id != call.id if call_id else call.is_whole()):
                call = None  # some hosts number every call 0
        elif call_id:
            call = self._calls.get(call_id)
        else:  # only a name starts a call; arguments and a lone signature belong to the last one
            call = None if name else self._latest_call
        call = self._latest_call = call or self._open_call(OpenCall())
        self._calls[index if isinstance(index, int) else call_id] = call
        return call

    def _add_to_call(self, call: OpenCall, piece: Json) -> None:
        if piece.get("custom"):  # custom tool calls occur only in relayed replies
            self._note_unknown_block("custom")
        function = _function(piece)
        call_id, carried = opaque.split_id(as_text(piece.get("id")))
        call.id = call.id or call_id
        call.name = call.name or as_text(function.get("name"))
        if arguments := function.get("arguments"):
            call.pieces.append(arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode())
        if signature := thought_signature(piece) or (carried and carried[0].data):
            call.opaque_state = OpaqueState("gemini", signature, self._issuer, "call")

    def finish(self) -> list[Event]:
        self._end_reasoning()
        return super().finish()


def _function(piece: Json) -> Json:
    return as_dict(piece.get("function"))


def read_citation(cited: Json) -> Citation | None:
    """Returns the Citation for a chat or Responses `url_citation`, or None if it has no URL."""
    if not (url := as_text(cited.get("url"))):
        return None
    start, end = as_count(cited.get("start_index")), as_count(cited.get("end_index"))
    return Citation(url, as_text(cited.get("title")), start, end)
