"""The neutral form of a reply: events, and the answer that they add up to.

A reply is a Start, then one part after another, then a Finish. Parts never overlap: a part ends when
an event of another kind comes. An OpaqueState ends the reasoning before it, or stands for hidden reasoning.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from rotator.dialects.form import Media, Reasoning, Text, ToolKind, ToolUse
from rotator.dialects.opaque import OpaqueState

Stop = Literal["stop", "length", "tool_calls", "filtered"]


@dataclass(slots=True)
class Tokens:
    """The tokens that a call used. `input` includes both cache counts, and `output` includes the reasoning."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_written: int = 0
    reasoning: int = 0


@dataclass(slots=True)
class Citation:
    """A web page that the text between two offsets draws on."""

    url: str
    title: str
    start: int = 0
    end: int = 0


@dataclass(slots=True)
class Start:
    """The first event of a reply, with the provider's id for it and the model's name, if the provider gave them."""

    id: str = ""
    model: str = ""
    input_tokens: int = 0


@dataclass(slots=True)
class TextDelta:
    """The next piece of the answer's text."""

    text: str
    refusal: bool = False


@dataclass(slots=True)
class ReasoningDelta:
    """The next piece of the model's reasoning."""

    text: str


@dataclass(slots=True)
class CallStart:
    """The start of a tool call."""

    id: str
    name: str
    kind: ToolKind = "function"
    namespace: str = ""


@dataclass(slots=True)
class ArgumentsDelta:
    """The next piece of the latest tool call's arguments."""

    text: str


@dataclass(slots=True)
class Finish:
    """The last event of a reply, with its stop reason, usage and citations."""

    stop: Stop = "stop"
    tokens: Tokens = field(default_factory=Tokens)
    citations: list[Citation] = field(default_factory=list)


Event = Start | TextDelta | ReasoningDelta | OpaqueState | CallStart | ArgumentsDelta | Media | Finish
AnswerPart = Text | Reasoning | ToolUse | Media


@dataclass(slots=True)
class Answer:
    """A whole reply."""

    start: Start
    parts: list[AnswerPart]
    finish: Finish


def assemble(events: Iterable[Event]) -> Answer:
    """Joins a reply's events into a whole answer."""
    answer = Answer(Start(), [], Finish())
    parts = answer.parts
    for event in events:
        last = parts[-1] if parts else None
        match event:
            case Start():
                answer.start = event
            case TextDelta() if isinstance(last, Text) and last.refusal == event.refusal:
                last.text += event.text
            case TextDelta():
                parts.append(Text(event.text, refusal=event.refusal))
            case ReasoningDelta() if isinstance(last, Reasoning) and not last.opaque_state:
                last.text += event.text
            case ReasoningDelta():
                parts.append(Reasoning(event.text))
            case OpaqueState() if isinstance(last, Reasoning) and not last.opaque_state:
                last.opaque_state = event
            case OpaqueState():
                parts.append(Reasoning(opaque_state=event))
            case CallStart():
                parts.append(ToolUse(event.id, event.name, "", event.kind, event.namespace))
            case ArgumentsDelta() if isinstance(last, ToolUse):
                last.arguments += event.text
            case Media():
                parts.append(event)
            case Finish():
                answer.finish = event
    return answer
