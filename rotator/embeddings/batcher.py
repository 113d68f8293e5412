"""The entry point for embedding requests. It checks them, reads the cache, and queues the other texts in a lane."""

from dataclasses import replace
from functools import partial

from rotator.cache.entry import Cached
from rotator.cache.vectors import Cache, CacheQuery
from rotator.dialects.vectors import Embeddings
from rotator.embeddings.cut_texts import maybe_cut
from rotator.embeddings.inputs import InputText, read_request, read_texts, take_prefix
from rotator.embeddings.lanes import Lanes, Resolved
from rotator.embeddings.queue import OnVector, Submission
from rotator.embeddings.targets import AliasModels, agree_on_task, space_of
from rotator.errors import ProviderError
from rotator.model.request import VIA_HEADER, Request
from rotator.model.usage import Size
from rotator.pipeline.admit import admit, affordable, prepare_prices
from rotator.pipeline.context import Context
from rotator.pipeline.resolve import resolve


class Coalescer:
    """Merges concurrent embedding requests into few upstream calls, and splits large ones."""

    def __init__(self, *, batch_size: int | None = None) -> None:
        self._aliases, self._cache = AliasModels(), Cache()
        self._lanes = Lanes(self._cache, batch_size)

    async def embed(self, context: Context, sent: Request, on_vector: OnVector | None = None) -> Embeddings:
        """Returns the vectors for one request.

        The request passes the pipeline's usual phases, except that a lane orders the targets and makes the attempts,
        for many requests at once.

        `on_vector` gets each new vector as it arrives, and the cached ones last. If the request fails, it still gets
        the vectors of the calls in flight.
        """
        record, request = context.record, read_request(sent.body)
        targets = self._aliases.one_model(context, (await resolve(context, sent)).targets)
        prefix = take_prefix(request.parameters, targets[0])
        targets = agree_on_task(request.parameters, targets)
        cached = not request.whole and "no-cache" not in sent.headers.get("cache-control", "").lower()
        space = space_of(context, request.parameters, targets)
        resolved = Resolved(context, request, targets, space, sent.headers.get(VIA_HEADER, ""), cached)
        context.services.tiers.configure(context.services.pool.snapshot.settings)
        self._cache.configure(context.services.tiers, context.services.clock)
        with self._lanes.room_for(context.caller.identity, len(request.inputs)):
            record.inputs = len(request.inputs)
            if context.caller.limits:
                await admit(context)
            texts, digests = await read_texts(request, targets, prefix, space)
            vectors = await self._vectors(resolved, texts, digests, on_vector)
        record.target = record.target or str(targets[0])
        provider = record.target.partition("/")[0]
        in_order = [vectors[digest] for digest in digests]
        return Embeddings(record.model, provider, in_order, sum(resolved.billed), request.packing)

    async def aclose(self) -> None:
        """Fails every waiting request, and returns once the vectors already received are on disk."""
        await self._lanes.aclose()
        await self._cache.flush()

    async def _vectors(
        self, resolved: Resolved, texts: dict[bytes, InputText], digests: list[bytes], on_vector: OnVector | None
    ) -> dict[bytes, bytes]:
        """Returns each text's vector by its digest, from the cache where possible and otherwise from the provider."""
        context = resolved.context
        hits = await self._cached(resolved, texts) if resolved.cached else {}
        missing = {digest: text for digest, text in texts.items() if digest not in hits}
        size = Size(sum(text.estimate_tokens() for text in missing.values()) if context.caller.limits else 1)
        if missing:
            for target in resolved.targets:
                await prepare_prices(context, target, size)
            resolved = replace(resolved, targets=affordable(context, size, resolved.targets))
        vectors = await self._fetch(resolved, missing, cached=resolved.cached, on_vector=on_vector)
        if vectors and hits and not self._cache.proves(resolved.space, hits):
            # The hits lack evidence: their spot check got no answer, or the new reply voided it. The provider has just
            # answered, so look them up again, which checks them.
            hits = await self._cached(resolved, {digest: texts[digest] for digest in hits})
            dropped = {digest: text for digest, text in texts.items() if digest not in hits and digest not in vectors}
            vectors = vectors | await self._fetch(resolved, dropped, cached=True, on_vector=on_vector)
        vectors = vectors | {digest: cached.vector for digest, cached in hits.items()}
        if len(set(map(len, vectors.values()))) > 1:
            self._cache.forget(resolved.space, resolved.context.services.clock.now())
            raise ProviderError("The model's vectors changed width. Send the request again.")
        resolved.context.record.cache_hits = sum(digest in hits for digest in digests)
        if on_vector:
            for digest, cached in hits.items():
                on_vector(texts[digest].index, cached.vector)
        return vectors

    async def _cached(self, resolved: Resolved, texts: dict[bytes, InputText]) -> dict[bytes, Cached]:
        async def embed_again(sample: list[bytes]) -> dict[bytes, bytes]:
            return await self._fetch(resolved, {digest: texts[digest] for digest in sample}, cached=False)

        model = resolved.context.record.model
        return await self._cache.find(
            CacheQuery(resolved.space, list(texts), model, embed_again, partial(maybe_cut, resolved, texts))
        )

    async def _fetch(
        self, resolved: Resolved, texts: dict[bytes, InputText], *, cached: bool, on_vector: OnVector | None = None
    ) -> dict[bytes, bytes]:
        """Gets vectors through a lane. With `cached`, one that has reached the cache meanwhile is not sent for."""
        if not texts:
            return {}
        record = resolved.context.record
        submission = Submission(record, texts, resolved.request.user, on_vector)
        await self._lanes.serve(resolved, submission, cached=cached)
        resolved.billed.append(submission.tokens)
        return submission.vectors
