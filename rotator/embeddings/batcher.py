"""The way in for embedding requests: validate, read the cache, and queue the rest in a lane."""

import asyncio
import hashlib
import secrets
from array import array
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Protocol, Self

from rotator.dialects.vectors import Embeddings
from rotator.embeddings import inputs
from rotator.embeddings.batch import BatchSpec, Caps
from rotator.embeddings.cache import Cache
from rotator.embeddings.lane import Lane
from rotator.embeddings.queue import Submission
from rotator.errors import BadRequestError, RateLimitError, RotatorError, shutting_down
from rotator.model.record import Record
from rotator.model.request import EMBEDDINGS, VIA_HEADER, Request, to_json
from rotator.model.usage import Usage
from rotator.objects import Fields, wrap
from rotator.pipeline.admit import admit
from rotator.pipeline.context import Context
from rotator.pipeline.resolve import resolve
from rotator.pipeline.services import Services
from rotator.providers.bundled import vocabulary
from rotator.routing.provider import Target

MOST_QUEUED_INPUTS = 8 * inputs.MOST_INPUTS
MOST_IDLE_LANES = 256
_TURN = 100_000  # roughly the bytes of input to take in between turns of the event loop


class Client(Protocol):
    """What a batcher needs of a RotatingClient."""

    async def open(self) -> Services: ...


