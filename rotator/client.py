"""RotatingClient: builds the parts, opens and closes them."""

import asyncio
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import orjson

from rotator.clock import Clock
from rotator.config.load import load_settings, validate
from rotator.config.settings import Settings
from rotator.dialects import requests
from rotator.embeddings.batcher import EmbeddingBatcher
from rotator.errors import shutting_down
from rotator.model.request import CHAT, Reply, Request
from rotator.objects import Chunks, Fields, wrap
from rotator.operations import Operations
from rotator.pipeline.catalog import Catalog
from rotator.pipeline.exchange import Exchange, Services
from rotator.pipeline.stream import Stream
from rotator.pool.leases import Pool
from rotator.pool.state import State
from rotator.routing.snapshot import Snapshot, Target
from rotator.store.sync import make_sync
from rotator.transports.router import Transports

SWEEP_EVERY = 60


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
        self._routes = Snapshot(self.settings)
        self._services: Services | None = None
        self._opening: asyncio.Task[Services] | None = None
        self._closed = False

    @classmethod
    def from_env(cls, env_file: str | Path | None = None) -> Self:
        """Configured as the proxy is: by the environment, keys.env, .env and rotator.toml."""
        return cls(settings=load_settings(env_file))

    async def acompletion(self, *, model: str, messages: Sequence[Any], stream: bool = False, **parameters: Any) -> Any:
        """A chat completion or, with `stream`, an async iterator of its chunks."""
        body = {**parameters.pop("extra_body", {}), **parameters, "model": model, "messages": messages}
        call = Request(CHAT, body | {"stream": True} if stream else body)
        content = call.json()
        call.body, call.size = orjson.loads(content), len(content)
        result = await self.send(call)
        return Chunks(result) if isinstance(result, Stream) else wrap(orjson.loads(result.body))

    async def aembedding(self, *, model: str, input: Any, **parameters: Any) -> Fields:
        return await self.batcher.aembedding(model=model, input=input, **parameters)

    async def models(self, call: Request | None = None) -> list[Fields]:
        """The aliases and the providers' models."""
        services, call = await self._open(), call or Request("models", {})
        listed = await self._catalog.models(call.headers)
        return [Fields(model) for model in listed if services.budgets.allows(call.record.caller, model["id"])]

    async def send(self, call: Request) -> Reply | Stream:
        """A request on any route but embeddings, answered as bytes. A stream must be closed."""
        services, targets = await self._prepare(call)
        requests.check(call)
        return await Exchange(services, call).run(targets)

    async def reconfigure(self, settings: Settings) -> None:
        """Requests under way go on, and cooldowns and counts are kept. Raises ConfigError."""
        services, routes = await self._open(), await asyncio.to_thread(Snapshot, settings)
        self.settings, self._routes = settings, routes
        services.pool.configure(settings, routes)
        services.transports.http.configure(settings)
        self._catalog.forget()

    async def aclose(self) -> None:
        opening, self._opening, self._services, self._closed = self._opening, None, None, True
        if opening:
            services = await opening
            self._sweeper.cancel()
            services.pool.close()
            await self.batcher.aclose()
            await self._catalog.aclose()
            await services.transports.aclose()
            await services.store.aclose()

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _prepare(self, call: Request) -> tuple[Services, list[Target]]:
        services, model = self._services or await self._open(), call.body.get("model")
        targets = self._routes.resolve(model)
        record = call.record
        record.model = str(model)
        targets = targets or await self._catalog.targets(record.model, call.headers)
        if record.caller in self.settings.clients:
            targets = services.budgets.permitted(call, targets)
        return services, targets

    async def _open(self) -> Services:
        if self._closed:
            raise shutting_down()
        self._opening = self._opening or asyncio.create_task(self._build())
        return await asyncio.shield(self._opening)

    async def _build(self) -> Services:
        settings, state = self.settings, State(Clock())
        pool = Pool(state, settings, self._routes)
        store = make_sync(settings, pool)
        services = Services(pool, store, Transports(settings, self.instance))
        self._catalog = Catalog(services)
        self.operations = Operations(services, self._catalog)
        await store.start()
        self._sweeper = asyncio.create_task(_keep_sweeping(state))
        self._services = services
        return services


async def _keep_sweeping(state: State) -> None:
    while True:
        await asyncio.sleep(SWEEP_EVERY)
        state.sweep()
