"""RotatingClient, the library's entry point. Chat, embedding and rerank calls have async and blocking forms."""

import asyncio
import logging
import secrets
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, overload

from rotator.config.load import load_settings, validate
from rotator.config.settings import Settings
from rotator.library.calls import RERANK, PreparedCall, list_models
from rotator.library.chunks import BlockingChunks, Chunks
from rotator.library.engine import Engine
from rotator.library.objects import Completion, EmbeddingList, Fields, Ranking
from rotator.model.request import CHAT
from rotator.operations import Operations
from rotator.pipeline.observers import Observer
from rotator.pipeline.services import Services


class RotatingClient:
    """Chat, embeddings and reranking through a pool of keys, from any thread or event loop.

    `api_keys` and `api_bases` are keyed by provider name. Any other setting is a keyword argument, such as `aliases`,
    `max_wait` or `redis_url`. Nothing is read from the environment: use `from_env` for that.
    """

    def __init__(
        self,
        api_keys: Mapping[str, str | Sequence[str]] | None = None,
        *,
        api_bases: Mapping[str, str] | None = None,
        settings: Settings | None = None,
        instance: str | None = None,
        observers: Sequence[Observer] = (),
        **options: Any,
    ) -> None:
        if settings and (api_keys or api_bases or options):
            raise TypeError("Give either `settings` or single settings, not both.")
        providers = {name: dict(section) for name, section in options.pop("providers", {}).items()}
        for name, keys in (api_keys or {}).items():
            providers.setdefault(name, {})["api_keys"] = (
                keys if isinstance(keys, str) else [k for k in keys if k and k.strip()]
            )
        for name, base in (api_bases or {}).items():
            providers.setdefault(name, {})["api_base"] = base
        self.instance = instance or secrets.token_hex(8)  # marks our upstream requests, to detect a proxy loop
        self._engine = Engine(settings or validate({"providers": providers, **options}), self.instance, observers)
        self.loop_thread, self.batcher = self._engine.loop_thread, self._engine.batcher
        weakref.finalize(self, self._engine.close)

    @classmethod
    def from_env(cls, env_file: str | Path | None = None) -> Self:
        """Returns a client configured as the proxy is: by the environment, keys.env, .env and rotator.toml."""
        settings = load_settings(env_file)
        for notice in settings.notices:
            logging.getLogger("rotator").warning("%s", notice)
        return cls(settings=settings)

    @property
    def settings(self) -> Settings:
        return self._engine.snapshot.settings

    @overload
    async def acompletion(
        self, *, model: str, messages: Iterable[Any], stream: Literal[False] = False, **parameters: Any
    ) -> Completion: ...
    @overload
    async def acompletion(
        self, *, model: str, messages: Iterable[Any], stream: Literal[True], **parameters: Any
    ) -> Chunks: ...
    @overload
    async def acompletion(
        self, *, model: str, messages: Iterable[Any], stream: bool, **parameters: Any
    ) -> Completion | Chunks: ...
    async def acompletion(
        self, *, model: str, messages: Iterable[Any], stream: bool = False, **parameters: Any
    ) -> Completion | Chunks:
        """A chat completion or, with `stream`, an async iterator of its chunks."""
        call = PreparedCall(CHAT, {**parameters, "model": model, "messages": messages, "stream": stream})
        return await self.loop_thread.run(partial(call.complete, self._engine, self))

    @overload
    def completion(
        self, *, model: str, messages: Iterable[Any], stream: Literal[False] = False, **parameters: Any
    ) -> Completion: ...
    @overload
    def completion(
        self, *, model: str, messages: Iterable[Any], stream: Literal[True], **parameters: Any
    ) -> BlockingChunks: ...
    @overload
    def completion(
        self, *, model: str, messages: Iterable[Any], stream: bool, **parameters: Any
    ) -> Completion | BlockingChunks: ...
    def completion(
        self, *, model: str, messages: Iterable[Any], stream: bool = False, **parameters: Any
    ) -> Completion | BlockingChunks:
        """A chat completion or, with `stream`, an iterator of its chunks."""
        call = PreparedCall(CHAT, {**parameters, "model": model, "messages": messages, "stream": stream})
        answer = self.loop_thread.block(partial(call.complete, self._engine, self))
        return BlockingChunks(answer, self.loop_thread) if isinstance(answer, Chunks) else answer

    async def aembedding(self, *, model: str, input: Any, **parameters: Any) -> EmbeddingList:
        """Vectors for a text or a list of them. Calls made at the same time share upstream requests."""
        return await self.batcher.aembedding(model=model, input=input, **parameters)

    def embedding(self, *, model: str, input: Any, **parameters: Any) -> EmbeddingList:
        """Vectors for a text or a list of them."""
        return self.loop_thread.block(self.batcher.prepare(model, input, parameters))

    async def arerank(self, *, model: str, query: str, documents: Iterable[Any], **parameters: Any) -> Ranking:
        """Scores each document by its relevance to the query."""
        call = PreparedCall(RERANK, {**parameters, "model": model, "query": query, "documents": documents})
        return await self.loop_thread.run(partial(call.rank, self._engine))

    def rerank(self, *, model: str, query: str, documents: Iterable[Any], **parameters: Any) -> Ranking:
        """Scores each document by its relevance to the query."""
        call = PreparedCall(RERANK, {**parameters, "model": model, "query": query, "documents": documents})
        return self.loop_thread.block(partial(call.rank, self._engine))

    async def models(self) -> list[Fields]:
        """Lists the aliases and the providers' models."""
        return await self.loop_thread.run(partial(list_models, self._engine))

    async def reconfigure(self, settings: Settings) -> None:
        """Applies new settings, or raises ConfigError. Running requests go on, and cooldowns and counts are kept."""
        await self.loop_thread.run(partial(self._engine.reconfigure, settings))

    async def aclose(self) -> None:
        """Closes the client: calls in progress get an error, and usage is saved.

        A client also closes when it is garbage collected, or when the process exits.
        """
        await asyncio.shield(asyncio.wrap_future(self._engine.close()))

    def close(self) -> None:
        """The blocking form of `aclose`."""
        self.loop_thread.check_may_block()
        self._engine.close().result()

    async def __aenter__(self) -> Self:
        await self.loop_thread.run(self._engine.open)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    # The rest is for the bundled proxy and its commands, and is no part of the public interface.

    async def open(self) -> Services:
        """Starts the client and returns its services.

        If this is the client's first call, they run on the caller's event loop, and may be used directly from there.
        """
        self.loop_thread.use_running_loop()
        return await self.loop_thread.run(self._engine.open)

    @property
    def operations(self) -> Operations:
        return self._engine.operations
