"""One upstream embedding call: filled when it holds a key, and checked when it is answered."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from rotator.config.settings import Settings
from rotator.dialects.bills import bill_in, usage_at_the_end
from rotator.dialects.vectors import FLOAT_BYTES, BadVectors, VectorReader, Vectors
from rotator.embeddings.body import may_ask_for_base64, profile_of, upstream_body
from rotator.embeddings.caps import LearnedLimits
from rotator.embeddings.queue import QueuedText, Submission, TextQueue, tokens_in
from rotator.embeddings.shares import share_out
from rotator.errors import BadRequestError
from rotator.failures.classify import ClassifiedError, Failure
from rotator.failures.demand import Demand
from rotator.failures.rules import Kind
from rotator.model.record import AttemptRecord, Record
from rotator.model.request import EMBEDDINGS, Reply, Request, to_json
from rotator.model.usage import Bill, Size, Usage
from rotator.pipeline.attempt import Attempt, Call, NotSent
from rotator.pipeline.services import Services
from rotator.pool.hedging import CallKind
from rotator.pool.lease import Lease
from rotator.pool.upstream import Candidate
from rotator.routing.provider import Target
from rotator.transports.base import unusable

MAX_RECORDED = 64  # attempts in the record of one request

# In "batch size 40 > maximum allowed batch size 32", the cap is the number that no ">" follows.
_STATED_CAP = re.compile(r"(?:at most|batch size(?: limit)?(?: is| of)?|max(?:imum)?(?: of)?|<=) (\d{1,6})\b(?!.* > )")
_ENCODING = re.compile(r"base64|encoding.?format|embedding_type", re.I)


@dataclass(frozen=True, slots=True)
class BatchSpec:
    """What all the batches of a lane have in common."""

    services: Services
    settings: Settings
    client: str
    targets: list[Target]
    parameters: dict[str, Any]
    headers: dict[str, str]
    space: bytes  # where its vectors are cached
    learned: LearnedLimits
    whole: bool  # the texts affect each other, so they go together or not at all


class Batch(Call[Vectors]):
    """The texts of one call.

    An open batch waits for a key empty, and fills itself from the queue when it has one, so scarce quota
    makes batches larger. If that key turns out to be spent, it gives the texts back. After any other
    refusal it keeps them, and so does a part of a refused batch, which is made with its texts.
    """

    route = EMBEDDINGS

    def __init__(
        self, spec: BatchSpec, queue: TextQueue, wake: Callable[[], None], entries: list[QueuedText] | None = None
    ):
        """`wake` is called when it takes a key or gives its texts back."""
        self._spec, self._queue, self._wake = spec, queue, wake
        self._open = entries is None and not spec.whole
        self._fused = self._base64 = self._is_out = False
        self._payers: list[Submission | None] = []  # of the texts in its latest attempt
        self._weights: list[int] = []  # likewise
        self._riders: list[Submission] = []  # that wanted any of them
        self.record, self.settings = Record(), spec.settings
        self.entries: list[QueuedText] = []
        self.submissions: list[Submission] = []  # that want them
        self.handed_over: list[QueuedText] = []  # to its parts
        loop = asyncio.get_running_loop()
        self.made_at = loop.time()
        self.landed: asyncio.Future[None] = loop.create_future()  # done once its tries end
        self.lease: Lease | None = None  # of its latest attempt but for hedges, unless it waits empty
        self.error: ClassifiedError | None = None  # on its latest refusal, 429s aside
        self._hold(queue.take(inf, inf) if spec.whole else entries or [])
        self.head = self.entries[0] if self.entries else queue.first()  # the least that a key must have room for
        pool = spec.services.pool
        self.candidates = [
            Candidate(target, pool.upstream(target.provider, target.model), Demand(client=spec.client))
            for target in spec.targets
        ]
        self._size_demands()

    @property
    def sent_at(self) -> float:
        return self.lease.started if self.lease else inf

    @property
    def overdue(self) -> bool:
        now = self._spec.services.clock.now()
        return self.lease is not None and self.lease.candidate.upstream.health.evidence.is_overdue(self.sent_at, now)

    @property
    def abandoned(self) -> bool:
        """Whether it has texts, itself or in its parts, and all who asked for them have left."""
        entries = self.entries + self.handed_over
        return bool(entries) and not any(entry.waiters for entry in entries)

    def encode(self, lease: Lease) -> Request:
        if self._open and not self.entries:
            self._fill(lease)
        if not self.entries:
            self.is_withdrawn = True  # other batches took the texts while this one waited
            raise NotSent
        lease.resize(self._requests(lease.target), self.tokens)
        if not self._is_out:  # or else this is a hedge, and the answer may still be that of the earlier call
            self.lease, self.kind, self._is_out = lease, CallKind.of(EMBEDDINGS, self.tokens), True
        self._wake()
        spec, contents = self._spec, [entry.content for entry in self.entries]
        self._base64 = spec.learned.encoding.base64(lease.started) and may_ask_for_base64(lease.target, spec.parameters)
        body = upstream_body(lease.target, contents, self._parameters(), base64=self._base64)
        return Request(EMBEDDINGS, body, spec.headers)

    def size(self, lease: Lease) -> Size:
        return Size(self.tokens)

    def sending(self, attempt: AttemptRecord) -> None:
        super().sending(attempt)
        # Whoever first asked for a text pays for it, even after leaving.
        self._payers = [next(iter(entry.waiters), None) for entry in self.entries]
        self._weights, self._riders = [entry.tokens for entry in self.entries], list(self.submissions)
        for submission in self._riders:
            submission.record.attempts.append(attempt)
            del submission.record.attempts[:-MAX_RECORDED]

    def ended(self, attempt: AttemptRecord) -> None:
        """Gives each request its part of the call's bill."""
        parts: Counter[Submission | None] = Counter()
        for payer, share in zip(self._payers, share_out(attempt.usage.input, self._weights), strict=True):
            parts[payer] += share
        for submission in self._riders:
            tokens, record = parts[submission], submission.record
            cost = attempt.cost and attempt.cost * tokens / max(attempt.usage.input, 1)
            part = replace(attempt, usage=Usage(tokens), cost=cost if tokens else 0.0)
            record.attempts[:] = [part if other is attempt else other for other in record.attempts]
            record.add_usage_of(part)
            submission.tokens += tokens if attempt.outcome == "ok" else 0

    async def first_output(self, attempt: Attempt[Vectors], reply: Reply) -> Vectors:
        attempt.meter.note_reply(bill_in(usage_at_the_end(reply.body)), 0)
        vectors = await self._read(reply.body, reply.headers)
        self._weights = vectors.counts or self._weights
        if billed := vectors.billed or sum(vectors.counts or ()):
            attempt.meter.note_reply((attempt.meter.reported or Bill())._replace(usage=Usage(billed)), 0)
        width, asked = len(vectors.packed[0]) // FLOAT_BYTES, self._spec.parameters.get("dimensions")
        if asked and width != asked:
            message = f"{attempt.target} ignores 'dimensions': {asked} were asked for and {width} came."
            raise BadRequestError(f"{message} Leave it out.", param="dimensions")
        if not self._spec.learned.width.accepts(width):
            raise Failure.of(Kind.EMPTY, f"Its vectors are now {width} wide, unlike the ones before.")
        if self._base64:
            self._spec.learned.encoding.proven = True
        return vectors

    def sent(self) -> bytes:
        return to_json([self._parameters(), self._spec.targets[0].model, [entry.content for entry in self.entries]])

    def failed(self, lease: Lease, error: ClassifiedError | None) -> bool:
        """Learns from the error. A batch that should be cut or asked for differently is withdrawn, and filled again."""
        self._is_out = False
        if error is None or error.kind in (Kind.RATE, Kind.QUOTA):
            self._make_way(error)
            return False
        self.error, self._open = error, False  # whatever comes of this is about these very texts
        if self.divisible and (cap := self._stated_cap(error)):
            self._spec.learned.inputs.lower(cap)
            self.is_withdrawn = True
        else:
            self.is_withdrawn = self._base64 and self._turns_to_floats(error)
        return False

    def hand_over(self, entries: list[QueuedText]) -> None:
        """A smaller batch answers for these from now on."""
        given = set(entries)
        self.handed_over += entries
        self._hold([entry for entry in self.entries if entry not in given])

    def take_back(self, entries: list[QueuedText]) -> None:
        self._hold(entries + self.entries)

    def let_go(self) -> list[QueuedText]:
        entries = self.entries
        self._hold([])
        return entries

    def give_back(self, *, last: bool = False) -> None:
        if self.entries:
            self._queue.put_back(self.let_go(), last=last)
            self._wake()

    def _fill(self, lease: Lease) -> None:
        learned, room = self._spec.learned, lease.room()
        most_inputs: float = learned.inputs.allow(self._queue.inputs)
        if profile_of(lease.target).input_is_request:
            most_inputs = min(most_inputs, room.requests)
        most_tokens = min(learned.tokens.allow(self._queue.tokens), learned.search.most, room.tokens)
        self._hold(self._queue.take(most_inputs, most_tokens))

    def _make_way(self, error: ClassifiedError | None) -> None:
        """The key had no room after all, so the wait for another begins empty."""
        if not self._open:
            return
        if error and error.unit != "requests" and self.lease and self.divisible:
            now = self._spec.services.clock.now()
            self._spec.learned.search.refused(self.lease.key.fingerprint, self.tokens, self.sent_at, now)
        # A lone text may be more than any key's bucket holds, and must not keep the others waiting.
        self.give_back(last=error is not None and not self.divisible)
        self.lease, self.head = None, self._queue.first()
        self._size_demands()

    def _stated_cap(self, error: ClassifiedError) -> int | None:
        """The most inputs that a call may hold, if the reply leaves no doubt."""
        if self._fused:
            return 1
        if error.kind is not Kind.OVERFULL or "token" in error.message.lower():
            return None
        found = _STATED_CAP.search(error.message)
        if found and 0 < int(found[1]) < len(self.entries) and found[0].encode() not in self.sent():
            return int(found[1])
        return None

    def _turns_to_floats(self, error: ClassifiedError) -> bool:
        """Later calls ask for floats if base64 may be what was refused. True if this one should start again."""
        encoding = self._spec.learned.encoding
        found = _ENCODING.search(f"{error.param} {error.message}")
        named = found is not None and not (encoding.proven and found[0].encode() in self.sent())
        if not named and (encoding.proven or error.kind is not Kind.CALLER):
            return False
        encoding.refused(self._spec.services.clock.now())
        # Otherwise the next key, or a half, will try them.
        only_chance = not self.divisible and self.lease is not None and len(self.lease.target.provider.keys) == 1
        return named or (only_chance and error.client_error is None)

    def _parameters(self) -> dict[str, Any]:
        """With `user`, if the call is for one user alone."""
        user = self.submissions[0].user if self.submissions else None
        if user is None or any(submission.user != user for submission in self.submissions):
            return self._spec.parameters
        return self._spec.parameters | {"user": user}

    def _requests(self, target: Target) -> int:
        return max(len(self.entries), 1) if profile_of(target).input_is_request else 1

    def _size_demands(self) -> None:
        least = self.head.tokens if self.head else 1
        self.candidates = [
            one._replace(demand=Demand(self._requests(one.target), self.tokens or least, self._spec.client))
            for one in self.candidates
        ]

    def _hold(self, entries: list[QueuedText]) -> None:
        for submission in self.submissions:
            submission.calls.discard(self.landed)
        self.entries, self.tokens = entries, tokens_in(entries)
        self.divisible = len(entries) > 1 and not self._spec.whole
        self.submissions = list(dict.fromkeys(submission for entry in entries for submission in entry.waiters))
        for submission in self.submissions:
            submission.calls.add(self.landed)

    async def _read(self, content: bytes, headers: Mapping[str, str]) -> Vectors:
        reader = VectorReader(content, len(self.entries))
        try:
            while reader.read_some():
                await asyncio.sleep(0)
            return reader.vectors()
        except BadVectors as problem:
            if b'error"' in content[:4096]:
                raise unusable(content, headers) from None
            self._fused = problem.fused
            raise Failure.of(Kind.EMPTY, f"Its reply was unusable: {problem}.") from None
