"""The queue of texts in one lane. Its unit is one text, so merging and splitting requests are one mechanism."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rotator.embeddings.body import Content
from rotator.embeddings.inputs import InputText
from rotator.errors import RotatorError
from rotator.model.record import Record

OnVector = Callable[[int, bytes], None]  # takes the index of a distinct input, and its vector


class Submission:
    """The texts that one caller waits for. It is over when it has all their vectors, or an error."""

    def __init__(self, record: Record, texts: dict[bytes, InputText], user: Any, on_vector: OnVector | None) -> None:
        loop = asyncio.get_running_loop()
        self.record, self.texts, self.user, self.on_vector = record, texts, user, on_vector
        self.vectors: dict[bytes, bytes] = {}
        self.outcome: asyncio.Future[RotatorError | None] = loop.create_future()
        self.calls: set[asyncio.Future[None]] = set()  # one for each batch that holds any of its texts
        self.tokens = 0  # its share of the tokens billed for calls that succeeded
        self.progressed_at = loop.time()

    @property
    def over(self) -> bool:
        return self.outcome.done()

    def stalled_for(self) -> float:
        """Returns the seconds since it was created or last got a vector, or 0 while a batch holds any of its texts."""
        return 0 if self.calls else asyncio.get_running_loop().time() - self.progressed_at

    def deliver(self, digest: bytes, vector: bytes, now: float) -> None:
        self.vectors[digest], self.progressed_at = vector, now
        if self.on_vector:
            self.on_vector(self.texts[digest].index, vector)
        if len(self.vectors) == len(self.texts):
            self.end(None)

    def end(self, error: RotatorError | None) -> None:
        if not self.over:
            self.outcome.set_result(error)


@dataclass(slots=True, eq=False)
class QueuedText:
    """One distinct text, and everyone who waits for it."""

    digest: bytes
    content: Content
    tokens: int  # an estimate
    waiters: dict[Submission, None] = field(default_factory=dict)  # a set, in order of arrival
    queued: bool = True  # False while a batch holds it, and once nobody wants it

    @property
    def wanted(self) -> bool:
        return any(not submission.over for submission in self.waiters)


def tokens_in(entries: list[QueuedText]) -> int:
    return sum(entry.tokens for entry in entries)


class TextQueue:
    """Holds each distinct text once, and fills batches from the submissions in round-robin order.

    Each submission has its own line of texts. A text is in the line of every submission that wants it, so a query
    need not wait for a bulk job to reach the same text. When it is taken from one line, the others skip it.
    """

    def __init__(self) -> None:
        self._entries: dict[bytes, QueuedText] = {}  # queued, or in a batch
        self._lines: OrderedDict[Submission, deque[QueuedText]] = OrderedDict()  # in round-robin order
        self.inputs = self.tokens = 0  # totals of the queued texts

    @property
    def submissions(self) -> list[Submission]:
        return [submission for submission in self._lines if not submission.over]

    def add(self, submission: Submission, text: InputText) -> QueuedText:
        entry = self._entries.get(text.digest)
        if entry is None:
            entry = self._entries[text.digest] = QueuedText(text.digest, text.content, text.estimate_tokens())
            self._count_in(entry)
        entry.waiters[submission] = None
        if entry.queued:
            self._line(submission).append(entry)
        return entry

    def first(self) -> QueuedText | None:
        """Returns the text that would be taken next, and discards stale entries and lines on the way."""
        while self._lines:
            submission, line = next(iter(self._lines.items()))
            while line and not line[0].queued:
                line.popleft()
            if line and not submission.over:
                return line[0]
            self.withdraw(submission)
        return None

    def take(self, max_inputs: float, max_tokens: float) -> list[QueuedText]:
        """Takes texts up to the caps, one from each submission in turn. The first is taken whatever its size."""
        taken: list[QueuedText] = []
        tokens = 0
        while entry := self.first():
            if taken and (len(taken) >= max_inputs or tokens + entry.tokens > max_tokens):
                break
            submission, line = self._lines.popitem(last=False)
            line.popleft()
            if line:
                self._lines[submission] = line
            self._count_out(entry)
            taken.append(entry)
            tokens += entry.tokens
        return taken

    def put_back(self, entries: list[QueuedText], *, last: bool = False) -> None:
        """Queues the entries again. Their submissions get the next turns or, with `last`, the last ones."""
        for entry in reversed(entries):
            if not entry.wanted:
                self.finish(entry)
                continue
            self._count_in(entry)
            for submission in entry.waiters:
                self._line(submission).appendleft(entry)
                self._lines.move_to_end(submission, last=last)

    def finish(self, entry: QueuedText) -> None:
        """Removes an entry that has been answered, or that nobody wants."""
        entry.waiters.clear()
        del self._entries[entry.digest]

    def withdraw(self, submission: Submission) -> None:
        """Drop the queued texts that only this submission wanted."""
        for entry in self._lines.pop(submission, ()):
            if entry.queued and not entry.wanted:
                self._count_out(entry)
                self.finish(entry)

    def leave(self, submission: Submission) -> None:
        """Removes every reference to a submission that is over."""
        self.withdraw(submission)
        if len(submission.vectors) < len(submission.texts):
            for digest in submission.texts:
                if entry := self._entries.get(digest):
                    entry.waiters.pop(submission, None)

    def _line(self, submission: Submission) -> deque[QueuedText]:
        if submission not in self._lines:
            self._lines[submission] = deque()
        return self._lines[submission]

    def _count_in(self, entry: QueuedText) -> None:
        entry.queued = True
        self.inputs += 1
        self.tokens += entry.tokens

    def _count_out(self, entry: QueuedText) -> None:
        entry.queued = False
        self.inputs -= 1
        self.tokens -= entry.tokens
