"""Which transport carries a call. A transport makes one request: it never retries, sleeps or touches the pool."""

import asyncio
import importlib
from collections.abc import Awaitable
from typing import TYPE_CHECKING

from rotator.config.settings import Settings
from rotator.dialects.replies import DIALECTS
from rotator.model.key import Key
from rotator.model.request import COUNT_TOKENS, EMBEDDINGS, MESSAGES, RESPONSES, Reply, Request
from rotator.routing.snapshot import Provider
from rotator.transports.direct import Direct
from rotator.transports.http import Http
from rotator.transports.local import LocalModels

if TYPE_CHECKING:
    from rotator.transports.translated import Translated


def is_direct(provider: Provider, route: str) -> bool:
    if route in (MESSAGES, COUNT_TOKENS, RESPONSES):
        return route.split("/")[0] in provider.dialects and bool(provider.base)
    return provider.wire == "openai" or (route not in DIALECTS and route != EMBEDDINGS)


def serves(provider: Provider, route: str) -> bool:
    if provider.wire == "local":
        return route == EMBEDDINGS
    return bool(provider.base) or not is_direct(provider, route)


class Transports:
    def __init__(self, settings: Settings, instance: str) -> None:
        self.http = Http(settings)
        self.direct = Direct(self.http, instance)
        self.local = LocalModels(settings.local_idle)
        self._translated: Translated | None = None

    def send(self, call: Request, provider: Provider, model: str, key: Key) -> Awaitable[Reply]:
        if is_direct(provider, call.route):
            return self.direct.send(call, provider, model, key)
        return self._translate(call, provider, model, key)

    async def _translate(self, call: Request, provider: Provider, model: str, key: Key) -> Reply:
        if self._translated is None:
            module = await asyncio.to_thread(importlib.import_module, "rotator.transports.translated")
            self._translated = self._translated or module.Translated(self.http, self.direct)
        return await self._translated.send(call, provider, model, key)

    async def aclose(self) -> None:
        await self.http.aclose()
        await self.local.aclose()
