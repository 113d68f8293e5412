"""A chat completion or its chunks, into neutral events."""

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

# The types of the parts of `content`. A reference is Mistral's footnote mark.
_PARTS = (None, "text", "thinking", "reference")


class ChatReader(ReplyReader):
    """Reads the first choice. A whole completion is read as one chunk."""

    def __init__(self, fitting: Fitting) -> None:
        super().__init__(fitting)
        self._calls: dict[int | str, OpenCall] = {}  # by index and by id
        self._latest_call: OpenCall | None = None
        self._reasoning_field = ""  # of thoughts that have no opaque state yet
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
        said = choice.get("delta") or choice.get("message")
        if isinstance(said, dict):
            text = said.get("content")
            if len(said) == 1 and text and isinstance(text, str) and not self._reasoning_field:
                self._emit(TextDelta(text))  # nearly every chunk
            else:
                self._read_message(said, is_whole="delta" not in choice)
        if reason := choice.get("finish_reason"):
            self._seal_reasoning()
            self._note_reason(str(reason))

    def _read_message(self, said: Json, *, is_whole: bool) -> None:
        self._read_reasoning(said)
        content = said.get("content")
        self._say(as_text(content) or as_text(as_dict(said.get("audio")).get("transcript")))
        for part in dicts_in(content):  # Mistral
            if part.get("type") not in _PARTS:
                self._refuse_block(part["type"])
            self._think("".join(as_text(piece.get("text")) for piece in dicts_in(part.get("thinking"))), "content")
            self._say(as_text(part.get("text")))
        self._say(as_text(said.get("refusal")), refusal=True)
        for image in dicts_in(said.get("images")):
            address = as_text(as_dict(image.get("image_url")).get("url"))
            if ";base64," in address[:100] and isinstance(read := media.located(address, "image", ""), Media):
                self._emit(read)
        for annotation in dicts_in(said.get("annotations")):
            if cited := read_citation(as_dict(annotation.get("url_citation"))):
                self._citations.append(cited)
        retired_form = [{"function": function}] if (function := as_dict(said.get("function_call"))) else []
        for piece in dicts_in(said.get("tool_calls")) or retired_form:
            self._seal_reasoning()
            self._add_to_call(self._open_call(OpenCall()) if is_whole else self._call_for(piece), piece)

    def _read_reasoning(self, said: Json) -> None:
        field = "reasoning_content" if said.get("reasoning_content") else "reasoning"
        self._think(as_text(said.get(field)), field)
        if details := dicts_in(said.get("reasoning_details")):
            self._details += details
            self._reasoning_field = "reasoning_details"
        for block in dicts_in(said.get("thinking_blocks")):
            # In a stream, the signature comes in a block of its own after the text.
            if opaque_state := thinking_state(
                {**block, "thinking": block.get("thinking") or "".join(self._thoughts)}, self._issuer
            ):
                self._emit(opaque_state)
                self._reasoning_field, self._thoughts = "", []

    def _think(self, text: str, field: str) -> None:
        if text:
            self._reasoning_field = self._reasoning_field or field
            self._thoughts.append(text)
            self._emit(ReasoningDelta(text))

    def _say(self, text: str, *, refusal: bool = False) -> None:
        if text:
            self._seal_reasoning()
            self._emit(TextDelta(text, refusal))

    def _seal_reasoning(self) -> None:
        """Record who thought and in which field, and OpenRouter's `reasoning_details`, which it needs back."""
        if not self._reasoning_field:
            return
        data = ""
        if self._details:
            joined = assemble_stream([{"choices": [{"delta": {"reasoning_details": self._details}}]}], done=True)
            data = orjson.dumps(joined["choices"][0]["message"]["reasoning_details"]).decode()
        self._emit(OpaqueState("chat", data, self._issuer, self._reasoning_field))
        self._reasoning_field, self._thoughts, self._details = "", [], []

    def _call_for(self, piece: Json) -> OpenCall:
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
        if piece.get("custom"):  # only a relayed reply has one
            self._refuse_block("custom")
        function = _function(piece)
        call_id, carried = opaque.split_id(as_text(piece.get("id")))
        call.id = call.id or call_id
        call.name = call.name or as_text(function.get("name"))
        if arguments := function.get("arguments"):
            call.pieces.append(arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode())
        if signature := thought_signature(piece) or (carried and carried[0].data):
            call.opaque_state = OpaqueState("gemini", signature, self._issuer, "call")

    def finish(self) -> list[Event]:
        self._seal_reasoning()
        return super().finish()


def _function(piece: Json) -> Json:
    return as_dict(piece.get("function"))


def read_citation(cited: Json) -> Citation | None:
    """From a `url_citation`, of chat or of Responses."""
    if not (url := as_text(cited.get("url"))):
        return None
    start, end = as_count(cited.get("start_index")), as_count(cited.get("end_index"))
    return Citation(url, as_text(cited.get("title")), start, end)
