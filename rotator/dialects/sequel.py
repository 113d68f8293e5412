"""Builds the request for the rest of an answer that was cut.

Every way of asking makes the model write some of the sent text again. That repeat, the quote, is the proof that its
reply joins on; seam.py checks it.
"""

from enum import Enum, auto
from typing import NamedTuple

from rotator.dialects import requests
from rotator.dialects.events import Tokens
from rotator.dialects.fields import camel_case
from rotator.dialects.form import Json, Prompt
from rotator.dialects.transcript import Sent
from rotator.model.request import GENERATE_CONTENT, RESPONSES

# All in characters.
REPEAT_QUOTE, PREFILL_QUOTE = 40, 12
TOO_SHORT_TO_QUOTE = 8  # any reply might begin with so little
MAX_WORD = 24
MIN_CAP = 16  # tokens

_CONTEXT_FIELDS = ("system", "instructions", "systemInstruction", "previous_response_id", "cachedContent")

_GO_ON = (
    "Your answer was cut off after the words below. Begin your reply by repeating exactly those words, and then go on "
    "with the rest of the answer, as if nothing had happened. Make any tool calls that you meant to. Add no comment."
)
_WRITE_AGAIN = (
    "Your answer was cut off after the words below. Write it again from its first character, exactly as it was, and "
    "then go on to its end. Add no comment."
)


class Way(Enum):
    """How the rest of an answer is asked for."""

    REPEAT = auto()  # the sent text is the assistant's turn, and a user's turn asks for its last words and the rest
    PREFILL = auto()  # the assistant's turn is left open just before those words; newer models refuse this
    RESTART = auto()  # the request goes as it was, and all of the sent text must come again


class Sequel(NamedTuple):
    """One try at the rest of an answer."""

    sent: Sent
    way: Way
    owes_call: bool  # a tool call had begun after the text, so that is complete
    used: Tokens  # by the calls so far

    @property
    def quote(self) -> str:
        """Returns the end of the sent text. It occurs only once there, so a repeat cannot be mistaken for a restart."""
        text = self.sent.text.lstrip()
        length = {Way.REPEAT: REPEAT_QUOTE, Way.PREFILL: PREFILL_QUOTE, Way.RESTART: len(text)}[self.way]
        while (start := len(text.rstrip()) - length) > 0:
            word_at = max(text.rfind(space, max(start - MAX_WORD, 0), start + 1) for space in " \n")
            quote = text[start if word_at < 0 else word_at :].lstrip()
            if text.find(quote) == len(text) - len(quote):
                return quote
            length *= 2
        return text


def ways_to_ask(sent: Sent, prompt: Prompt) -> list[Way]:
    """Returns the ways to try, the likeliest first."""
    if not (text := sent.text.strip()):
        return [Way.RESTART]
    if len(text) < TOO_SHORT_TO_QUOTE:
        return [Way.RESTART, Way.REPEAT]
    # A model that is held to a format can only begin at the beginning.
    return [Way.REPEAT, Way.RESTART] if prompt.output else [Way.REPEAT, Way.PREFILL, Way.RESTART]


def sequel_request(route: str, body: Json, prompt: Prompt, sequel: Sequel) -> Json:
    """Returns the request in the caller's own dialect, so that it is planned for each target like any other."""
    text, quote = sequel.sent.text, sequel.quote
    before = text[: len(text) - len(quote)].rstrip()
    if sequel.way is Way.REPEAT:
        asking = f"{_WRITE_AGAIN if prompt.output else _GO_ON}\n\n{quote}"
        added = [_turn(route, "assistant", text), _turn(route, "user", asking)]
    elif sequel.way is Way.PREFILL and before:
        added = [_turn(route, "assistant", before)]
    else:
        return body
    turns = body.get(field := _turns_field(route)) or []
    if not isinstance(turns, list):
        turns = [_turn(route, "user", turns) if isinstance(turns, str) else turns]
    body = body | {field: [*turns, *added]}
    if (cap := requests.output_tokens(body)) > MIN_CAP and not (prompt.output or prompt.thinking):
        # A word is at least a token, so the answer never ends sooner than it would have.
        return requests.with_cap(route, body, max(cap - len(before.split()), MIN_CAP))
    return body


def without_turns(route: str, body: Json) -> Json:
    """Returns the request with one short turn. It is quick to read, and still says what kind of reply is wanted."""

    kept = {
        name: value
        for name, value in body.items()
        if name not in _CONTEXT_FIELDS and camel_case(name) not in _CONTEXT_FIELDS
    }
    return kept | {_turns_field(route): [_turn(route, "user", ".")]}


def _turns_field(route: str) -> str:
    return {RESPONSES: "input", GENERATE_CONTENT: "contents"}.get(route, "messages")


def _turn(route: str, role: str, text: str) -> Json:
    if route == GENERATE_CONTENT:
        return {"role": "model" if role == "assistant" else role, "parts": [{"text": text}]}
    return {"role": role, "content": text}
