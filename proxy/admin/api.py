"""Serves the dashboard's files, the admin API, /metrics and /health."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

import orjson
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from proxy.admin import space
from proxy.admin.aliases import AliasHandlers
from proxy.admin.clients import ClientHandlers
from proxy.admin.edits import Edits
from proxy.admin.history import History
from proxy.admin.keys import KeyHandlers
from proxy.admin.overview import Overview
from proxy.admin.peers import Peers
from proxy.admin.queries import read_query
from proxy.admin.servers import ServerHandlers
from proxy.admin.sources import Configuration, Sources
from proxy.admin.state_copy import StateCopy
from proxy.api.exchange import Exchange
from proxy.auth import KeyRing
from proxy.telemetry.metrics import Metrics
from rotator import BadRequestError, RotatingClient
from rotator.config.key_shapes import PROVIDER_BY_PREFIX
from rotator.hosting import Services
from rotator.model.words import WORDS
from rotator.operations.survey import KeyQuery

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
# huggingface.co may frame the dashboard, because that is how a Space's page shows its app.
_POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'self' https://huggingface.co"


class Methods(dict[str, Callable[[Exchange], Awaitable[web.Response]]]):
    """The handlers of one path, by method."""

    async def answer(self, exchange: Exchange) -> web.Response:
        return await self[exchange.http.method.replace("HEAD", "GET")](exchange)


class Admin:
    """Holds the handlers of the dashboard, the admin API, /metrics and /health."""

    def __init__(
        self,
        services: Services,
        client: RotatingClient,
        configuration: Configuration,
        key_ring: KeyRing,
        peers: Peers,
        metrics: Metrics,
        copy: StateCopy,
    ) -> None:
        operations, sources = client.operations, Sources(client, configuration.key_files)
        self._operations, self._key_ring, self._metrics = operations, key_ring, metrics
        self._overview, edits = Overview(operations, configuration, sources, peers, copy), Edits(configuration, peers)
        self._keys = KeyHandlers(operations, edits, sources, self._overview, copy)
        self._servers, self._aliases = ServerHandlers(operations, edits, sources), AliasHandlers(client, edits)
        self._clients = ClientHandlers(operations, key_ring, peers, copy)
        self._history = History(services)
        self._files = {file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()}
        self._files["tables.js"] = _as_module(words=WORDS, keyPrefixes=PROVIDER_BY_PREFIX)

    def routes(self) -> dict[str, Methods]:
        """Returns the admin API's handlers by path. A path that ends in a slash matches as a prefix."""
        keys, clients, history = self._keys, self._clients, self._history
        return {
            "/admin/overview": Methods(GET=self.overview),
            "/admin/keys": Methods(GET=keys.list, POST=keys.add),
            "/admin/keys/": Methods(POST=keys.act, DELETE=keys.remove),
            "/admin/checks": Methods(POST=keys.check),
            "/admin/servers": Methods(POST=self._servers.add),
            "/admin/servers/": Methods(DELETE=self._servers.remove),
            "/admin/clients": Methods(GET=clients.list, POST=clients.create),
            "/admin/clients/": Methods(PATCH=clients.change, DELETE=clients.revoke),
            "/admin/models": Methods(GET=self.aliases),
            "/admin/models/": Methods(PUT=self._aliases.put, DELETE=self._aliases.remove),
            "/admin/quotas": Methods(GET=self.quotas),
            "/admin/usage": Methods(GET=history.usage),
            "/admin/requests": Methods(GET=history.requests),
            "/admin/requests/": Methods(GET=history.request),
        }

    async def page(self, exchange: Exchange) -> web.Response:
        """Serves one of the dashboard's static files."""
        name = exchange.tail or "index.html"
        if name not in self._files:
            raise BadRequestError("No such file.", status=404)
        exchange.headers |= {
            "Content-Security-Policy": _POLICY,
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": "no-cache",
        }
        return exchange.reply(self._files[name], f"{_TYPES[name.rpartition('.')[2]]}; charset=utf-8")

    async def health(self, exchange: Exchange) -> web.Response:
        return exchange.json({"status": "degraded" if self._operations.store.degraded else "ok"})

    async def metrics(self, exchange: Exchange) -> web.Response:
        exchange.context.services.observers.flush()
        return exchange.reply(await self._metrics.render(self._operations), CONTENT_TYPE_LATEST)

    async def aliases(self, exchange: Exchange) -> web.Response:
        return exchange.json({"aliases": await self._operations.aliases(), "complete": self._is_complete})

    async def quotas(self, exchange: Exchange) -> web.Response:
        return exchange.json({"models": await self._operations.quotas(), "complete": self._is_complete})

    @property
    def _is_complete(self) -> bool:
        return not self._operations.store.is_unreachable

    async def overview(self, exchange: Exchange) -> web.Response:
        exchange.context.services.observers.flush()
        overview = await self._overview.overview(read_query(exchange, KeyQuery, order="attention"))
        access = {"read_only": not self._key_ring.may_change(exchange.http), "keyless": self._key_ring.is_open}
        return exchange.json(overview | access | {"forgets_state": space.forgets_state(exchange.settings)})


def _as_module(**tables: dict[str, str]) -> bytes:
    """Returns a JavaScript module that exports these tables, so that the dashboard shares them with the proxy."""
    return b"".join(b"export const %b = %b;\n" % (name.encode(), orjson.dumps(table)) for name, table in tables.items())
