"""/admin/clients."""

from aiohttp import web

from proxy.api.bodies import read_json
from proxy.api.exchange import Exchange
from rotator import RotatingClient

KEYLESS = "This proxy also answers programs on its machine that send no key. Set PROXY_API_KEY to stop that."


class ClientHandlers:
    """A client made here does not close a proxy that needs no key, so the first one cannot lock its maker out."""

    def __init__(self, client: RotatingClient) -> None:
        self._clients = client.operations.clients

    async def list(self, exchange: Exchange) -> web.Response:
        return exchange.json({"clients": await self._clients.describe_all(), "keyless": _is_keyless(exchange)})

    async def create(self, exchange: Exchange) -> web.Response:
        client = await self._clients.create((await read_json(exchange)).body)
        if _is_keyless(exchange):
            client["notes"].append(KEYLESS)
        return exchange.json(client)

    async def change(self, exchange: Exchange) -> web.Response:
        return exchange.json(await self._clients.change(exchange.tail.lower(), (await read_json(exchange)).body))

    async def revoke(self, exchange: Exchange) -> web.Response:
        return exchange.json(await self._clients.revoke(exchange.tail.lower()))


def _is_keyless(exchange: Exchange) -> bool:
    return not (exchange.settings.proxy_api_key or exchange.settings.clients)
