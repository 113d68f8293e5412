"""One upstream embedding call: filled when it holds a key, checked, and shared out."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rotator.dialects.vectors import BadVectors, read_reply
from rotator.embeddings.inputs import share_out, upstream_body
from rotator.embeddings.queue import Entry, Job, Queue
from rotator.errors import BadRequestError
from rotator.failures.rules import CALLER_FAULTS, KEY_FAULTS, Kind
from rotator.failures.verdicts import Failure, Verdict
from rotator.model.record import Record
from rotator.model.request import EMBEDDINGS, Request, to_json
from rotator.pipeline.exchange import Services
from rotator.pipeline.retry import Work
from rotator.pool.leases import Lease
from rotator.routing.snapshot import Target
from rotator.transports.direct import unusable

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
class Terms:
    """What all the inputs in a lane have in common."""

    services: Services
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


class Batch(Work[tuple[list[bytes], list[int]]]):
    """With a queue it fills itself, and gives its inputs back whenever it has to find another key."""

    route = EMBEDDINGS

    def __init__(self, terms: Terms, queue: Queue, entries: list[Entry] | None = None) -> None:
        self._terms, self._queue, self._open = terms, queue, entries is None
        self.record = Record()
        self.entries: list[Entry] = []
        self.jobs: list[Job] = []
        self.handed_over: list[Entry] = []
        self.holds_key = self.width_changed = False
        self.on_change: Callable[[], None] = lambda: None
        self._hold(entries or [])

    def prepare(self, lease: Lease) -> None:
        terms, each_counts = self._terms, lease.provider.profile.embedding.input_is_request
        if self._open and not self.entries:
            requests, tokens = lease.room()
            most = min(terms.caps.inputs, requests) if each_counts else terms.caps.inputs
            self._hold(self._queue.take(most, min(terms.caps.tokens, tokens)))
        if not self.entries:
            raise NothingLeft
        lease.resize(len(self.entries) if each_counts else 1, sum(entry.tokens for entry in self.entries))
        self.holds_key = True
        self.on_change()

    async def send(self, lease: Lease) -> tuple[list[bytes], list[int]]:
        terms, inputs = self._terms, [entry.input for entry in self.entries]
        transports, target = terms.services.transports, Target(lease.provider, lease.want.target.model)
        dimensions = terms.parameters.get("dimensions")
        for job in self.jobs:
            job.record.attempts.append(self.record.attempts[-1])
            del job.record.attempts[:-64]
        if lease.provider.wire == "local":
            prompt_name = terms.parameters.get("prompt_name")
            texts = list(map(str, inputs))
            answer = await transports.local.embed(target.model, texts, prompt_name=prompt_name, dimensions=dimensions)
            lease.succeed(EMBEDDINGS, {})
            return answer

        call = Request(EMBEDDINGS, upstream_body(target, inputs, terms.parameters), terms.headers)
        reply = await transports.send(call, target.provider, target.model, lease.key)
        vectors, billed = await self._read(reply.body, reply.headers)
        width = len(vectors[0])
        if dimensions and width != 4 * dimensions:
            message = f"{target} ignores 'dimensions': {dimensions} were asked for and {width // 4} came. Leave it out."
            raise BadRequestError(message, param="dimensions")
        if terms.caps.widths.setdefault(dimensions, width) != width:
            self.width_changed = True
            raise Failure.of(Kind.EMPTY, f"Its vectors are now {width // 4} wide, unlike the ones before.")
        lease.succeed(EMBEDDINGS, reply.headers)
        weights = [entry.tokens for entry in self.entries]
        return vectors, weights if billed is None else share_out(billed, weights)

    def sent(self) -> bytes:
        return to_json([self._terms.parameters, self._terms.targets[0].model, [entry.input for entry in self.entries]])

    def failed(self, verdict: Verdict | None) -> None:
        if self._open and (verdict is None or verdict.kind in KEY_FAULTS):
            self.give_back()
            self.on_change()
        elif verdict and len(self.entries) > 1 and not self._terms.whole:
            # Servers also answer one unusable input with a 500, or with a reply that fails the checks.
            suspect = verdict.kind is Kind.EMPTY or (verdict.status in (424, 500) and len(self.jobs) > 1)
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
        for job in self.jobs:
            job.sending -= 1
        self.entries, self.jobs = entries, list({job: None for entry in entries for job, _ in entry.places})
        for job in self.jobs:
            job.sending += 1

    async def _read(self, content: bytes, headers: Any) -> tuple[list[bytes], int | None]:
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
                self._terms.caps.inputs = 1
            raise Failure.of(Kind.EMPTY, f"Its reply was unusable: {problem}.") from None
