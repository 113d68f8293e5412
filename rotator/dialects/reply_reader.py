"""What the readers of replies share: putting a provider's output into the order that neutral events have."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import orjson

from rotator.dialects.events import ArgumentsDelta, CallStart, Citation, Event, Finish, Start, Tokens
from rotator.dialects.fitting import Fitting
from rotator.dialects.form import Json
from rotator.dialects.opaque import OpaqueState
from rotator.dialects.stops import outcome_of
from rotator.dialects.writing import new_id


class UntranslatableReplyError(Exception):
    """A reply would look like a whole answer in the client's dialect, and is not one."""


class UnknownBlockError(UntranslatableReplyError):
    """A reply holds content that the other dialects have no place for."""


@dataclass(slots=True)
class OpenCall:
    """A tool call whose pieces are still arriving."""

    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    opaque_state: OpaqueState | None = None

    def is_whole(self) -> bool:
        if not self.pieces or not self.pieces[-1].rstrip().endswith("}"):
            return False
        try:
            orjson.loads("".join(self.pieces))
        except orjson.JSONDecodeError:
            return False
        return True


class ReplyReader(ABC):
    """Reads one reply, whole or as a stream, into events.

    Agents run a tool call as soon as they have it, and only the stop reason tells whether it is fit to run. So calls,
    and whatever follows the first of them, are held until the reply ends.
    """

    def __init__(self, fitting: Fitting) -> None:
        self.ended = False  # the stream's closing event has been read
        self.error: UnknownBlockError | None = None
        self._issuer = fitting.provider
        self._reason = ""  # for stopping, in the provider's words
        self._tokens = Tokens()
        self._citations: list[Citation] = []
        self._ready: list[Event] = []
        self._held: list[OpenCall | Event] = []
        self._started = False

    @abstractmethod
    def read_event(self, event: Json) -> None:
        """Take in one event of a stream."""

    @abstractmethod
    def read_whole(self, reply: Json) -> None:
        """Take in a reply that was not streamed."""

    def take(self) -> list[Event]:
        """The events that are ready."""
        ready, self._ready = self._ready, []
        return ready

    def finish(self) -> list[Event]:
        """All the remaining events, once the reply has ended. Raises UntranslatableReplyError if it is no answer."""
        self._start(Start())
        if self.error:
            raise self.error
        calls = [call for call in self._held if isinstance(call, OpenCall) and call.name]
        if not self._reason and any(call.pieces and not call.is_whole() for call in calls):
            raise UntranslatableReplyError("The reply ended inside a tool call.")
        stop = outcome_of(self._reason or "stop")
        if stop == "failed":
            raise UntranslatableReplyError(f"The answer is unfinished. Its stop reason was {self._reason[:100]}.")
        if stop in ("stop", "tool_calls"):  # several providers say "stop" after calls
            stop = "tool_calls" if calls else "stop"
        for held in self._held:
            if not isinstance(held, OpenCall):
                self._ready.append(held)
            elif held.name and stop == "tool_calls":
                self._ready += _call_events(held)
        return [*self.take(), Finish(stop, self._tokens, self._citations)]

    def _note_reason(self, reason: str) -> None:
        """Records why the reply stopped. Some servers follow the true reason with a plain "stop", which is ignored."""
        if reason and outcome_of(self._reason or "stop") in ("stop", "tool_calls"):
            self._reason = reason

    def _refuse_block(self, kind: object) -> None:
        message = f"The reply holds a block of type {str(kind)[:64]}, which only the provider's own API can carry."
        self.error = self.error or UnknownBlockError(message)

    def _start(self, start: Start) -> None:
        if not self._started:
            self._started = True
            self._ready.insert(0, start)

    def _emit(self, event: Event) -> None:
        if self._held:
            self._held.append(event)
        else:
            self._ready.append(event)

    def _open_call(self, call: OpenCall) -> OpenCall:
        self._held.append(call)
        return call


def _call_events(call: OpenCall) -> list[Event]:
    events: list[Event] = [call.opaque_state] if call.opaque_state else []
    return [*events, CallStart(call.id or new_id("call_"), call.name), ArgumentsDelta("".join(call.pieces) or "{}")]
