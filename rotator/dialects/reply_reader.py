"""What the readers of replies share: putting a provider's output into the order that neutral events have."""

from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass, field

import orjson

from rotator.dialects.events import ArgumentsDelta, CallStart, Citation, Event, Finish, Start, Stop, Tokens
from rotator.dialects.fitting import Fitting
from rotator.dialects.form import Json
from rotator.dialects.seals import Seal
from rotator.dialects.writing import new_id


@dataclass(slots=True)
class OpenCall:
    """A tool call whose pieces are still arriving."""

    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    seal: Seal | None = None
    closed: bool = False  # the provider has said that it is whole
    pieces_sent: int | None = None  # None until its start is sent

    def is_whole(self) -> bool:
        if self.closed:
            return True
        if not self.pieces or not self.pieces[-1].rstrip().endswith("}"):
            return False
        try:
            orjson.loads("".join(self.pieces))
        except orjson.JSONDecodeError:
            return False
        return True


class ReplyReader(ABC):
    """Reads one reply, whole or as a stream, into events.

    Providers may interleave the pieces of parallel calls, and Messages cannot. So the first open call passes
    as it arrives, and whatever comes after it waits in a queue until that call is whole or the reply ends.
    """

    def __init__(self, fitting: Fitting) -> None:
        self.ended = False  # the stream's closing event has been read
        self._issuer = fitting.provider
        self._stop: Stop = "stop"
        self._tokens = Tokens()
        self._citations: list[Citation] = []
        self._ready: list[Event] = []
        self._queue: deque[OpenCall | Event] = deque()
        self._started = self._called = False

    @abstractmethod
    def read_event(self, event: Json) -> None:
        """Take in one event of a stream."""

    @abstractmethod
    def read_whole(self, reply: Json) -> None:
        """Take in a reply that was not streamed."""

    def take(self) -> list[Event]:
        """The events that are ready."""
        if self._queue:
            self._advance(final=False)
        ready, self._ready = self._ready, []
        return ready

    def finish(self) -> list[Event]:
        """All the remaining events, once the reply is known to be complete."""
        self._start(Start())
        self._advance(final=True)
        stop = self._stop
        if stop in ("stop", "tool_calls"):  # several providers say "stop" after calls
            stop = "tool_calls" if self._called else "stop"
        return [*self.take(), Finish(stop, self._tokens, self._citations)]

    def _start(self, start: Start) -> None:
        if not self._started:
            self._started = True
            self._ready.insert(0, start)

    def _emit(self, event: Event) -> None:
        if self._queue:
            self._queue.append(event)
        else:
            self._ready.append(event)

    def _open_call(self, call: OpenCall) -> OpenCall:
        self._queue.append(call)
        return call

    def _advance(self, *, final: bool) -> None:
        while self._queue:
            head = self._queue[0]
            if not isinstance(head, OpenCall):
                self._ready.append(head)
            elif head.name:
                self._send(head)
                if not (final or head.closed or (len(self._queue) > 1 and head.is_whole())):
                    return
                if not head.pieces:
                    self._ready.append(ArgumentsDelta("{}"))
            elif not final:
                return
            self._queue.popleft()

    def _send(self, call: OpenCall) -> None:
        if call.pieces_sent is None:
            if call.seal:
                self._ready.append(call.seal)
            self._ready.append(CallStart(call.id or new_id("call_"), call.name))
            self._called = True
        self._ready += map(ArgumentsDelta, call.pieces[call.pieces_sent :])
        call.pieces_sent = len(call.pieces)
