"""Reads a Gemini reply, whole or streamed, into neutral events."""

import re
from typing import Any

import orjson

from rotator.dialects import media
from rotator.dialects.events import Citation, Event, ReasoningDelta, Start, TextDelta
from rotator.dialects.fields import as_dict, as_text, dicts_in
from rotator.dialects.fitting import Fitting
from rotator.dialects.form import Json, Media
from rotator.dialects.gemini.read_request import HOSTED_STEPS, PART_METADATA
from rotator.dialects.opaque import OpaqueState
from rotator.dialects.reply_reader import OpenCall, ReplyReader
from rotator.dialects.usage import gemini_tokens

_PATH_STEP = re.compile(r"\.([^.\[]+)|\[(\d{1,6})\]")


class GeminiReader(ReplyReader):
    """Reads the first candidate of a reply. A whole reply has the same shape as one stream event."""

    def __init__(self, fitting: Fitting) -> None:
        super().__init__(fitting)
        self._usage: Any = None
        self._text_state: OpaqueState | None = None  # held until the text ends, so as not to split the text in two
        self._call: OpenCall | None = None  # the call whose arguments are still arriving
        self._arguments: Json = {}

    def read_whole(self, reply: Json) -> None:
        self.read_event(reply)

    def read_event(self, event: Json) -> None:
        self._usage = event.get("usageMetadata") or self._usage
        if not self._started:
            start = Start(as_text(event.get("responseId")), as_text(event.get("modelVersion")))
            start.input_tokens = gemini_tokens(as_dict(self._usage)).input
            self._start(start)
        if "promptFeedback" in event and as_dict(event["promptFeedback"]).get("blockReason"):
            self._note_reason("SAFETY")
        for candidate in dicts_in(event.get("candidates"))[:1]:
            for part in dicts_in(as_dict(candidate.get("content")).get("parts")):
                self._read_part(part)
            if "finishReason" in candidate:
                self._note_reason(as_text(candidate["finishReason"]))
            if "groundingMetadata" in candidate:
                self._read_sources(as_dict(candidate["groundingMetadata"]))

    def finish(self) -> list[Event]:
        self._tokens = gemini_tokens(as_dict(self._usage))
        self._end_text()
        self._end_call()
        return super().finish()

    def _read_part(self, part: Json) -> None:
        signature = as_text(part.get("thoughtSignature"))
        if text := as_text(part.get("text")):
            self._emit(ReasoningDelta(text) if part.get("thought") else TextDelta(text))
        elif "functionCall" in part:
            self._read_call(as_dict(part["functionCall"]), signature)
            return
        elif blob := as_dict(part.get("inlineData")):
            mime = as_text(blob.get("mimeType"))
            self._emit(Media(media.kind_of(mime), "", mime, as_text(blob.get("data"))))
        elif "text" not in part:
            for name in part.keys() - HOSTED_STEPS - PART_METADATA:
                if part[name]:
                    self._note_unknown_block(name)
            return
        if signature:
            self._text_state = OpaqueState("gemini", signature, self._issuer, "text")

    def _end_text(self) -> None:
        if self._text_state:
            self._emit(self._text_state)
            self._text_state = None

    def _read_call(self, call: Json, signature: str) -> None:
        if name := as_text(call.get("name")):
            self._end_text()
            self._end_call()
            opaque_state = OpaqueState("gemini", signature, self._issuer, "call") if signature else None
            self._call = self._open_call(OpenCall(as_text(call.get("id")), name, opaque_state=opaque_state))
            self._arguments = dict(as_dict(call.get("args")))
        for piece in dicts_in(call.get("partialArgs")):
            _add_argument(self._arguments, piece)
        if not call.get("willContinue"):
            self._end_call()

    def _end_call(self) -> None:
        if self._call:
            self._call.pieces.append(orjson.dumps(self._arguments).decode())
            self._call = None

    def _read_sources(self, grounding: Json) -> None:
        for chunk in dicts_in(grounding.get("groundingChunks")):
            page = as_dict(chunk.get("web"))
            if url := as_text(page.get("uri")):
                self._citations.append(Citation(url, as_text(page.get("title"))))


def _add_argument(arguments: Json, piece: Json) -> None:
    """Stores one streamed piece of a call's arguments in `arguments`.

    Vertex streams arguments as values at paths such as `$.stops[0].city`. A string may come in several pieces.
    """
    steps: list[Any] = [name or int(index) for name, index in _PATH_STEP.findall(as_text(piece.get("jsonPath")))]
    holder: Any = arguments
    for position, step in enumerate(steps):
        if isinstance(step, int) and isinstance(holder, list):
            holder += [None] * (step + 1 - len(holder))
        elif isinstance(step, str) and isinstance(holder, dict):
            holder.setdefault(step, None)
        else:
            return
        held = holder[step]
        if position + 1 < len(steps):
            holder[step] = held or ([] if isinstance(steps[position + 1], int) else {})
            holder = holder[step]
        elif "stringValue" in piece:
            holder[step] = as_text(held) + as_text(piece["stringValue"])
        else:
            holder[step] = piece.get("numberValue", piece.get("boolValue"))
