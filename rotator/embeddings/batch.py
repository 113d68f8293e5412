"""One upstream embedding call, which takes its texts once it has a key and checks the vectors that come back."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from rotator.config.settings import Settings
from rotator.dialects.bills import bill_in, usage_of_large_reply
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

MAX_RECORDED = 64  # attempts kept in the record of one request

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
    space: bytes  # the prefix under which its vectors are cached
    learned: LearnedLimits
    whole: bool  # the texts affect each other's vectors, so they must all go in one call


class Batch(Call[Vectors]):
    """The texts of one upstream call, in the form that the retry loop sends.

    A new batch is "open": it waits for a key while empty, and fills itself from the queue once it has one, so scarce
    quota makes batches larger. If that key gets a rate limit or quota error, the batch returns its texts to the
    queue. After any other error it keeps them. A part of a refused batch is created with its texts, and is never
    open.
    """

    route = EMBEDDINGS

    def __init__(
        self, spec: BatchSpec, queue: TextQueue, wake: Callable[[], None], entries: list[QueuedText] | None = None
    ):
        """`wake` is called when the batch gets a key or returns its texts to the queue."""
        self._spec, self._queue, self._wake = spec, queue, wake
        self._open = entries is None and not spec.whole
        self._fused = self._base64 = self._in_flight = False
        self._payers: list[Submission | None] = []  # who pays for each text of the latest attempt
        self._weights: list[int] = []  # the tokens of each of those texts, by which the bill is divided
        self._participants: list[Submission] = []  # the submissions that wanted any of those texts
        self.record, self.settings = Record(), spec.settings
        self.entries: list[QueuedText] = []
        self.submissions: list[Submission] = []  # those that want any of `entries`
        self.handed_over: list[QueuedText] = []  # texts that were given to smaller batches
        loop = asyncio.get_running_loop()
        self.made_at = loop.time()
        self.finished: asyncio.Future[None] = loop.create_future()  # done when the retry loop has ended
        self.lease: Lease | None = None  # of the latest attempt that was not a hedge; None while it waits empty
        self.error: ClassifiedError | None = None  # the latest upstream error other than a 429
        self._hold(queue.take(inf, inf) if spec.whole else entries or [])
        self.head = self.entries[0] if self.entries else queue.first()  # a key must have room for this text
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
        """Whether the call has taken far longer than is usual for its target."""
        now = self._spec.services.clock.now()
        return self.lease is not None and self.lease.candidate.upstream.health.evidence.is_overdue(self.sent_at, now)

    @property
    def abandoned(self) -> bool:
        """Whether every caller who asked for its texts, or its parts' texts, has left. False if it has no texts."""
        entries = self.entries + self.handed_over
        return bool(entries) and not any(entry.waiters for entry in entries)

    def encode(self, lease: Lease) -> Request:
        if self._open and not self.entries:
            self._fill(lease)
        if not self.entries:
            self.is_withdrawn = True  # other batches took the texts while this one waited
            raise NotSent
        lease.resize(self._requests(lease.target), self.tokens)
        if not self._in_flight:  # a hedge does not replace the lease, since the earlier call may still answer first
            self.lease, self.kind, self._in_flight = lease, CallKind.of(EMBEDDINGS, self.tokens), True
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
        self._weights, self._participants = [entry.tokens for entry in self.entries], list(self.submissions)
        for submission in self._participants:
            submission.record.attempts.append(attempt)
            del submission.record.attempts[:-MAX_RECORDED]

    def ended(self, attempt: AttemptRecord) -> None:
        """Gives each request its part of the call's bill."""
        parts: Counter[Submission | None] = Counter()
        for payer, share in zip(self._payers, share_out(attempt.usage.input, self._weights), strict=True):
            parts[payer] += share
        for submission in self._participants:
            tokens, record = parts[submission], submission.record
            cost = attempt.cost and attempt.cost * tokens / max(attempt.usage.input, 1)
            part = replace(attempt, usage=Usage(tokens), cost=cost if tokens else 0.0)
            record.attempts[:] = [part if other is attempt else other for other in record.attempts]
            record.add_usage_of(part)
            submission.tokens += tokens if attempt.outcome == "ok" else 0

    async def first_output(self, attempt: Attempt[Vectors], reply: Reply) -> Vectors:
        attempt.meter.note_reply(bill_in(usage_of_large_reply(reply.body)), 0)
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
        """Learns from the error, and withdraws the batch if it should be smaller or use another encoding.

        A withdrawn batch's texts go back to the queue. It always returns False, since a batch is never rewritten.
        """
        self._in_flight = False
        if error is None or error.kind in (Kind.RATE, Kind.QUOTA):
            self._requeue(error)
            return False
        self.error, self._open = error, False  # keep these texts, since they may have caused the error
        if self.divisible and (cap := self._stated_cap(error)):
            self._spec.learned.inputs.lower(cap)
            self.is_withdrawn = True
        else:
            self.is_withdrawn = self._base64 and self._fall_back_to_floats(error)
        return False

    def hand_over(self, entries: list[QueuedText]) -> None:
        """Gives these texts to a smaller batch, which is responsible for them from now on."""
        given = set(entries)
        self.handed_over += entries
        self._hold([entry for entry in self.entries if entry not in given])

    def take_back(self, entries: list[QueuedText]) -> None:
        self._hold(entries + self.entries)

    def release_texts(self) -> list[QueuedText]:
        """Empties the batch, and returns the texts that it held."""
        entries = self.entries
        self._hold([])
        return entries

    def give_back(self, *, last: bool = False) -> None:
        """Returns its texts to the front of the queue or, with `last`, behind those of other submissions."""
        if self.entries:
            self._queue.put_back(self.release_texts(), last=last)
            self._wake()

    def _fill(self, lease: Lease) -> None:
        learned, room = self._spec.learned, lease.room()
        max_inputs: float = learned.inputs.allow(self._queue.inputs)
        if profile_of(lease.target).input_is_request:
            max_inputs = min(max_inputs, room.requests)
        max_tokens = min(learned.tokens.allow(self._queue.tokens), learned.search.limit, room.tokens)
        self._hold(self._queue.take(max_inputs, max_tokens))

    def _requeue(self, error: ClassifiedError | None) -> None:
        """Returns an open batch's texts to the queue when its key had no room, so that it waits for another empty."""
        if not self._open:
            return
        if error and error.unit != "requests" and self.lease and self.divisible:
            now = self._spec.services.clock.now()
            self._spec.learned.search.refused(self.lease.key.fingerprint, self.tokens, self.sent_at, now)
        # A single text may be larger than any key's token bucket, so it goes last and does not block the others.
        self.give_back(last=error is not None and not self.divisible)
        self.lease, self.head = None, self._queue.first()
        self._size_demands()

    def _stated_cap(self, error: ClassifiedError) -> int | None:
        """Returns the cap on inputs for one call, if the provider's reply makes it certain."""
        if self._fused:
            return 1
        if error.kind is not Kind.BATCH_TOO_LARGE or "token" in error.message.lower():
            return None
        found = _STATED_CAP.search(error.message)
        if found and 0 < int(found[1]) < len(self.entries) and found[0].encode() not in self.sent():
            return int(found[1])
        return None

    def _fall_back_to_floats(self, error: ClassifiedError) -> bool:
        """Makes later calls ask for floats if base64 may have caused the error. Returns True to resend this one."""
        encoding = self._spec.learned.encoding
        found = _ENCODING.search(f"{error.param} {error.message}")
        named = found is not None and not (encoding.proven and found[0].encode() in self.sent())
        if not named and (encoding.proven or error.kind is not Kind.CALLER):
            return False
        encoding.refused(self._spec.services.clock.now())
        # With several keys or several texts, floats are tried anyway: on the next key, or on half of the batch.
        only_chance = not self.divisible and self.lease is not None and len(self.lease.target.provider.keys) == 1
        return named or (only_chance and error.client_error is None)

    def _parameters(self) -> dict[str, Any]:
        """Returns the call's parameters. They include `user` only if all its texts come from the same user."""
        user = self.submissions[0].user if self.submissions else None
        if user is None or any(submission.user != user for submission in self.submissions):
            return self._spec.parameters
        return self._spec.parameters | {"user": user}

    def _requests(self, target: Target) -> int:
        return max(len(self.entries), 1) if profile_of(target).input_is_request else 1

    def _size_demands(self) -> None:
        """Updates the requests and tokens that the batch needs from a key at each target."""
        least = self.head.tokens if self.head else 1
        self.candidates = [
            one._replace(demand=Demand(self._requests(one.target), self.tokens or least, self._spec.client))
            for one in self.candidates
        ]

    def _hold(self, entries: list[QueuedText]) -> None:
        """Makes `entries` the batch's texts, and updates everything that is derived from them."""
        for submission in self.submissions:
            submission.calls.discard(self.finished)
        self.entries, self.tokens = entries, tokens_in(entries)
        self.divisible = len(entries) > 1 and not self._spec.whole
        self.submissions = list(dict.fromkeys(submission for entry in entries for submission in entry.waiters))
        for submission in self.submissions:
            submission.calls.add(self.finished)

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
