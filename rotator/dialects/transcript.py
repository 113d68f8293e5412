"""Keeps the bytes that a caller has received of a stream, and parses them only to continue or repair the stream."""

import zlib
from dataclasses import dataclass

from rotator.dialects import sse
from rotator.dialects.base import Dialect
from rotator.dialects.events import Event, ReasoningDelta, Start, TextDelta
from rotator.dialects.fitting import Fitting
from rotator.dialects.form import Json
from rotator.dialects.opaque import OpaqueState

PAGE_BYTES = 2**15  # compressed together; events are so repetitive that they shrink to a twentieth
MAX_BYTES = 2**25  # before compression; a longer stream is not continued


@dataclass(frozen=True, slots=True)
class Sent:
    """The part of an answer that a caller has received."""

    events: list[Json]  # in the caller's dialect
    text: str = ""
    thoughts: str = ""
    is_thinking: bool = True  # the caller has received nothing yet, or only reasoning that may go on


class Transcript:
    """The events that have gone to the caller. They are in memory only."""

    def __init__(self) -> None:
        self.size = 0  # bytes
        self._pages: list[bytes] = []
        self._blocks: list[bytes] = []
        self._page_ends = PAGE_BYTES

    def add(self, block: bytes) -> None:
        self.size += len(block)
        self._blocks.append(block)
        if self.size >= self._page_ends:
            if self.size > MAX_BYTES:
                del self._pages[1:]  # too long to continue, so only the first and last events are needed
            # A large block, such as an image, is not compressed: that would take long and gain little.
            self._pages.append(zlib.compress(b"".join(self._blocks), level=1 if len(block) < PAGE_BYTES else 0))
            self._blocks, self._page_ends = [], self.size + PAGE_BYTES

    def content(self) -> bytes:
        return b"".join([*map(zlib.decompress, self._pages), *self._blocks])

    def first_and_last(self) -> tuple[bytes, bytes]:
        """Returns the first event and the last, without reading what lies between."""
        opening = zlib.decompress(self._pages[0]) if self._pages else b"".join(self._blocks)
        ending = b"".join([*map(zlib.decompress, self._pages[-1:]), *self._blocks])
        first, last = (
            [event for event in sse.events(part) if sse.payload(event)] or [b""] for part in (opening, ending)
        )
        return first[0], last[-1]

    def read(self, dialect: Dialect) -> Sent | None:
        """Returns what was sent, or None if that holds anything but text and reasoning, and so cannot be continued."""
        if self.size > MAX_BYTES:
            return None
        events = [event for event in map(sse.parse, sse.events(self.content())) if event]
        reader = dialect.reply_reader(Fitting("", ""))
        for event in events:
            reader.read_event(event)
        parts = [part for part in reader.take() if not isinstance(part, Start)]
        if reader.error or reader.has_tool_call or reader.has_stopped or not all(map(_can_be_continued, parts)):
            return None
        text = "".join(part.text for part in parts if isinstance(part, TextDelta))
        thoughts = "".join(part.text for part in parts if isinstance(part, ReasoningDelta))
        return Sent(events, text, thoughts, not parts or (not text and isinstance(parts[-1], ReasoningDelta)))


def _can_be_continued(part: Event) -> bool:
    return isinstance(part, ReasoningDelta | OpaqueState) or (isinstance(part, TextDelta) and not part.refusal)
