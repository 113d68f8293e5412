"""Recognises output, the end and errors in replies and streams, whether they are relayed or translated."""

import re
from abc import ABC, abstractmethod

from rotator.dialects import sse
from rotator.dialects.fields import as_dict, dicts_in
from rotator.dialects.form import Json
from rotator.dialects.stops import outcome_of
from rotator.errors import RotatorError

# These find the text that an event adds, without parsing it. Each begins with a literal, which keeps it fast.
_STRING = rb'"(?!")([^"\\]*+(?:\\.[^"\\]*+)*+)"'
_DELTA_FIELDS = rb"(?:content|text|thinking|reasoning|arguments|partial_json|refusal)"
IN_DELTA = re.compile(rb'delta": ?(?:\{[^\n]*?' + _DELTA_FIELDS + rb'": ?)?' + _STRING)
IN_TEXT = re.compile(rb'text": ?' + _STRING)


class Inspector(ABC):
    """Tells how far a reply in one dialect has got. An `event` may be a whole reply or one event of a stream."""

    closing = b""  # what a complete stream ends with
    keep_alive = b": keep-alive\n\n"
    delta_text = IN_DELTA
    call_mark: re.Pattern[bytes]  # matches in every event that begins a tool call, and in few others
    pending: tuple[str, ...] = ()  # finish reasons which say that the answer is to be fetched later

    @abstractmethod
    def has_answer(self, event: Json) -> bool:
        """Returns whether the event holds some of the answer itself, as opposed to reasoning or metadata."""

    @abstractmethod
    def has_reasoning(self, event: Json) -> bool:
        """Returns whether the event holds reasoning. It is called only if `says` is false."""

    @abstractmethod
    def text_of(self, event: Json) -> str:
        """Returns the answer text of the event's first choice."""

    @abstractmethod
    def begins_call(self, event: Json) -> bool:
        """Returns whether an event begins a call of one of the client's tools."""

    @abstractmethod
    def finish_reasons(self, event: Json) -> list[str]: ...

    @abstractmethod
    def error_event(self, error: RotatorError, first: Json, last: Json) -> bytes:
        """Returns the bytes that end a relayed stream with an error.

        `first` and `last` are the first and last events that were sent, if there were any.
        """

    def is_end(self, event: Json) -> bool:
        return bool(self.finish_reasons(event))

    def is_closing(self, event: bytes) -> bool:
        """Returns whether this is the dialect's closing event. Nothing follows it, even on an open connection."""
        return False

    def choices_asked(self, body: Json) -> int:
        """Returns how many choices the request asks for."""
        return 1

    def choices_finished(self, event: Json) -> set[int]:
        """Returns the indexes of the choices that finish in this event."""
        return set()

    def is_output(self, event: Json) -> bool:
        """Returns whether a reply counts as an answer, or an event as a stream's first output."""
        if self.has_answer(event):
            return True
        if self.finish_reasons(event):
            return not self.unexplained(event)
        return self.has_reasoning(event)

    def unexplained(self, event: Json) -> str:
        """Returns the finish reason if it makes an empty answer a failure, and otherwise "".

        Examples are a malformed function call, and `tool_calls` with no call.
        """
        reasons = (reason for reason in self.finish_reasons(event) if reason not in self.pending)
        return next((reason for reason in reasons if outcome_of(reason) in ("failed", "tool_calls")), "")

    def is_filtered(self, event: Json) -> bool:
        """Returns whether the provider's content filter ended the reply."""
        return any(outcome_of(reason) == "filtered" for reason in self.finish_reasons(event))


def is_error(event: Json) -> bool:
    return bool(
        event.get("error")
        or event.get("type") in ("error", "response.failed")
        or event.get("object") == "error"
        or as_dict(event.get("x_groq")).get("error")
        or any(
            choice.get("error") or choice.get("finish_reason") == "error" for choice in dicts_in(event.get("choices"))
        )
    )


def split_at_error(block: bytes) -> tuple[bytes, bytes]:
    """Returns the events before the first error event, and that event's data, which is empty if there is none."""
    if block.rfind(b'error"') >= 0:  # CPython searches backwards twice as fast
        events = sse.events(block)
        for position, event in enumerate(events):
            if b'error"' in event and is_error(sse.parse(event)):
                return b"".join(events[:position]), sse.payload(event)
    return block, b""
