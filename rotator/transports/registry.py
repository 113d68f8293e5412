"""Chooses the transport for each provider and route."""

import asyncio

from rotator.config.settings import Settings
from rotator.model.request import CHAT, COMPLETIONS, EMBEDDINGS
from rotator.routing.provider import Provider
from rotator.transports.base import Transport
from rotator.transports.connections import Connections
from rotator.transports.http import HttpTransport
from rotator.transports.local import LocalModels
from rotator.transports.native_embeddings import EmbeddingTransport


def is_direct(provider: Provider, route: str) -> bool:
    """Whether a request on this route is sent by our own HTTP transport, and not through litellm."""
    if provider.wire == "litellm":
        return route not in (CHAT, COMPLETIONS, EMBEDDINGS)
    # Anthropic has no legacy completions, so litellm converts those to messages.
    return route != COMPLETIONS or provider.profile.wire != "anthropic" or provider.wire == "openai"


def serves(provider: Provider, route: str) -> bool:
    """Whether any transport can send a request on this route to the provider."""
    if provider.wire == "local":
        return route == EMBEDDINGS
    return bool(provider.base) or not is_direct(provider, route)


class Transports:
    """Holds the HTTP, embedding, litellm and local transports, and the connections that the first three share."""

    def __init__(self, settings: Settings, instance: str) -> None:
        self.connections = Connections(settings)
        self.http = HttpTransport(self.connections, instance)
        self._embeddings = EmbeddingTransport(self.connections, self.http)
        self._local = LocalModels(settings.local_idle)
        self._litellm: asyncio.Task[Transport] | None = None

    async def choose(self, provider: Provider, route: str) -> Transport:
        """Returns the transport for this provider and route. The first use of litellm waits for its import."""
        if provider.wire == "local":
            return self._local
        if is_direct(provider, route):
            return self._embeddings if route == EMBEDDINGS else self.http
        self._litellm = self._litellm or asyncio.create_task(asyncio.to_thread(self._load_litellm))
        return await asyncio.shield(self._litellm)

    async def aclose(self) -> None:
        await self.connections.aclose()
        await self._local.aclose()

    def _load_litellm(self) -> Transport:
        from rotator.transports.litellm import LitellmTransport

        return LitellmTransport(self.connections, self.http)
