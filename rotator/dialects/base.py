"""Defines the interface that every dialect implements."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from rotator.dialects.events import Answer, Event
from rotator.dialects.fitting import Fitting
from rotator.dialects.form import Json, Prompt
from rotator.dialects.inspector import Inspector
from rotator.dialects.reply_reader import ReplyReader
from rotator.dialects.writing import Recipient
from rotator.errors import RotatorError


class StreamWriter(Protocol):
    """Writes one reply as server-sent events."""

    def write(self, event: Event) -> bytes: ...

    def fail(self, error: RotatorError) -> bytes:
        """Returns the events that end the stream with an error."""


@dataclass(frozen=True, slots=True)
class Dialect:
    """The readers and writers of one API: first those that face a client, then those that face a provider."""

    name: str
    route: str
    inspector: Inspector

    read_request: Callable[[Json], Prompt]
    write_reply: Callable[[Answer, Recipient], Json]
    stream_writer: Callable[[Recipient], StreamWriter]
    resumed_writer: Callable[[Recipient, list[Json]], StreamWriter]  # continues after the events already sent
    error_body: Callable[[RotatorError], Json]

    write_request: Callable[[Prompt, Fitting], Json]
    fit: Callable[[Json, Fitting], Json]
    reply_reader: Callable[[Fitting], ReplyReader]
    # Whether a request is simple enough to relay to a provider that only imitates the API.
    is_plain: Callable[[Json], bool] = lambda request: True
