"""Builds a sequel: the request for the rest of an answer that was cut.

Every way of asking makes the model write the end of the sent text again. That text is the quote, and `seam` checks it
to prove that the new reply continues the old one.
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
MIN_QUOTE = 8  # a shorter quote proves little, since any reply might begin with it
MAX_WORD = 24  # how far back a quote is extended so that it starts at a word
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


class ContinuationMethod(Enum):
    """How the rest of an answer is asked for."""

    REPEAT = auto()  # the sent text is the assistant's turn, and a user's turn asks for its last words and the rest
    PREFILL = auto()  # the assistant's turn is left open just before those words; newer models refuse this
    RESTART = auto()  # the original request is sent again, and the reply must repeat all of the sent text


class Sequel(NamedTuple):
    """One attempt to get the rest of an answer."""

    sent: Sent
    way: ContinuationMethod
    owes_tool_call: bool  # the cut came inside a tool call, so the text is complete and the sequel must make a call
    used: Tokens  # the tokens that the earlier calls used

    @property
    def quote(self) -> str:
        """Returns the end of the sent text, which the model must repeat.

        It is lengthened until it occurs only once in that text, so a repeat cannot be mistaken for a restart.
        """
        text = self.sent.text.lstrip()
        length = {
            ContinuationMethod.REPEAT: REPEAT_QUOTE,
            ContinuationMethod.PREFILL: PREFILL_QUOTE,
            ContinuationMethod.RESTART: len(text),
        }[self.way]
        while (start := len(text.rstrip()) - length) > 0:
            word_at = max(text.rfind(space, max(start - MAX_WORD, 0), start + 1) for space in " \n")
            quote = text[start if word_at < 0 else word_at :].lstrip()
            if text.find(quote) == len(text) - len(quote):
                return quote
            length *= 2
        return text


def ways_to_ask(sent: Sent, prompt: Prompt) -> list[ContinuationMethod]:
    """Returns the ways to try, the likeliest first."""
    if not (text := sent.text.strip()):
        return [ContinuationMethod.RESTART]
    if len(text) < MIN_QUOTE:
        return [ContinuationMethod.RESTART, ContinuationMethod.REPEAT]
    # A model that is constrained to an output format must start from the beginning, so a prefill cannot work.
    return (
        [ContinuationMethod.REPEAT, ContinuationMethod.RESTART]
        if prompt.output
        else [ContinuationMethod.REPEAT, ContinuationMethod.PREFILL, ContinuationMethod.RESTART]
    )


def sequel_request(route: str, body: Json, prompt: Prompt, sequel: Sequel) -> Json:
    """Returns the request for the rest of the answer.

    It is in the caller's own dialect, so that it is planned for each target like any other request.
    """
    text, quote = sequel.sent.text, sequel.quote
    before = text[: len(text) - len(quote)].rstrip()
    if sequel.way is ContinuationMethod.REPEAT:
        asking = f"{_WRITE_AGAIN if prompt.output else _GO_ON}\n\n{quote}"
        added = [_turn(route, "assistant", text), _turn(route, "user", asking)]
    elif sequel.way is ContinuationMethod.PREFILL and before:
        added = [_turn(route, "assistant", before)]
    else:
        return body
    turns = body.get(field := _turns_field(route)) or []
    if not isinstance(turns, list):
        turns = [_turn(route, "user", turns) if isinstance(turns, str) else turns]
    body = body | {field: [*turns, *added]}
    if (cap := requests.output_tokens(body)) > MIN_CAP and not (prompt.output or prompt.thinking):
        # The cap is lowered by the words already sent. Each is at least a token, so the answer is never cut sooner.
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
