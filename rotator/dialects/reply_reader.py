"""The base class of the reply readers, which puts a provider's output into the order that neutral events require."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import Enum

from rotator.dialects.events import ArgumentsDelta, CallStart, Citation, Event, Finish, Start, Tokens
from rotator.dialects.fitting import Fitting
from rotator.dialects.form import Json
from rotator.dialects.lenient import is_json
from rotator.dialects.opaque import OpaqueState
from rotator.dialects.stops import outcome_of
from rotator.dialects.writing import new_id


class UntranslatableReplyError(Exception):
    """A reply is incomplete, but would look like a whole answer if it were written in the client's dialect."""


class UnknownBlockError(UntranslatableReplyError):
    """A reply holds content that the other dialects have no place for."""


class Flaw(Enum):
    """What makes a complete reply worth asking for again. The values are shown in the history."""

    EMPTY = "The answer was empty, with no output tokens."
    BROKEN_CALL = "A tool call's arguments were not JSON."


@dataclass(slots=True)
class OpenCall:
    """A tool call whose pieces are still arriving."""

    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    opaque_state: OpaqueState | None = None
    passed: int | None = None  # how many pieces have been emitted; None until its CallStart has been

    def is_whole(self) -> bool:
        return bool(self.pieces) and self.pieces[-1].rstrip().endswith("}") and is_json("".join(self.pieces))

    def is_broken(self) -> bool:
        """Returns whether the arguments are invalid JSON. Empty arguments are normal for a tool that takes none."""
        arguments = "".join(self.pieces)
        return bool(arguments.strip()) and not is_json(arguments)

    def new_events(self) -> list[Event]:
        """Returns the events for the parts of the call that have arrived since this method was last called."""
        events: list[Event] = [self.opaque_state] if self.opaque_state else []
        if self.passed is None:
            events.append(CallStart(self.id or new_id("call_"), self.name))
        if arguments := "".join(self.pieces[self.passed :]):
            events.append(ArgumentsDelta(arguments))
        self.passed, self.opaque_state = len(self.pieces), None
        return events


class ReplyReader(ABC):
    """Reads one reply, whole or as a stream, into events.

    Agents run a tool call as soon as they have it, and only the stop reason tells whether it is safe to run. So
    calls, and whatever follows the first of them, are held until the reply ends, unless `streams_arguments` is set.
    """

    def __init__(self, fitting: Fitting) -> None:
        self.ended = False  # the stream's closing event has been read
        self.error: UnknownBlockError | None = None
        self.flaw: Flaw | None = None  # known after `finish`
        self.streams_arguments = self.has_tool_call = self._has_output = False
        self._issuer = fitting.provider
        self._reason = ""  # the stop reason, as the provider gave it
        self._tokens = Tokens()
        self._citations: list[Citation] = []
        self._ready: list[Event] = []
        self._held: list[OpenCall | Event] = []
        self._started = self._has_passed_call = False

    @abstractmethod
    def read_event(self, event: Json) -> None:
        """Take in one event of a stream."""

    @abstractmethod
    def read_whole(self, reply: Json) -> None:
        """Take in a reply that was not streamed."""

    @property
    def has_stopped(self) -> bool:
        return bool(self._reason)

    def take(self) -> list[Event]:
        """Returns the events that are ready."""
        if self.streams_arguments:
            self._pass_on_calls()
        ready, self._ready = self._ready, []
        return ready

    def finish(self) -> list[Event]:
        """Returns all remaining events, once the reply has ended, and sets `flaw`.

        Raises UntranslatableReplyError if the reply is not a usable answer.
        """
        self._start(Start())
        if self.error:
            raise self.error
        calls = [call for call in self._held if isinstance(call, OpenCall) and call.name]
        stop = outcome_of(self._reason or "stop")
        if stop in ("stop", "tool_calls") and any(call.is_broken() for call in calls):
            self.flaw = Flaw.BROKEN_CALL
        elif stop == "stop" and not (self._has_output or self.has_tool_call or self._tokens.output):
            self.flaw = Flaw.EMPTY
        if not self._reason and self.flaw is Flaw.BROKEN_CALL:
            raise UntranslatableReplyError("The reply ended inside a tool call.")
        if stop == "failed":
            raise UntranslatableReplyError(f"The answer is unfinished. Its stop reason was {self._reason[:100]}.")
        if stop in ("stop", "tool_calls"):  # several providers say "stop" after calls
            stop = "tool_calls" if calls or self._has_passed_call else "stop"
        for held in self._held:
            if not isinstance(held, OpenCall):
                self._ready.append(held)
            elif held.name and stop == "tool_calls":
                held.pieces = held.pieces or ["{}"]
                self._ready += held.new_events()
        self._held = []
        return [*self.take(), Finish(stop, self._tokens, self._citations)]

    def _pass_on_calls(self) -> None:
        """Releases what has arrived of the first held call. What follows is released once that call is complete."""
        while self._held:
            if not isinstance(first := self._held[0], OpenCall):
                self._ready.append(first)
            elif first.name and first.pieces:
                self._ready += first.new_events()
                self._has_passed_call = True
            if isinstance(first, OpenCall) and not (len(self._held) > 1 and first.name and first.is_whole()):
                return
            del self._held[0]

    def _note_reason(self, reason: str) -> None:
        """Records why the reply stopped. Some servers follow the true reason with a plain "stop", which is ignored."""
        if reason and outcome_of(self._reason or "stop") in ("stop", "tool_calls"):
            self._reason = reason

    def _note_unknown_block(self, kind: object) -> None:
        """Records that the reply has a block that cannot be translated. `finish` raises the error."""
        message = f"The reply holds a block of type {str(kind)[:64]}, which only the provider's own API can carry."
        self.error = self.error or UnknownBlockError(message)

    def _start(self, start: Start) -> None:
        if not self._started:
            self._started = True
            self._ready.insert(0, start)

    def _emit(self, event: Event) -> None:
        self._has_output = self._has_output or not isinstance(event, OpaqueState)
        if self._held:
            self._held.append(event)
        else:
            self._ready.append(event)

    def _open_call(self, call: OpenCall) -> OpenCall:
        self._held.append(call)
        self.has_tool_call = True
        return call
