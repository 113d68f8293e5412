"""One call across two dialects: its request on the way out, and its reply on the way back."""

from rotator.dialects import opaque, sse, tools
from rotator.dialects.base import Dialect
from rotator.dialects.events import CallStart, Event, Finish, Start, assemble
from rotator.dialects.fitting import Fitting
from rotator.dialects.form import Json, Prompt, Tool
from rotator.dialects.lenient import json_object
from rotator.dialects.opaque import OpaqueState
from rotator.dialects.reply_reader import UntranslatableReplyError
from rotator.dialects.writing import Recipient
from rotator.errors import RotatorError


class Translation:
    """A client's request, written for one target. Raises UnfitError if some of its content cannot arrive."""

    def __init__(self, client: Dialect, request: Json, prompt: Prompt, wire: Dialect, fitting: Fitting) -> None:
        self._client, self._request, self._prompt, self._wire, self._fitting = client, request, prompt, wire, fitting
        for name in prompt.dropped:
            fitting.drop(name)
        plain, self._changed_tools = tools.as_functions(prompt)
        self.body = wire.fit(fitting.required_fields(prompt) | wire.write_request(plain, fitting), fitting)

    def reply(self, now: int, estimated_input: int = 0) -> "ReplyTranslator":
        """A translator for the reply to one call."""
        recipient = Recipient(self._request, self._prompt, self._fitting.model, now)
        return ReplyTranslator(self._wire, self._fitting, self._client, recipient, self._changed_tools, estimated_input)


class ReplyTranslator:
    """Translates one reply: with `whole`, or with `feed` for each block of a stream and then `finish` or `fail`."""

    def __init__(
        self,
        wire: Dialect,
        fitting: Fitting,
        client: Dialect,
        recipient: Recipient,
        changed_tools: dict[str, Tool],
        estimated_input: int,
    ) -> None:
        self._reader = wire.reply_reader(fitting)
        self._client, self._recipient = client, recipient
        self._writer = client.stream_writer(recipient)
        self._restorer = tools.CallRestorer(changed_tools) if changed_tools else None
        self._estimated_input = estimated_input
        self._riding: list[OpaqueState] = []  # for the next call's id
        self.keep_alive = client.inspector.keep_alive
        self.finished = False
        self.error: UntranslatableReplyError | None = None  # why a stream must end with `fail`

    def whole(self, reply: Json) -> Json:
        """Raises UntranslatableReplyError if the reply is no answer in the client's dialect."""
        self._reader.read_whole(reply)
        return self._client.write_reply(assemble(self._adapt(self._reader.finish())), self._recipient)

    def feed(self, block: bytes) -> bytes:
        """Translate whole server-sent events."""
        if self.finished:
            return b""
        reader = self._reader
        for data in sse.payloads(block):
            if data == b"[DONE]":
                return self.finish()
            reader.read_event(json_object(data))
            if reader.ended or reader.error:
                return self.finish()
        return self._write(reader.take())

    def finish(self) -> bytes:
        """The end of a stream that is known to be complete. It is written once."""
        if self.finished:
            return b""
        self.finished = True
        try:
            return self._write(self._reader.finish())
        except UntranslatableReplyError as error:
            self.error = error
            return self._write(self._reader.take())

    def fail(self, error: RotatorError) -> bytes:
        return self._writer.fail(error)

    def _write(self, events: list[Event]) -> bytes:
        return b"".join(map(self._writer.write, self._adapt(events)))

    def _adapt(self, events: list[Event]) -> list[Event]:
        if self._restorer:
            events = self._restorer.restore(events)
        for event in events:
            if isinstance(event, OpaqueState):
                if event.holds_state and not self._recipient.prompt.echoes_reasoning:
                    self._riding.append(event)
            elif isinstance(event, CallStart):
                event.id, self._riding = opaque.join_id(event.id, self._riding), []
            elif isinstance(event, Start):
                event.input_tokens = event.input_tokens or self._estimated_input
            elif isinstance(event, Finish):
                # Agents compact their history by this count, so an estimate serves them better than none.
                event.tokens.input = event.tokens.input or self._estimated_input
        return events
