"""Checks that a sequel continues the text that the caller has received, and trims the part that it repeats.

The sequel must begin by repeating the quote (see `sequel`). None of its text is passed on until it has.
"""

import re
from dataclasses import astuple, replace
from operator import add

from rotator.dialects.events import CallStart, Event, Finish, ReasoningDelta, Start, TextDelta, Tokens
from rotator.dialects.form import Prompt
from rotator.dialects.lenient import is_json
from rotator.dialects.opaque import OpaqueState
from rotator.dialects.reply_reader import UntranslatableReplyError
from rotator.dialects.sequel import ContinuationMethod, Sequel

# A sequel has restarted the answer if the quote is followed by this many of the answer's first characters.
RESTART_LENGTH = 24
_FINISHED = re.compile(r"([.!?。！？][\"'”)*]*|```)\s*\Z")  # noqa: RUF001


class UnprovedSeamError(UntranslatableReplyError):
    """A sequel does not go on from where the answer was cut."""


class Seam:
    """Filters one sequel's neutral events.

    Its text must begin with a suffix of the sent text that is at least as long as the quote. A model cannot be asked
    to repeat its reasoning, so new reasoning is passed on only if it begins with the reasoning that was sent.
    Otherwise it is left out, and the answer follows.
    """

    def __init__(self, sequel: Sequel, prompt: Prompt) -> None:
        self._sequel, self._prompt, self._sent, self._quote = sequel, prompt, sequel.sent, sequel.quote
        self._is_proved = not self._sent.text
        self._owes_call = sequel.owes_tool_call and bool(self._sent.text.strip())
        self._received = ""  # the sequel's text, collected until the seam is proved
        self._added: list[str] = []
        # The sent reasoning that the sequel has yet to repeat; None if its reasoning is to be left out.
        self._thoughts_due: str | None = self._sent.thoughts if self._sent.is_thinking else None
        self._held: list[Event] = []  # held until the sequel begins the tool call that was cut
        self._states: list[OpaqueState] = []  # sent with the next tool call, since the next turn may need them

    def feed(self, events: list[Event]) -> list[Event]:
        """Returns the events that are new to the caller. Raises UnprovedSeamError."""
        for event in events:
            self._held += self._new_in(event)
        if self._owes_call:
            return []
        passed, self._held = self._held, []
        return passed

    def _new_in(self, event: Event) -> list[Event]:
        match event:
            case Start():
                return [] if self._sent.events else [event]
            case ReasoningDelta():
                return self._new_thoughts(event.text)
            case OpaqueState() if not self._sent.is_thinking:
                is_needed = event.holds_state and (event.label == "call" or not self._prompt.echoes_reasoning)
                self._states += [event] if is_needed else []
                return []
            case OpaqueState():
                return [event]
            case TextDelta(refusal=False) if self._is_proved:
                return self._add_text(event.text)
            case TextDelta(refusal=False):
                self._received += event.text
                return self._past_the_quote(has_ended=False)
        text = [] if self._is_proved else self._past_the_quote(has_ended=True)
        if isinstance(event, CallStart):
            states, self._states, self._owes_call = self._states, [], False
            return [*text, *states, event]
        return [*text, self._finish(event) if isinstance(event, Finish) else event]

    def _new_thoughts(self, text: str) -> list[Event]:
        due = self._thoughts_due
        if due is None or not (text.startswith(due) or due.startswith(text)):
            self._thoughts_due = None
            return []
        self._thoughts_due, new = due[len(text) :], text[len(due) :]
        return [ReasoningDelta(new)] if new else []

    def _add_text(self, text: str) -> list[Event]:
        self._added.append(text)
        return [TextDelta(text)] if text else []

    def _past_the_quote(self, *, has_ended: bool) -> list[Event]:
        """Returns the text after the quote once the seam is proved, and nothing until then."""
        rest = self._rest_at_the_end() if has_ended else self._rest()
        if rest is None:
            return []
        opening, start = self._sent.text.lstrip()[:RESTART_LENGTH], rest.lstrip()
        if (
            self._sequel.way is ContinuationMethod.REPEAT
            and len(opening) == RESTART_LENGTH
            and self._sent.text.count(opening) == 1
        ):
            if start.startswith(opening):
                raise UnprovedSeamError("The continuation started the answer again.")
            if opening.startswith(start) and not has_ended:
                return []
        self._is_proved = True
        return self._add_text(rest)

    def _rest(self) -> str | None:
        """Returns the text received after the quote, or None while the quote may still come."""
        sent, received = self._sent.text, self._received.lstrip()
        if not self._quote:  # only white space was sent
            return None if sent.startswith(self._received) else self._received.removeprefix(sent)
        repeated, quote, rest = received.partition(self._quote)
        if not (sent.endswith(repeated + quote) if quote else received in sent):
            raise UnprovedSeamError("The continuation did not repeat the last words that were sent.")
        return rest if quote else None

    def _rest_at_the_end(self) -> str:
        received = self._received.strip()
        is_whole_quote = self._sent.text.rstrip().endswith(received) and len(received) >= len(self._quote.rstrip())
        if is_whole_quote or (self._owes_call and not received):
            return ""
        if (rest := self._rest()) is None:
            raise UnprovedSeamError("The continuation ended before it had repeated the last words that were sent.")
        return rest

    def _finish(self, finish: Finish) -> Finish:
        if self._owes_call:
            raise UnprovedSeamError("The continuation did not make the tool call that had begun.")
        if finish.stop == "stop" and self._sent.text.strip() and not self._is_whole():
            raise UnprovedSeamError("The continuation stopped where the answer was not whole.")
        tokens = Tokens(*map(add, astuple(finish.tokens), astuple(self._sequel.used)))
        # The offsets of citations are those of the sequel's own text.
        shift = len(self._sent.text) + sum(map(len, self._added[:1])) - len(self._received) if self._received else 0
        cited = [
            replace(one, start=one.start + shift, end=one.end + shift) if one.end else one for one in finish.citations
        ]
        return Finish(finish.stop, tokens, cited)

    def _is_whole(self) -> bool:
        """Returns whether the joined answer looks complete.

        A model that was asked to repeat some words may stop right after them, in the middle of the answer.
        """
        sent, added = self._sent.text, "".join(self._added)
        if self._prompt.output and sent.lstrip()[0] in "{[":
            return is_json(sent + added)
        return self._sequel.way is not ContinuationMethod.REPEAT or bool(added.strip() or _FINISHED.search(sent[-20:]))
