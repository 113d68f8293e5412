"""Assigns requests to lanes, and limits the inputs that one client may have in progress."""

import contextlib
from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from rotator.cache.vectors import Cache
from rotator.embeddings.batch import BatchSpec
from rotator.embeddings.body import profile_of
from rotator.embeddings.caps import LearnedLimits
from rotator.embeddings.inputs import MAX_INPUTS, EmbeddingRequest
from rotator.embeddings.lane import Lane
from rotator.embeddings.queue import Submission
from rotator.errors import RateLimitError, shutting_down
from rotator.model.request import VIA_HEADER
from rotator.pipeline.context import Context
from rotator.routing.provider import Target
from rotator.tasks import Supervisor

MAX_HELD_INPUTS = 16 * MAX_INPUTS  # across all the requests in progress
MAX_LEARNED = 64  # sets of learned limits kept for each client
SIZE_CLASSES = (48, 1024)  # the most tokens in a query, and in a request of a passage or two


@dataclass(frozen=True, slots=True)
class Resolved:
    """An embedding request with its targets resolved."""

    context: Context
    request: EmbeddingRequest
    targets: list[Target]
    space: bytes  # requests in one space get the same vector for the same text
    via: str
    cached: bool  # whether the cache may answer it
    billed: list[int] = field(default_factory=list)  # the tokens of the calls that answered it


class Lanes:
    """The lanes that have callers.

    A lane is created for its first caller and deleted when its last one leaves. Only its learned limits are kept.
    """

    def __init__(self, cache: Cache, batch_size: int | None) -> None:
        self._cache, self._batch_size = cache, batch_size or MAX_INPUTS
        self._lanes: dict[Hashable, Lane] = {}
        self._learned: dict[str, OrderedDict[Hashable, LearnedLimits]] = {}  # by client
        self._held: Counter[str] = Counter()  # inputs, by client
        self._tasks = Supervisor()
        self._closed = False

    @contextlib.contextmanager
    def room_for(self, client: str, inputs: int) -> Iterator[None]:
        """Counts a request's inputs against its client for the length of the block, or raises a 429.

        A client may hold no more inputs than are still free, so one that floods always leaves room for the others.
        """
        if self._held[client] + inputs > MAX_HELD_INPUTS - self._held.total():
            message = f"This client key already has {self._held[client]} inputs under way."
            raise RateLimitError(message, code="queue_full", retry_after=1)
        self._held[client] += inputs
        try:
            yield
        finally:
            self._held[client] -= inputs

    async def serve(self, resolved: Resolved, submission: Submission, *, cached: bool) -> None:
        if self._closed:
            raise shutting_down()
        name = _lane_name(resolved, submission)
        if name not in self._lanes:
            self._lanes[name] = Lane(self._spec(resolved), self._cache, self._tasks)
        lane = self._lanes[name]
        try:
            await lane.serve(submission, cached=cached)
        finally:
            if lane.idle:
                del self._lanes[name]

    async def aclose(self) -> None:
        self._closed = True
        for lane in self._lanes.values():
            lane.fail_all(shutting_down())
        await self._tasks.aclose()

    def _spec(self, resolved: Resolved) -> BatchSpec:
        context, request = resolved.context, resolved.request
        return BatchSpec(
            services=context.services,
            settings=context.settings,
            client=context.caller.identity,
            targets=resolved.targets,
            parameters=request.parameters,
            headers={VIA_HEADER: resolved.via},
            space=resolved.space,
            learned=self._learned_for(resolved),
            whole=request.whole,
        )

    def _learned_for(self, resolved: Resolved) -> LearnedLimits:
        inputs = min(self._batch_size, *map(_configured_inputs, resolved.targets))
        tokens = min(profile_of(target).tokens for target in resolved.targets)
        own = self._learned.setdefault(resolved.context.caller.identity, OrderedDict())
        name = resolved.space, inputs
        if name not in own:
            own[name] = LearnedLimits(inputs, tokens)
        own.move_to_end(name)
        if len(own) > MAX_LEARNED:
            own.popitem(last=False)
        return own[name]


def _lane_name(resolved: Resolved, submission: Submission) -> Hashable:
    """Returns the key of the request's lane. A request that must go in one call gets a lane to itself."""
    if resolved.request.whole:
        return submission
    profile = profile_of(resolved.targets[0])
    size = _size_class(submission, profile.tokens) if profile.sizes_apart else 0
    # Providers compare by identity, so a reload starts new lanes.
    return (resolved.context.caller.identity, resolved.space, resolved.via, size, *resolved.targets)


def _size_class(submission: Submission, call_tokens: int) -> int:
    """Returns a number that puts requests of very different sizes in different lanes.

    A text is never split between calls, so one larger than a call gets a further class for each doubling in size.
    """
    sizes = [text.estimate_tokens() for text in submission.texts.values()]
    return bisect_left(SIZE_CLASSES, sum(sizes)) + (max(sizes) // call_tokens).bit_length()


def _configured_inputs(target: Target) -> int:
    provider = target.provider
    own = provider.model_settings(target.model).embed_batch
    return own or provider.settings.embed_batch or profile_of(target).inputs
