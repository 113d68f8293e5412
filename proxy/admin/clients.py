"""/admin/clients: listing, making, changing and revoking clients."""

from aiohttp import web

from proxy.admin import space
from proxy.admin.peers import Peers
from proxy.admin.queries import read_query
from proxy.admin.state_copy import StateCopy
from proxy.api.bodies import read_json
from proxy.api.exchange import Exchange
from proxy.auth import KeyRing
from rotator.hosting import Operations
from rotator.operations.paging import MAX_PAGE, Paging
from rotator.pool.status import Row

KEYLESS = "This proxy also answers programs on its machine that send no key. Set PROXY_API_KEY to stop that."


class ClientHandlers:
    """Lists, creates, changes and revokes clients.

    Creating a client does not make a keyless proxy require keys, so the first client cannot lock its creator out.
    """

    def __init__(self, operations: Operations, key_ring: KeyRing, peers: Peers, copy: StateCopy) -> None:
        self._clients, self._store = operations.clients, operations.store
        self._key_ring, self._peers, self._copy = key_ring, peers, copy

    async def list(self, exchange: Exchange) -> web.Response:
        page = await self._clients.find(read_query(exchange, Paging, limit=str(MAX_PAGE)))
        return exchange.json(page | {"keyless": self._key_ring.is_open})

    async def create(self, exchange: Exchange) -> web.Response:
        """Creates a client, and replies with its key.

        It does not wait for the other processes, since one that receives an unknown key looks it up in the store.
        """
        fields, would_be_lost = (await read_json(exchange)).body, space.forgets_state(exchange.settings)
        if would_be_lost and space.wants_secrets(exchange):
            key, variable, value = self._clients.as_variable(fields)
            return exchange.json(space.secrets_reply({variable: value}) | {"key": key})
        client = await self._clients.create(fields)
        client["notes"] += [space.STATE_IS_LOST] if would_be_lost else await self._copy.save(self._store)
        if self._key_ring.is_open:
            client["notes"].append(KEYLESS)
        return exchange.json(client)

    async def change(self, exchange: Exchange) -> web.Response:
        client = await self._clients.change(exchange.tail.lower(), (await read_json(exchange)).body)
        return exchange.json(await self._once_in_force(client))

    async def revoke(self, exchange: Exchange) -> web.Response:
        return exchange.json(await self._once_in_force(await self._clients.revoke(exchange.tail.lower())))

    async def _once_in_force(self, reply: Row) -> Row:
        """Waits for the other processes to see the change and saves the state copy. Adds any problems as notes."""
        reply["notes"] += await self._peers.wait_for_clients() + await self._copy.save(self._store)
        return reply
