"""Translates one call between two dialects: the request for the provider, and the reply for the client."""

from collections.abc import Callable
from typing import NamedTuple

from rotator.dialects import opaque, sse, tools
from rotator.dialects.base import Dialect
from rotator.dialects.events import CallStart, Event, Finish, Start, assemble
from rotator.dialects.fitting import Fitting
from rotator.dialects.form import Json, Prompt, Tool
from rotator.dialects.lenient import json_object
from rotator.dialects.opaque import OpaqueState
from rotator.dialects.repairs import THINK, MarkupRepairer, ThoughtSplitter
from rotator.dialects.reply_reader import Flaw, UntranslatableReplyError
from rotator.dialects.seam import Seam
from rotator.dialects.sequel import Sequel
from rotator.dialects.transcript import Sent
from rotator.dialects.writing import Recipient


class ReplyOptions(NamedTuple):
    """How one reply is to be translated."""

    estimated_input: int = 0  # used as the prompt's tokens if the provider reports none
    streams_arguments: bool = False
    sequel: Sequel | None = None  # set if the reply continues an answer that was cut


_PLAIN = ReplyOptions()


class Translation:
    """A client's request, written for one target. Raises UnfitError if the target cannot take some of its content."""

    def __init__(self, client: Dialect, request: Json, prompt: Prompt, wire: Dialect, fitting: Fitting) -> None:
        self._client, self._request, self._prompt, self._wire, self._fitting = client, request, prompt, wire, fitting
        for name in prompt.dropped:
            fitting.drop(name)
        plain, self._changed_tools = tools.as_functions(prompt)
        self.body = wire.fit(fitting.required_fields(prompt) | wire.write_request(plain, fitting), fitting)

    def reply(self, now: int, options: ReplyOptions = _PLAIN) -> "ReplyTranslator":
        """Returns a translator for the reply to one call."""
        recipient = Recipient(self._request, self._prompt, self._fitting.model, now)
        return ReplyTranslator(self._wire, self._fitting, recipient, self._client, self._changed_tools, options)


class ReplyTranslator:
    """Translates and repairs one reply: with `whole`, or with `feed` for each block of a stream and then `finish`."""

    def __init__(
        self,
        wire: Dialect,
        fitting: Fitting,
        recipient: Recipient,
        client: Dialect,
        changed_tools: dict[str, Tool],
        options: ReplyOptions,
    ) -> None:
        self._client, self._recipient, self._estimated_input = client, recipient, options.estimated_input
        self._reader, self._repairer = wire.reply_reader(fitting), MarkupRepairer(recipient.prompt)
        self._reader.streams_arguments = options.streams_arguments
        sent = options.sequel.sent if options.sequel else Sent([])
        self._writer = client.resumed_writer(recipient, sent.events) if sent.events else client.stream_writer(recipient)
        self._filters: list[Callable[[list[Event]], list[Event]]] = [self._repairer.feed]
        # A leading think block becomes reasoning, except in a relayed reply, which keeps it as text. A sequel also
        # keeps it as text if the caller has already received it that way.
        if (wire is not client or sent.text) and not sent.text.lstrip().startswith(THINK[: len(sent.text)] or THINK):
            self._filters.insert(0, ThoughtSplitter().feed)
        if options.sequel:
            self._filters.append(Seam(options.sequel, recipient.prompt).feed)
        if changed_tools:
            self._filters.append(tools.CallRestorer(changed_tools).restore)
        self._pending_states: list[OpaqueState] = []  # to be packed into the next tool call's id
        self._is_finished = False
        self.has_ended = False  # the stream's closing event has come
        self.kept_bytes = 0  # an upper bound on the bytes that are held in memory
        self.error: UntranslatableReplyError | None = None  # why a stream cannot go on

    @property
    def flaw(self) -> Flaw | None:
        return self._reader.flaw

    @property
    def has_tool_call(self) -> bool:
        return self._reader.has_tool_call

    @property
    def has_repaired(self) -> bool:
        return self._repairer.has_repaired

    def whole(self, reply: Json) -> Json:
        """Translates an unstreamed reply. Raises UntranslatableReplyError if it is not a usable answer."""
        self._reader.read_whole(reply)
        return self._client.write_reply(assemble(self._adapt(self._reader.finish())), self._recipient)

    def feed(self, block: bytes) -> bytes:
        """Translates a block of whole server-sent events, and returns what may go to the client now."""
        reader = self._reader
        self.kept_bytes += len(block)
        for data in sse.payloads(block):
            if self.has_ended:
                break
            if data != b"[DONE]":
                reader.read_event(json_object(data))
            self.has_ended = data == b"[DONE]" or reader.ended or reader.error is not None
        return self._write(reader.take)

    def finish(self) -> bytes:
        """Returns the end of a stream that is known to be complete. A second call returns nothing."""
        was_finished, self._is_finished, self.has_ended = self._is_finished, True, True
        return b"" if was_finished else self._write(self._reader.finish)

    def _write(self, read: Callable[[], list[Event]]) -> bytes:
        try:
            return b"" if self.error else b"".join(map(self._writer.write, self._adapt(read())))
        except UntranslatableReplyError as error:
            self.error = error
            return b""

    def _adapt(self, events: list[Event]) -> list[Event]:
        for apply in self._filters:
            events = apply(events)
        for event in events:
            if isinstance(event, OpaqueState):
                if event.holds_state and not self._recipient.prompt.echoes_reasoning:
                    self._pending_states.append(event)
            elif isinstance(event, CallStart):
                event.id, self._pending_states = opaque.join_id(event.id, self._pending_states), []
            elif isinstance(event, Start):
                event.input_tokens = event.input_tokens or self._estimated_input
            elif isinstance(event, Finish):
                # Agents compact their history by this count, so an estimate serves them better than none.
                event.tokens.input = event.tokens.input or self._estimated_input
        return events