class EmbeddingBatcher:
    """Merges concurrent embedding requests into few upstream calls, and splits large ones.

    `RotatingClient.aembedding` already uses one. Another has its own queues and cache.
    """

    def __init__(self, client: Client, *, batch_size: int | None = None) -> None:
        self._client, self._batch_size = client, batch_size
        self._cache = Cache()
        self._lanes: OrderedDict[Hashable, Lane] = OrderedDict()
        self._caps: OrderedDict[Hashable, Caps] = OrderedDict()
        self._queued = 0
        self._closed = False

    async def aembedding(self, *, model: str, input: Any, **parameters: Any) -> Fields:
        with Context(await self._client.open(), Record(route=EMBEDDINGS)) as context:
            answer = await self.embed(context, Request(EMBEDDINGS, {**parameters, "model": model, "input": input}))
        data = []
        for rows in answer.slices():
            data += rows if answer.as_base64 else [row | {"embedding": row["embedding"].tolist()} for row in rows]
            await asyncio.sleep(0)
        return Fields(wrap(answer.envelope() | {"data": data}))

    async def embed(self, context: Context, sent: Request) -> Embeddings:
        """The pipeline's phases, but the lane orders the targets and makes the attempts, for many requests at once."""
        record, request = context.record, inputs.read_request(sent.body)
        targets, size = inputs.same_model(await resolve(context, sent)), len(request.inputs)
        prefix = inputs.take_prefix(request.parameters, targets[0])
        if self._queued + size > MOST_QUEUED_INPUTS:
            raise RateLimitError(f"{self._queued} inputs are already queued.", code="queue_full", retry_after=1)
        record.inputs = size
        loop = asyncio.get_running_loop()
        submission, lane = Submission(record, [b""] * size, size, loop.time(), loop.create_future()), None
        self._queued += size
        try:
            as_ids = request.token_ids and not prefix and all(map(inputs.takes_token_ids, targets))
            # Vectors are shared, and cached, only among requests that agree on all of this.
            places = [(target.provider.name, target.provider.base, target.model) for target in targets]
            scope = to_json([record.caller, places, as_ids, sorted(request.parameters.items())])
            whole = bool(request.parameters.get("late_chunking"))
            cached = not whole and "no-cache" not in sent.headers.get("cache-control", "").lower()
            wanted = await self._read_inputs(
                submission, request, targets[0], prefix, scope, as_ids=as_ids, cached=cached
            )
            await admit(context, sum(tokens for *_, tokens in wanted))
            if wanted:
                lane = self._lane(context, targets, request.parameters, scope, sent.headers.get(VIA_HEADER, ""), whole)
                await self._enqueue(lane, submission, wanted, cached)
            if error := await submission.future:
                raise error
            if size > 1 and len(set(map(len, submission.vectors))) > 1:
                self._cache.clear()
                raise RotatorError("The model's vectors changed width. Send the request again.", status=502)
            submission.served_by = submission.served_by or targets[0]
            return Embeddings(
                record.model,
                submission.served_by.provider.name,
                submission.vectors,
                submission.tokens,
                request.as_base64,
            )
        finally:
            self._queued -= size
            submission.future.cancel()
            if lane:
                lane.leave(submission)
            record.usage = Usage(submission.tokens)
            record.target = str(submission.served_by or "")

    async def aclose(self) -> None:
        """Every waiting caller gets an error."""
        self._closed = True
        tasks = [task for lane in self._lanes.values() for task in lane.tasks]
        for lane in self._lanes.values():
            for submission in lane.submissions:
                submission.end(shutting_down())
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _read_inputs(
        self,
        submission: Submission,
        request: inputs.EmbeddingRequest,
        target: Target,
        prefix: str,
        scope: bytes,
        *,
        as_ids: bool,
        cached: bool,
    ) -> list[tuple[int, bytes, inputs.Input, int]]:
        """Check every input before any is sent, and return those that the cache does not have."""
        words = await asyncio.to_thread(vocabulary) if request.token_ids and not as_ids else None
        seed, wanted, work = hashlib.sha256(scope), [], 0
        for index, given in enumerate(request.inputs):
            item = inputs.checked(given, index, request.token_ids)
            if words and not isinstance(item, str):
                item = inputs.decode(item, index, words)
            if isinstance(item, str):
                item = prefix + item
            if not item and not target.provider.profile.embedding.takes_empty:
                raise BadRequestError(f"input[{index}] is empty, which {target} refuses.", param=f"input[{index}]")
            hasher = seed.copy()
            try:
                hasher.update(item.encode() if isinstance(item, str) else array("I", item))
            except UnicodeEncodeError:
                raise BadRequestError(f"input[{index}] is not valid Unicode.", param=f"input[{index}]") from None
            digest = hasher.digest()
            if cached and (vector := self._cache.get(digest)):
                submission.record.cache_hits += 1
                submission.deliver(index, vector)
            else:
                wanted.append((index, digest, item, inputs.estimate_tokens(item)))
            if (work := work + 200 + len(given) * (10 if request.token_ids else 1)) > _TURN:
                work = 0
                await asyncio.sleep(0)
        return wanted

    async def _enqueue(
        self, lane: Lane, submission: Submission, wanted: list[tuple[int, bytes, inputs.Input, int]], cached: bool
    ) -> None:
        lane.submissions.add(submission)
        for count, (index, digest, item, tokens) in enumerate(wanted, 1):
            # It may have arrived since the cache was read.
            if count > 2048 and cached and (vector := self._cache.get(digest)):
                submission.deliver(index, vector)
            else:
                lane.queue.add(submission, index, index.to_bytes(4) if lane.spec.whole else digest, item, tokens)
            if count % 2048 == 0 and not lane.spec.whole:
                await asyncio.sleep(0)
                if submission.future.done():
                    return
        if lane.spec.whole:
            lane.send_whole()
        else:
            lane.poke()

    def _lane(
        self, context: Context, targets: list[Target], parameters: dict[str, Any], scope: bytes, via: str, whole: bool
    ) -> Lane:
        if self._closed:
            raise shutting_down()
        # Providers compare by identity, so a reload starts new lanes and caps.
        name = (scope, via, *targets, whole and secrets.token_bytes(8))
        if lane := self._lanes.get(name):
            self._lanes.move_to_end(name)
            return lane
        if len(self._lanes) >= MOST_IDLE_LANES:
            self._lanes = OrderedDict((n, old) for n, old in self._lanes.items() if old.submissions or old.tasks)
        spec = BatchSpec(
            context.services,
            context.settings,
            context.caller.name,
            targets,
            parameters,
            {VIA_HEADER: via},
            self._caps_of(targets),
            whole,
        )
        lane = self._lanes[name] = Lane(spec, self._cache)
        return lane

    def _caps_of(self, targets: list[Target]) -> Caps:
        if (caps := self._caps.get(tuple(targets))) is None:
            sizes = [
                provider.model_settings(model).embed_batch
                or provider.settings.embed_batch
                or provider.profile.embedding.inputs
                for provider, model in targets
            ]
            tokens = min(target.provider.profile.embedding.tokens for target in targets)
            caps = self._caps[tuple(targets)] = Caps(min(*sizes, self._batch_size or inputs.MOST_INPUTS), tokens)
            if len(self._caps) > MOST_IDLE_LANES:
                self._caps.popitem(last=False)
        return caps
