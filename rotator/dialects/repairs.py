"""Repairs a reply's neutral events where a model has clearly used the wrong format. Ambiguous text is left alone."""

import re
from collections.abc import Callable
from enum import Enum, auto

from rotator.dialects.events import ArgumentsDelta, CallStart, Event, Finish, ReasoningDelta, Start, TextDelta
from rotator.dialects.form import Json, Prompt
from rotator.dialects.lenient import is_json
from rotator.dialects.opaque import OpaqueState
from rotator.dialects.printed_calls import OPENINGS, printed_calls
from rotator.dialects.tools import function_name
from rotator.dialects.writing import new_id

THINK, END_THINK = "<think>", "</think>"
_FENCE = "```"
_FENCED = re.compile(r"```(?:json)?(.*)```", re.S | re.I)


class TextKind(Enum):
    """What kind of text a reply has, judged by how it begins."""

    UNDECIDED = auto()
    THOUGHTS = auto()  # it is inside a leading think block, so what follows that will decide
    ORDINARY = auto()
    MARKUP = auto()  # it may need a repair, which is known only once the text is complete


def is_ordinary(text: str) -> bool:
    """Returns whether a reply's first character already shows that it is not markup."""
    return text.lstrip()[:1] not in "<[{`"


class Opening:
    """Classifies a reply's text from its first characters. For ordinary text, one character is enough."""

    def __init__(self, prompt: Callable[[], Prompt]) -> None:
        """`prompt` is called only if the text begins unusually, since it may have to read the request."""
        self._prompt, self._is_in_thoughts = prompt, False
        self.text = ""  # so far, without any leading think block

    def add(self, text: str) -> TextKind:
        """Takes the next piece of text, and returns what is known of its kind so far."""
        self.text += text
        if not self._is_in_thoughts and is_ordinary(self.text):
            return TextKind.ORDINARY
        if not (marks := self._marks()):
            return TextKind.ORDINARY
        if self._is_in_thoughts or self.text.lstrip().startswith(THINK):
            _, end, rest = self.text.partition(END_THINK)
            self._is_in_thoughts, self.text = not end, rest if end else self.text[-len(END_THINK) :]
            if self._is_in_thoughts:
                return TextKind.THOUGHTS
        start = "".join(self.text[:256].split())
        if start.startswith(marks):
            return TextKind.MARKUP
        may_become_one = len(self.text) < 256 and any(mark.startswith(start) for mark in (*marks, THINK))
        return TextKind.UNDECIDED if may_become_one else TextKind.ORDINARY

    def _marks(self) -> tuple[str, ...]:
        """Returns the prefixes that count as markup for this request."""
        prompt = self._prompt()
        # An answer that must be JSON may have the shape of a call by chance.
        calls = [mark for mark in OPENINGS if not (prompt.output and mark[0] == "{")] if prompt.tools else []
        return (*calls, _FENCE) if prompt.output else tuple(calls)


