"""/admin/servers: adding a server of the user's own by its address, and removing it."""

import asyncio

from aiohttp import web

from proxy.admin import space
from proxy.admin.edits import Edits, as_bad_request
from proxy.admin.sources import Sources
from proxy.api.bodies import read_json
from proxy.api.exchange import Exchange
from rotator import BadRequestError
from rotator.config import key_file, servers
from rotator.config.pasted_keys import read_keys
from rotator.hosting import Operations


class ServerHandlers:
    """Adds and removes servers. A new one needs an unused name, so that no earlier key is sent to its address."""

    def __init__(self, operations: Operations, edits: Edits, sources: Sources) -> None:
        self._operations, self._edits, self._sources = operations, edits, sources

    async def add(self, exchange: Exchange) -> web.Response:
        body = (await read_json(exchange)).body
        if not {"name", "api_base"} <= body.keys() <= {"name", "api_base", "keys"}:
            raise BadRequestError("The body must have 'name' and 'api_base', and may have 'keys'.")
        with as_bad_request():
            name, address = await asyncio.to_thread(servers.parse_server, body["name"], body["api_base"])
            keys, notes = await asyncio.to_thread(read_keys, body["keys"], name) if body.get("keys") else ([], [])
        variables = {f"{name.upper()}_API_BASE": address, **key_file.variable_for(name, keys)}
        async with self._edits.turn():
            await asyncio.to_thread(servers.require_unused, name, self._edits.configuration.files)
            if space.wants_secrets(exchange):
                return exchange.json(space.secrets_reply(variables))
            path = await self._sources.key_file()
            await asyncio.to_thread(key_file.add_variables, path, variables)
            await self._edits.reload()
        added = self._operations.labels().get(name, [])
        if not added:
            notes.append(f"It is in {path}, but not in use. The configuration's notes say why.")
        return exchange.json(await self._edits.once_in_force({"added": added, "file": str(path), "notes": notes}))

    async def remove(self, exchange: Exchange) -> web.Response:
        name = exchange.tail.lower()
        async with self._edits.turn():
            if not (path := (await self._sources.servers()).get(name)):
                message = "No such server has its address and all of its keys in one key file. Remove it where it is."
                raise BadRequestError(message, status=409, code="server_not_in_file")
            await asyncio.to_thread(key_file.remove_provider, path, name)
            await self._edits.reload()
        return exchange.json(await self._edits.once_in_force({"removed": name, "file": str(path), "notes": []}))
