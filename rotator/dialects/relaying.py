"""Relays a reply in its own dialect. It stays as bytes, unless it needs a repair or continues a cut answer."""

import contextlib
from collections.abc import Callable
from functools import cached_property

from rotator.dialects import sse, tools
from rotator.dialects.base import Dialect
from rotator.dialects.events import Tokens
from rotator.dialects.fitting import Fitting
from rotator.dialects.form import Json, Prompt
from rotator.dialects.inspector import Inspector
from rotator.dialects.repairs import Opening, TextKind, is_ordinary
from rotator.dialects.reply_reader import Flaw, ReplyReader, UntranslatableReplyError
from rotator.dialects.sequel import ContinuationMethod, Sequel, without_turns
from rotator.dialects.transcript import Transcript
from rotator.dialects.translation import ReplyOptions, ReplyTranslator
from rotator.dialects.writing import Recipient
from rotator.errors import BadRequestError
from rotator.model.request import Request


class Wanted:
    """Describes the kind of reply that a caller wants. The request is parsed only on first use."""

    def __init__(self, dialect: Dialect, request: Request) -> None:
        self.dialect, self.request = dialect, request

    @cached_property
    def prompt(self) -> Prompt | None:
        """Returns the request in the neutral form, without its conversation.

        It is None if the request asks for something that the neutral events cannot carry.
        """
        body = self.request.body
        with contextlib.suppress(BadRequestError):
            return None if body.get("functions") else self.dialect.read_request(without_turns(self.request.route, body))
        return None

    def translator(self, fitting: Fitting, now: int, options: ReplyOptions) -> ReplyTranslator:
        """Returns a translator that both reads and writes the caller's dialect, to repair or continue a reply."""
        prompt = self.prompt or Prompt()
        recipient = Recipient(self.request.body, prompt, fitting.model, now)
        return ReplyTranslator(self.dialect, fitting, recipient, self.dialect, tools.as_functions(prompt)[1], options)


def is_ordinary_reply(reply: Json, content: bytes, inspector: Inspector) -> bool:
    """Returns whether a whole reply is ordinary text with no tool call. Most are, and need no further checks."""
    return is_ordinary(inspector.text_of(reply)) and not inspector.call_mark.search(content)


def repair_whole(reply: Json, wanted: Wanted, translator: Callable[[], ReplyTranslator]) -> Json | None:
    """Returns a whole reply with its markup repaired, or None if it should be sent unchanged."""
    text = wanted.dialect.inspector.text_of(reply)
    if not text or Opening(lambda: wanted.prompt or Prompt()).add(text) is not TextKind.MARKUP:
        return None
    repairing = translator()
    with contextlib.suppress(UntranslatableReplyError):
        repaired = repairing.whole(reply)
        # The provider's id is kept, because a later request may refer to it.
        return (
            repaired | {name: reply[name] for name in ("id", "store") if name in reply}
            if repairing.has_repaired
            else None
        )
    return None


def flaw_of_whole(reply: Json, content: bytes, dialect: Dialect) -> Flaw | None:
    """Returns the flaw that makes a whole reply worth asking for again, if it has one."""
    if dialect.inspector.has_answer(reply) and not dialect.inspector.call_mark.search(content):
        return None
    reader = dialect.reply_reader(Fitting("", ""))
    reader.read_whole(reply)
    return _flaw_of(reader)


def _flaw_of(reader: ReplyReader) -> Flaw | None:
    with contextlib.suppress(UntranslatableReplyError):
        reader.finish()
    return reader.flaw