class MarkupRepairer:
    """Turns text that is nothing but printed tool calls into real calls, and strips the fence from requested JSON."""

    def __init__(self, prompt: Prompt) -> None:
        self._prompt, self._opening = prompt, Opening(lambda: prompt)
        self._kind = TextKind.UNDECIDED
        self._held: list[Event] = []
        self._thoughts_held = 0  # characters
        self.has_repaired = False

    def feed(self, events: list[Event]) -> list[Event]:
        if self._kind is TextKind.ORDINARY:
            return events
        return [passed for event in events for passed in self._take(event)]

    def _take(self, event: Event) -> list[Event]:
        if self._kind is TextKind.ORDINARY or (
            not self._held and isinstance(event, Start | ReasoningDelta | OpaqueState)
        ):
            return [event]
        self._held.append(event)
        match event:
            case TextDelta(refusal=False) if self._kind is not TextKind.MARKUP:
                self._kind = self._opening.add(event.text)
                self._thoughts_held = len(self._held_text()) - len(self._opening.text)
            case TextDelta(refusal=False) | OpaqueState():
                pass
            case Finish(stop="stop") if self._kind is TextKind.MARKUP:
                return self._repaired(event) or self._held
            case _:
                self._kind = TextKind.ORDINARY
        if self._kind in (TextKind.UNDECIDED, TextKind.MARKUP):
            return []
        held, self._held = self._held, []
        return held

    def _held_text(self) -> str:
        return "".join(event.text for event in self._held if isinstance(event, TextDelta))

    def _repaired(self, finish: Finish) -> list[Event]:
        whole = self._held_text()
        thoughts, text = whole[: self._thoughts_held], whole[self._thoughts_held :].strip()
        events: list[Event] = [TextDelta(thoughts)] if thoughts else []
        if (fenced := _FENCED.fullmatch(text)) and is_json(fenced[1]):
            events.append(TextDelta(fenced[1].strip()))
        elif calls := printed_calls(text, _callable_schemas(self._prompt)):
            names = {tool.name: function_name(tool.name, tool.namespace) for tool in self._prompt.tools}
            for name, arguments in calls:
                events += [CallStart(new_id("call_"), names.get(name, name)), ArgumentsDelta(arguments)]
            finish = Finish("tool_calls", finish.tokens)
        else:
            return []
        self.has_repaired = True
        return [*events, *(event for event in self._held if isinstance(event, OpaqueState)), finish]


def _callable_schemas(prompt: Prompt) -> dict[str, Json]:
    """Returns the schemas of the functions that the model may call, by the client's name and by any that we gave."""
    choice = prompt.tool_choice
    if choice and choice.mode == "none":
        return {}
    return {
        name: tool.schema or {}
        for tool in prompt.tools
        if tool.kind == "function" and not (choice and choice.names and tool.name not in choice.names)
        for name in (tool.name, function_name(tool.name, tool.namespace))
    }


class _Place(Enum):
    """The position in a reply's text, relative to its think block."""

    BEFORE = auto()
    INSIDE = auto()
    JUST_AFTER = auto()
    PAST = auto()


class ThoughtSplitter:
    """Turns a think block at the very start of the text into reasoning, however the tags are split."""

    def __init__(self) -> None:
        self._place, self._held = _Place.BEFORE, ""
        self._has_thought = False

    @property
    def _is_past(self) -> bool:
        return self._place is _Place.PAST

    def feed(self, events: list[Event]) -> list[Event]:
        if self._is_past:
            return events
        passed: list[Event] = []
        for event in events:
            if self._is_past or isinstance(event, Start | ReasoningDelta | OpaqueState):
                passed.append(event)
            elif isinstance(event, TextDelta) and not event.refusal:
                self._held += event.text
                passed += self._advance()
            else:
                passed += [*self._flush(), event]
        return passed

    def _advance(self) -> list[Event]:
        passed: list[Event] = []
        if self._place is _Place.BEFORE:
            start = self._held.lstrip()
            if not start.startswith(THINK):
                return [] if THINK.startswith(start) else self._flush()
            self._place, self._held = _Place.INSIDE, start.removeprefix(THINK)
        if self._place is _Place.INSIDE:
            thought, end, rest = (self._held if self._has_thought else self._held.lstrip()).partition(END_THINK)
            if end:
                self._place, self._held, thought = _Place.JUST_AFTER, rest, thought.rstrip()
            else:
                thought, self._held = _before_possible_end(thought)
            if thought:
                self._has_thought = True
                passed.append(ReasoningDelta(thought))
        if self._place is _Place.JUST_AFTER:
            self._held = self._held.lstrip()
            passed += self._flush() if self._held else []
        return passed

    def _flush(self) -> list[Event]:
        event = ReasoningDelta(self._held) if self._place is _Place.INSIDE else TextDelta(self._held)
        self._place = _Place.PAST
        return [event] if event.text else []


def _before_possible_end(thought: str) -> tuple[str, str]:
    """Splits off what may be the start of the closing tag, with the white space before it."""
    tag_at = thought.rfind("<")
    sure = (thought[:tag_at] if tag_at >= 0 and END_THINK.startswith(thought[tag_at:]) else thought).rstrip()
    return sure, thought[len(sure) :]
