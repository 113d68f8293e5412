"""The library's public embedding batcher, which wraps the coalescer for use from any event loop."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol, Self

from rotator.embeddings.batcher import Coalescer
from rotator.errors import RotatorError
from rotator.library.arguments import Options, plain, take_options
from rotator.library.loop_thread import LoopThread
from rotator.library.objects import EmbeddingList, wrap
from rotator.model.record import Record
from rotator.model.request import EMBEDDINGS, Request
from rotator.pipeline.context import Context
from rotator.pipeline.services import Services


class Client(Protocol):
    """What this batcher needs of a RotatingClient."""

    loop_thread: LoopThread

    async def open(self) -> Services: ...


class EmbeddingBatcher(Coalescer):
    """Merges concurrent embedding requests into few upstream calls, and splits large ones.

    `RotatingClient.aembedding` already uses one. A batcher that you create has its own queues, and shares the
    client's cache. Like its client, it can be used from any event loop.
    """

    def __init__(self, client: Client, *, batch_size: int | None = None) -> None:
        super().__init__(batch_size=batch_size)
        self._owner = client

    async def aembedding(self, *, model: str, input: Any, **parameters: Any) -> EmbeddingList:
        return await self._owner.loop_thread.run(self.prepare(model, input, parameters))

    def prepare(self, model: str, input: Any, parameters: dict[str, Any]) -> Callable[[], Awaitable[EmbeddingList]]:
        """Reads the arguments in the caller's thread, and returns the work to run on the client's loop."""
        options, fields = take_options(parameters)
        are_texts = isinstance(input, list) and all(isinstance(text, str) for text in input)
        fields = plain(fields) | {"model": model, "input": input if are_texts else plain(input)}
        return partial(self._answer, Request(EMBEDDINGS, fields, options.headers), options)

    async def aclose(self) -> None:
        """Closes the batcher. Every waiting caller gets an error."""
        with contextlib.suppress(RotatorError):  # the client has already closed, and its loop with it
            await self._owner.loop_thread.run(super().aclose)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _answer(self, request: Request, options: Options) -> EmbeddingList:
        services = await self._owner.open()  # the client's start-up does not count against the timeout
        return await options.apply(partial(self._send, services, request))

    async def _send(self, services: Services, request: Request) -> EmbeddingList:
        with Context(services, Record(route=EMBEDDINGS)) as context:
            answer = await self.embed(context, request)
        data = []
        for rows in answer.slices():
            data += rows if answer.as_base64 else [row | {"embedding": row["embedding"].tolist()} for row in rows]
            await asyncio.sleep(0)
        return EmbeddingList(wrap(answer.envelope() | {"data": data}))