class StreamRelayer:
    """Relays a stream's events as they arrive, except for two kinds that it holds until the stream ends.

    Tool calls are held so that the request can be retried if one is cut or is not JSON. Text that begins like markup is
    held because it may need a repair. Events are parsed only until the text has begun, and from a tool call on.
    """

    error = None

    def __init__(
        self,
        wanted: Wanted,
        transcript: Transcript,
        translator: Callable[[ReplyOptions], ReplyTranslator],
        streams_arguments: bool,
    ) -> None:
        self._wanted, self._transcript, self._translator = wanted, transcript, translator
        self._inspector = wanted.dialect.inspector
        self._holds_calls = not streams_arguments and bool(wanted.request.body.get("tools"))
        self._opening: Opening | None = Opening(lambda: wanted.prompt or Prompt())  # None once the kind is known
        self._held: list[bytes] = []
        self._holds_all = self._is_markup = False
        self.has_tool_call = self.has_ended = False
        self.kept_bytes = 0
        self.flaw: Flaw | None = None

    def feed(self, block: bytes) -> bytes:
        """Takes a block of events, and returns those that may go to the caller now."""
        passed = b""
        if self._opening:
            passed, block = self._follow_opening(block)
        if not self._holds_all:
            call_at = self._first_call_in(block) if self._holds_calls else len(block)
            if call_at == len(block):
                return passed + block
            passed, block = passed + block[:call_at], block[call_at:]
            self._holds_all = self.has_tool_call = True
        if block:
            self._hold(block)
        return passed

    def finish(self) -> bytes:
        """Returns what was held, once the stream is known to be complete. It sets `flaw`."""
        held, self._held = b"".join(self._held), []
        self._opening, self._holds_all, self._holds_calls = None, False, False
        if not held:
            return b""
        reader = self._wanted.dialect.reply_reader(Fitting("", ""))
        for event in sse.events(held):
            reader.read_event(sse.parse(event))
        flaw = _flaw_of(reader)
        self.flaw = None if flaw is Flaw.EMPTY and self._transcript.size else flaw
        return self._repaired(held) or held if self._is_markup else held

    def _hold(self, block: bytes) -> None:
        self._held.append(block)
        self.kept_bytes += len(block)
        self.has_ended = self.has_ended or self._inspector.is_closing(block[block.rfind(b"\n\n", 0, -2) + 1 :])

    def _follow_opening(self, block: bytes) -> tuple[bytes, bytes]:
        """Reads events until the kind of text is known. Returns those that may be sent, and the unread rest."""
        passed, start = [], 0
        while self._opening and (end := block.find(b"\n\n", start) + 2) > 1:
            event, start = block[start:end], end
            if self._lets_through(sse.parse(event), self._opening):
                passed += [*self._held, event]
                self._held, self.kept_bytes = [], 0
            else:
                self._hold(event)
        return b"".join(passed), block[start:]

    def _lets_through(self, event: Json, opening: Opening) -> bool:
        """Returns whether an event may be sent now, along with those held before it.

        An event with no output, such as one that only gives the role, is held until output follows.
        """
        inspector = self._inspector
        if inspector.begins_call(event):
            self._opening, self.has_tool_call, self._holds_all = None, True, self._holds_calls
            return not self._holds_all
        if text := inspector.text_of(event):
            kind = opening.add(text)
            if kind is TextKind.MARKUP:
                self._holds_all = self._is_markup = True
            if kind in (TextKind.ORDINARY, TextKind.MARKUP):
                self._opening = None
            return kind in (TextKind.ORDINARY, TextKind.THOUGHTS)
        if inspector.has_answer(event):
            self._opening = None
            return True
        return inspector.has_reasoning(event) and not opening.text.strip()

    def _first_call_in(self, block: bytes) -> int:
        """Returns where the first event of a call begins, or else the block's length."""
        for mark in self._inspector.call_mark.finditer(block):
            start = block.rfind(b"\n\n", 0, mark.start())
            start = 0 if start < 0 else start + 2
            if self._inspector.begins_call(sse.parse(block[start : block.find(b"\n\n", mark.end())])):
                return start
        return len(block)

    def _repaired(self, held: bytes) -> bytes:
        """Returns the rest of the stream with its markup repaired, or b"" if no repair was made."""
        earlier, first = self._transcript.content(), sse.events(held)[0]
        # The stream keeps its provider's id, which a later request may name.
        lead = b"" if earlier or self._inspector.is_output(sse.parse(first)) else first
        (transcript := Transcript()).add(earlier + lead)
        if not (sent := transcript.read(self._wanted.dialect)):
            return b""
        translator = self._translator(ReplyOptions(sequel=Sequel(sent, ContinuationMethod.RESTART, False, Tokens())))
        written = translator.feed(earlier + held) + translator.finish()
        return lead + written if translator.has_repaired and not translator.error else b""
