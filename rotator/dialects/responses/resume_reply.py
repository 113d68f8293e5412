"""Writes the rest of a Responses stream that was cut, after the caller got its beginning from an earlier call."""

from rotator.dialects import opaque
from rotator.dialects.events import Event, ReasoningDelta, TextDelta
from rotator.dialects.fields import as_count, as_dict, as_text
from rotator.dialects.form import Json
from rotator.dialects.opaque import OpaqueState
from rotator.dialects.responses.write_reply import ResponsesWriter
from rotator.dialects.writing import Recipient

_Events = list[tuple[str, Json]]  # pairs of an event's type and its fields
# For each type of part: the item's field that lists it, and the type prefixes of its part events and its text events.
_PARTS = {
    "output_text": ("content", "response.content_part", "response.output_text"),
    "reasoning_text": ("content", "response.content_part", "response.reasoning_text"),
    "summary_text": ("summary", "response.reasoning_summary_part", "response.reasoning_summary_text"),
}
_TEXT_EVENTS = {text_events: kind for kind, (_, _, text_events) in _PARTS.items()}


class _CutItem:
    """The message or reasoning item that was open when the stream was cut, as the caller has it so far."""

    def __init__(self, item: Json, index: int) -> None:
        self.is_message = item.get("type") == "message"
        self.item: Json = item | ({"content": []} if self.is_message else {"summary": []})
        self._index = index
        self._part: Json = {}  # the open part, or empty if there is none
        self._pieces: list[str] | None = None  # the open part's text so far, or None once that text is done

    def follow(self, event: Json) -> None:
        """Updates the item from an event that the caller has already received."""
        subject, _, step = as_text(event.get("type")).rpartition(".")
        if subject.endswith("_part") and step == "added" and as_dict(event.get("part")).get("type") in _PARTS:
            self._add_part(event["part"]["type"])
        elif subject.endswith("_part") and step == "done":
            self._end_part()
        elif subject in _TEXT_EVENTS and step == "delta":
            self.add_text(as_text(event.get("delta")), _TEXT_EVENTS[subject])
        elif subject in _TEXT_EVENTS and step == "done":
            self._end_text()

    def add_text(self, text: str, kind: str) -> _Events:
        """Adds text to the open part, or else to a new part of type `kind`. Returns the events to send."""
        events = self._add_part(kind) if self._pieces is None else []
        assert self._pieces is not None
        self._pieces.append(text)
        return [*events, self._text_event("delta", delta=text)]

    @property
    def has_open_text(self) -> bool:
        return self._pieces is not None

    def end(self, state: OpaqueState | None) -> _Events:
        """Completes the item, and returns the events that close it."""
        events = self._end_part()
        self.item |= {"status": "completed"}
        if not self.is_message:  # its provider never finished it, so a token marks it as ours when it is sent back
            self.item["encrypted_content"] = opaque.pack([state] if state else [])
        return [*events, ("response.output_item.done", {"output_index": self._index, "item": self.item})]

    def _add_part(self, kind: str) -> _Events:
        events = self._end_part()
        self._part, self._pieces = {"type": kind, "text": ""} | ({"annotations": []} if self.is_message else {}), []
        self.item[_PARTS[kind][0]] = [*(self.item.get(_PARTS[kind][0]) or ()), self._part]
        return [*events, self._part_event("added")]

    def _end_text(self) -> _Events:
        if self._pieces is None:
            return []
        self._part["text"], self._pieces = "".join(self._pieces), None
        return [self._text_event("done", text=self._part["text"])]

    def _end_part(self) -> _Events:
        events = [*self._end_text(), self._part_event("done")] if self._part else []
        self._part = {}
        return events

    def _place(self) -> Json:
        field = _PARTS[self._part["type"]][0]
        return {
            "item_id": self.item.get("id"),
            "output_index": self._index,
            f"{field}_index": len(self.item[field]) - 1,
        }

    def _part_event(self, step: str) -> tuple[str, Json]:
        return f"{_PARTS[self._part['type']][1]}.{step}", self._place() | {"part": dict(self._part)}

    def _text_event(self, step: str, **fields: str) -> tuple[str, Json]:
        logprobs: Json = {"logprobs": []} if self.is_message else {}
        return f"{_PARTS[self._part['type']][2]}.{step}", self._place() | logprobs | fields


class ResumedResponsesWriter(ResponsesWriter):
    """A ResponsesWriter that first finishes the item that was cut, under that item's original id."""

    def __init__(self, recipient: Recipient, sent: list[Json]) -> None:
        super().__init__(recipient)
        self._cut: _CutItem | None = None
        self._sequence = as_count(sent[-1].get("sequence_number")) or len(sent) - 1
        for event in sent:
            if response := as_dict(event.get("response")):
                self._response = response | {"store": False}  # no provider has stored the whole response
            elif event.get("type") == "response.output_item.added":
                self._keep_cut_item()
                self._cut = _CutItem(as_dict(event.get("item")), len(self._output))
            elif event.get("type") == "response.output_item.done":
                self._cut = None
                self._output[as_count(event.get("output_index")) :] = [as_dict(event.get("item"))]
            elif self._cut:
                self._cut.follow(event)

    def write(self, event: Event) -> bytes:
        if not (cut := self._cut):
            return super().write(event)
        if cut.is_message and isinstance(event, TextDelta) and not event.refusal:
            return self._events(cut.add_text(event.text, "output_text"))
        if not cut.is_message and isinstance(event, ReasoningDelta):
            # The reader separates summary parts with a blank line, which a new part must not begin with.
            text = event.text if cut.has_open_text else event.text.removeprefix("\n\n")
            return self._events(cut.add_text(text, "summary_text"))
        state = event if isinstance(event, OpaqueState) and not cut.is_message else None
        written = self._events(cut.end(state))
        self._keep_cut_item()
        return written if state else written + super().write(event)

    def _keep_cut_item(self) -> None:
        if self._cut:
            self._output.append(self._cut.item)
            self._cut = None

    def _events(self, events: _Events) -> bytes:
        return b"".join(self._event(kind, **fields) for kind, fields in events)
