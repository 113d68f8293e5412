"""RotatingClient: builds the parts, opens and closes them."""

import asyncio
import contextlib
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import orjson

from rotator.chunks import Chunks
from rotator.clock import Clock
from rotator.config.load import load_settings, validate
from rotator.config.settings import Settings
from rotator.embeddings.batcher import EmbeddingBatcher
from rotator.errors import shutting_down
from rotator.model.caller import DEFAULT_CALLER
from rotator.model.record import Record
from rotator.model.request import CHAT, Request, to_json
from rotator.objects import Fields, wrap
from rotator.operations import Operations
from rotator.pipeline.context import Context
from rotator.pipeline.observers import Observer
from rotator.pipeline.serve import serve
from rotator.pipeline.services import Services
from rotator.pipeline.stream import Stream
from rotator.pool.pool import Pool
from rotator.pool.state import State
from rotator.routing.snapshot import Snapshot
from rotator.transports.registry import Transports


class RotatingClient:
    """Chat and embeddings through a pool of keys.

    `api_keys` and `api_bases` go by provider name. Any other setting is a keyword, such as
    `aliases`, `max_wait` or `redis_url`. Nothing is read from the environment: `from_env` does that.
    """

    operations: Operations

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
        self.settings = settings or validate({"providers": providers, **options})
        self.instance = instance or secrets.token_hex(8)  # marks our upstream requests, so that a loop shows
        self.batcher = EmbeddingBatcher(self)
        self._snapshot, self._observers = Snapshot(self.settings), observers
        self._opening: asyncio.Task[Services] | None = None
        self._closed = False

    @classmethod
    def from_env(cls, env_file: str | Path | None = None) -> Self:
        """Configured as the proxy is: by the environment, keys.env, .env and rotator.toml."""
        return cls(settings=load_settings(env_file))

    async def acompletion(self, *, model: str, messages: Sequence[Any], stream: bool = False, **parameters: Any) -> Any:
        """A chat completion or, with `stream`, an async iterator of its chunks."""
        body = {**parameters.pop("extra_body", {}), **parameters, "model": model, "messages": messages}
        content = to_json(body | {"stream": True} if stream else body)
        request = Request(CHAT, orjson.loads(content), size=len(content))
        with contextlib.ExitStack() as cleanup:
            context = cleanup.enter_context(Context(await self.open(), Record(route=CHAT)))
            answer = await serve(context, request)
            if isinstance(answer, Stream):
                cleanup.pop_all()  # the chunks own the request from here on
                return Chunks(context, answer)
            return wrap(orjson.loads(answer.body))

    async def aembedding(self, *, model: str, input: Any, **parameters: Any) -> Fields:
        return await self.batcher.aembedding(model=model, input=input, **parameters)

    async def models(self) -> list[Fields]:
        """The aliases and the providers' models."""
        services = await self.open()
        return [Fields(model) for model in await services.catalog.models(self._snapshot, DEFAULT_CALLER, {})]

    async def reconfigure(self, settings: Settings) -> None:
        """Requests under way go on, and cooldowns and counts are kept. Raises ConfigError."""
        services = await self.open()
        self._snapshot = await asyncio.to_thread(Snapshot, settings)
        self.settings = settings
        services.pool.configure(self._snapshot)
        services.transports.connections.configure(settings)
        services.catalog.forget()

    async def open(self) -> Services:
        """The running parts, which start on first use. They are no part of the public interface."""
        if self._closed:
            raise shutting_down()
        self._opening = self._opening or asyncio.create_task(self._start())
        return await asyncio.shield(self._opening)

    async def aclose(self) -> None:
        opening, self._opening, self._closed = self._opening, None, True
        if opening:
            services = await opening
            await self.batcher.aclose()
            await services.aclose()

    async def __aenter__(self) -> Self:
        await self.open()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _start(self) -> Services:
        pool = Pool(State(Clock()), self._snapshot)
        services = Services(pool, Transports(self.settings, self.instance), self._observers)
        self.operations = Operations(services)
        await services.start()
        return services
