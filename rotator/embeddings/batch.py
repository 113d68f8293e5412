"""One upstream embedding call: filled when it holds a key, checked, and shared out."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rotator.config.settings import Settings
from rotator.dialects.vectors import BadVectors, Vectors, read_reply
from rotator.embeddings.inputs import upstream_body
from rotator.embeddings.queue import Entry, Queue, Submission
from rotator.errors import BadRequestError
from rotator.failures.rules import CALLER_FAULTS, KEY_FAULTS, Kind
from rotator.failures.verdicts import Failure, Verdict
from rotator.model.record import AttemptRecord, Record
from rotator.model.request import EMBEDDINGS, Reply, Request, to_json
from rotator.pipeline.attempt import Attempt, Call
from rotator.pipeline.services import Services
from rotator.pool.lease import Lease
from rotator.routing.provider import Target
from rotator.transports.base import unusable

MOST_RECORDED = 64  # attempts in the record of one request
_STATED_CAP = re.compile(
    r"(?:at most|batch size(?: limit)?(?: is| of)?|max(?:imum)?(?: of)?|<=) (\d+)( tokens)?(?!.* > )"
)


@dataclass(slots=True)
class Caps:
    """What one call to a model may hold. Rejections lower it."""

    inputs: int
    tokens: int
    widths: dict[int | None, int] = field(default_factory=dict)  # in bytes, by `dimensions`

    def learn(self, message: str, inputs: int, tokens: int) -> None:
        found = _STATED_CAP.search(message)
        if "token" in message.lower() or "too large" in message.lower():
            self.tokens = min(self.tokens, max(tokens * 2 // 3, 1))  # theirs are true counts, ours estimates
        else:
            self.inputs = min(self.inputs, int(found[1]) if found and 0 < int(found[1]) < inputs else -(-inputs // 2))


@dataclass(slots=True)
class BatchSpec:
    """What all the inputs in a lane have in common."""

    services: Services
    settings: Settings
    client: str
    targets: list[Target]
    parameters: dict[str, Any]
    headers: dict[str, str]
    caps: Caps
    whole: bool  # the inputs affect each other, so they go together or not at all


class NothingLeft(Exception):
    """Other batches took the inputs while this one waited for a key."""


class Rejected(Exception):
    """Something in the batch may be at fault, so sending it again whole would not help."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Batch(Call[Vectors]):
    """With a queue it fills itself, and gives its inputs back whenever it has to find another key."""

    route = EMBEDDINGS

    def __init__(
        self, spec: BatchSpec, queue: Queue, changed: Callable[[], None], entries: list[Entry] | None = None
    ) -> None:
        """`changed` is called when it takes a key or gives its inputs back."""
        self._spec, self._queue, self._open = spec, queue, entries is None
        self.record, self.settings, self._changed = Record(), spec.settings, changed
        self.entries: list[Entry] = []
        self.submissions: list[Submission] = []
        self.handed_over: list[Entry] = []
        self.holds_key = self.width_changed = False
        self._hold(entries or [])

    def encode(self, lease: Lease) -> Request:
        spec, each_counts = self._spec, lease.target.provider.profile.embedding.input_is_request
        if self._open and not self.entries:
            room = lease.room()
            most = min(spec.caps.inputs, room.requests) if each_counts else spec.caps.inputs
            self._hold(self._queue.take(most, min(spec.caps.tokens, room.tokens)))
        if not self.entries:
            raise NothingLeft
        lease.resize(len(self.entries) if each_counts else 1, sum(entry.tokens for entry in self.entries))
        self.holds_key = True
        self._changed()
        inputs = [entry.input for entry in self.entries]
        return Request(EMBEDDINGS, upstream_body(lease.target, inputs, spec.parameters), spec.headers)

    def sending(self, attempt: AttemptRecord) -> None:
        super().sending(attempt)
        for submission in self.submissions:
            submission.record.attempts.append(attempt)
            del submission.record.attempts[:-MOST_RECORDED]

    async def first_output(self, attempt: Attempt[Vectors], reply: Reply) -> Vectors:
        vectors, dimensions = await self._read(reply.body, reply.headers), self._spec.parameters.get("dimensions")
        width = len(vectors.packed[0])
        if dimensions and width != 4 * dimensions:
            message = f"{attempt.target} ignores 'dimensions': {dimensions} were asked for and {width // 4} came."
            raise BadRequestError(f"{message} Leave it out.", param="dimensions")
        if self._spec.caps.widths.setdefault(dimensions, width) != width:
            self.width_changed = True
            raise Failure.of(Kind.EMPTY, f"Its vectors are now {width // 4} wide, unlike the ones before.")
        return vectors

    def sent(self) -> bytes:
        return to_json([self._spec.parameters, self._spec.targets[0].model, [entry.input for entry in self.entries]])

    def failed(self, verdict: Verdict | None) -> None:
        if self._open and (verdict is None or verdict.kind in KEY_FAULTS):
            self.give_back()
            self._changed()
        elif verdict and len(self.entries) > 1 and not self._spec.whole:
            # Servers also answer one unusable input with a 500, or with a reply that fails the checks.
            suspect = verdict.kind is Kind.EMPTY or (verdict.status in (424, 500) and len(self.submissions) > 1)
            if suspect or verdict.kind in CALLER_FAULTS:
                raise Rejected(verdict)

    def give_back(self) -> None:
        self._queue.put_back(self.entries)
        self._hold([])
        self.holds_key = False

    def hand_over(self, entries: list[Entry]) -> None:
        """A smaller batch answers for these from now on."""
        given = set(entries)
        self.handed_over += entries
        self._hold([entry for entry in self.entries if entry not in given])

    def let_go(self) -> list[Entry]:
        entries = self.entries
        self._hold([])
        return entries

    def _hold(self, entries: list[Entry]) -> None:
        for submission in self.submissions:
            submission.sending -= 1
        self.entries, self.submissions = (
            entries,
            list({submission: None for entry in entries for submission, _ in entry.places}),
        )
        for submission in self.submissions:
            submission.sending += 1

    async def _read(self, content: bytes, headers: Any) -> Vectors:
        reading = read_reply(content, len(self.entries))
        try:
            while True:
                next(reading)
                await asyncio.sleep(0)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        except BadVectors as problem:
            if b'error"' in content[:4096]:
                raise unusable(content, headers) from None
            if problem.fused:
                self._spec.caps.inputs = 1
            raise Failure.of(Kind.EMPTY, f"Its reply was unusable: {problem}.") from None
