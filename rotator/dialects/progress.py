"""Follows a provider's stream, to tell whether it has output yet, whether it ended properly, and what it used."""

from collections import deque

from rotator.dialects import sse
from rotator.dialects.bills import bill_in, merged
from rotator.dialects.form import Json
from rotator.dialects.inspector import Inspector
from rotator.model.usage import Bill

_TAIL = 4  # the finish reason, the usage and the closing event are among the last few


class StreamProgress:
    """Tracks the state of one upstream stream.

    To save CPU it parses each event only until the answer begins, and then the last few when the stream ends. A stream
    with several choices is parsed throughout.
    """

    def __init__(self, inspector: Inspector, choices: int) -> None:
        self.has_output = False
        self.complete = False  # known after `conclude`
        self.was_closed = False  # the dialect's closing event was seen
        self.unexplained = ""  # the finish reason, if the stream failed before any answer
        self._inspector, self._choices = inspector, choices
        self._has_answer = False
        self._finished: set[int] = set()
        self._tail: deque[bytes] = deque(maxlen=_TAIL)
        self.bill: Bill | None = None  # as far as it has been reported
        self.text_size = 0  # bytes

    def follow(self, block: bytes) -> tuple[bytes, bytes]:
        """Takes a block of events, and returns the events to pass on and the text that they add.

        If the stream fails before any answer, the events are cut just before the one that says so.
        """
        if not self._has_answer:
            block = self._until_answer(block)
        if b"data:" in block:  # keep-alive comments must not push the end out of the tail
            self._tail.append(block)
        if self._choices > 1:
            for event in sse.events(block):
                self._finished |= self._inspector.choices_finished(sse.parse(event))
        text = b"".join(self._inspector.delta_text.findall(block))
        self.text_size += len(text)
        return block, text

    def note_last(self, block: bytes) -> None:
        """Records events that the caller will not get, so that `conclude` can read their usage."""
        if b"data:" in block:
            self._tail.append(block)

    def conclude(self) -> None:
        """Reads the last events, to learn the usage and whether the stream is complete."""
        all_finished = self._choices == 1 or len(self._finished) >= self._choices
        for text in self._last_events():
            if self._inspector.is_closing(text):
                self.was_closed = self.complete = True
            if event := sse.parse(text):
                self._note_usage(event)
                self.complete = self.complete or (all_finished and self._inspector.is_end(event))

    @property
    def has_final_bill(self) -> bool:
        return self.complete and self.bill is not None and self.bill.usage.output > 0

    def _until_answer(self, block: bytes) -> bytes:
        start = 0
        while not self._has_answer and (end := block.find(b"\n\n", start)) >= 0:
            event = sse.parse(block[start:end])
            self._note_usage(event)
            self._has_answer = self._inspector.has_answer(event)
            if not self._has_answer and (reason := self._inspector.unexplained(event)):
                self.unexplained = reason
                self._tail.append(block)  # its usage may follow
                return block[:start]
            self.has_output = self.has_output or self._has_answer or self._inspector.is_output(event)
            start = end + 2
        return block

    def _last_events(self) -> list[bytes]:
        events: list[bytes] = []
        for block in reversed(self._tail):
            events[:0] = [event for event in block.rsplit(b"\n\n", _TAIL + 1)[-_TAIL - 1 :] if b"data:" in event]
            if len(events) >= _TAIL:
                break
        return events

    def _note_usage(self, event: Json) -> None:
        if bill := bill_in(event):
            self.bill = merged(self.bill, bill)
