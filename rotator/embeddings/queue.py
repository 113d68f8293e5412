"""The inputs that wait in one lane. The unit is one input, so merging and splitting are one mechanism."""

import asyncio
from collections import OrderedDict, deque
from dataclasses import dataclass, field

from rotator.embeddings.inputs import Input
from rotator.errors import RotatorError
from rotator.model.record import Record
from rotator.routing.provider import Target


@dataclass(slots=True, eq=False)
class Submission:
    """One caller's request."""

    record: Record
    vectors: list[bytes]
    missing: int
    progressed: float
    future: "asyncio.Future[RotatorError | None]"
    sending: int = 0  # calls in flight that hold its inputs
    tokens: int = 0
    served_by: Target | None = None

    def deliver(self, index: int, vector: bytes) -> None:
        self.vectors[index] = vector
        self.missing -= 1
        if not self.missing:
            self.end(None)

    def end(self, error: RotatorError | None) -> None:
        if not self.future.done():
            self.future.set_result(error)


@dataclass(slots=True, eq=False)
class Entry:
    """One distinct input, and everyone who waits for it."""

    digest: bytes
    input: Input
    tokens: int
    places: list[tuple[Submission, int]] = field(default_factory=list)
    taken: bool = False

    def live(self) -> list[tuple[Submission, int]]:
        return [place for place in self.places if not place[0].future.done()]


class Queue:
    """Forms batches: it takes from each submission in turn, and holds each distinct input once."""

    def __init__(self) -> None:
        self._entries: dict[bytes, Entry] = {}  # queued or in flight
        self._by_submission: OrderedDict[Submission, deque[Entry]] = OrderedDict()
        self.inputs = self.tokens = 0  # of those queued

    @property
    def submissions(self) -> list[Submission]:
        return list(self._by_submission)

    def add(self, submission: Submission, index: int, digest: bytes, item: Input, tokens: int) -> None:
        if (entry := self._entries.get(digest)) is None:
            entry = self._entries[digest] = Entry(digest, item, tokens)
            self._count(entry, 1)
        # Listed under every submission that wants it, so that a query need not wait for a bulk job to reach it.
        if not entry.taken and not (entry.places and entry.places[-1][0] is submission):
            self._by_submission.setdefault(submission, deque()).append(entry)
        entry.places.append((submission, index))

    def first(self) -> Entry | None:
        while self._by_submission:
            submission, entries = next(iter(self._by_submission.items()))
            while entries and entries[0].taken:
                entries.popleft()
            if entries and not submission.future.done():
                return entries[0]
            self.leave(submission)
        return None

    def take(self, most_inputs: float, most_tokens: float) -> list[Entry]:
        """One input from each submission in turn, and at least one in all if any is queued."""
        taken: list[Entry] = []
        while (entry := self.first()) and (not taken or (len(taken) < most_inputs and entry.tokens <= most_tokens)):
            submission = next(iter(self._by_submission))
            self._by_submission[submission].popleft()
            if self._by_submission[submission]:
                self._by_submission.move_to_end(submission)
            else:
                del self._by_submission[submission]
            entry.taken, most_tokens = True, most_tokens - entry.tokens
            self._count(entry, -1)
            taken.append(entry)
        return taken

    def put_back(self, entries: list[Entry]) -> None:
        for entry in reversed(entries):
            if not (submissions := {submission: None for submission, _ in entry.live()}):
                self.done(entry)
                continue
            entry.taken = False
            self._count(entry, 1)
            for submission in submissions:
                self._by_submission.setdefault(submission, deque()).appendleft(entry)
                self._by_submission.move_to_end(submission, last=False)

    def done(self, entry: Entry) -> None:
        if self._entries.get(entry.digest) is entry:
            del self._entries[entry.digest]

    def leave(self, submission: Submission) -> None:
        """Drop what only this submission wanted."""
        for entry in self._by_submission.pop(submission, ()):
            if not entry.taken and not entry.live():
                entry.taken = True
                self._count(entry, -1)
                self.done(entry)

    def _count(self, entry: Entry, sign: int) -> None:
        self.inputs += sign
        self.tokens += sign * entry.tokens
