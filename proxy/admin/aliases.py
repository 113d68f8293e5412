"""/admin/models/{alias}: making, reordering and removing aliases, in the user's rotator.toml."""

import asyncio
import re

import orjson
from aiohttp import web

from proxy.admin import space
from proxy.admin.edits import Edits, as_bad_request
from proxy.api.bodies import read_json
from proxy.api.exchange import Exchange
from rotator import BadRequestError, ConfigError, RotatingClient
from rotator.config import alias_file
from rotator.config.load import aliases_in_variables, validate

MAX_TARGETS = 100
_NAME = re.compile(r"[!-~]{1,256}")  # of an alias or a target


class AliasHandlers:
    """Sets and removes aliases.

    An alias is edited in the file that defines it. A new one goes into the file with the highest precedence.
    """

    def __init__(self, client: RotatingClient, edits: Edits) -> None:
        self._client, self._edits = client, edits

    async def put(self, exchange: Exchange) -> web.Response:
        body = (await read_json(exchange)).body
        targets = body.get("targets")
        if body.keys() != {"targets"} or not isinstance(targets, list) or not 0 < len(targets) <= MAX_TARGETS:
            raise BadRequestError(f"The body must have only 'targets': a list of 1 to {MAX_TARGETS} models.")
        if not all(isinstance(name, str) and _NAME.fullmatch(name) for name in (exchange.tail, *targets)):
            raise BadRequestError("An alias's name, and each of its targets, is up to 256 characters with no space.")
        return await self._set(exchange, list(dict.fromkeys(targets)))

    async def remove(self, exchange: Exchange) -> web.Response:
        if exchange.tail not in self._client.settings.aliases:
            raise BadRequestError("You have no alias of this name.", status=404, code="no_such_alias")
        return await self._set(exchange, None)

    async def _set(self, exchange: Exchange, targets: list[str] | None) -> web.Response:
        """Gives the alias in the path these targets, or removes it if `targets` is None."""
        name, configuration = exchange.tail, self._edits.configuration
        async with self._edits.turn():
            aliases = {alias: kept for alias, kept in (self._client.settings.aliases | {name: targets}).items() if kept}
            with as_bad_request():
                validate({"aliases": aliases})
            if space.wants_secrets(exchange):
                return exchange.json(space.secrets_reply({"ROTATOR_ALIASES": orjson.dumps(aliases).decode()}))
            if name in await asyncio.to_thread(aliases_in_variables, configuration.key_files):
                raise ConfigError("This alias is set in ROTATOR_ALIASES. Change it there.", code="alias_not_in_file")
            files = configuration.toml_files
            path = await asyncio.to_thread(alias_file.file_with, name, files) or files[0]
            await asyncio.to_thread(alias_file.set_alias, path, name, targets)
            await self._edits.reload()
        is_in_force = self._client.settings.aliases.get(name) == targets
        notes = [] if is_in_force else ["Another file has an alias of this name, which is now in force."]
        return exchange.json(await self._edits.once_in_force({"name": name, "file": str(path), "notes": notes}))
