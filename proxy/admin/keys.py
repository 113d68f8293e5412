"""/admin/keys: listing, switching, checking, adding and removing provider keys. No reply holds one."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Collection
from typing import Any

from aiohttp import web

from proxy.admin.overview import Overview
from proxy.admin.peers import Peers
from proxy.admin.queries import read_query
from proxy.admin.sources import Configuration, Sources, why_not_removable
from proxy.api.bodies import read_json
from proxy.api.exchange import Exchange
from rotator import BadRequestError, ConfigError
from rotator.config import key_file
from rotator.config.pasted_keys import read_keys
from rotator.hosting import Operations
from rotator.model.key import fingerprint
from rotator.operations.survey import KeyQuery

Reply = dict[str, Any]


class KeyHandlers:
    """An edit goes into the user's key file, and is loaded from there like any other, before the reply."""

    def __init__(
        self, operations: Operations, configuration: Configuration, sources: Sources, peers: Peers, overview: Overview
    ) -> None:
        self._operations, self._configuration = operations, configuration
        self._sources, self._peers, self._overview = sources, peers, overview
        self._turn = asyncio.Lock()

    async def list(self, exchange: Exchange) -> web.Response:
        return exchange.json(await self._overview.keys(read_query(exchange, KeyQuery)))

    async def act(self, exchange: Exchange) -> web.Response:
        label, _, action = exchange.tail.rpartition("/")
        return exchange.json(await self._operations.act(label, action))

    async def add(self, exchange: Exchange) -> web.Response:
        body = (await read_json(exchange)).body
        if body.keys() != {"provider", "keys"}:
            raise BadRequestError("The body must have 'provider' and 'keys', and nothing else.")
        async with self._editing():
            try:
                configured = self._operations.providers()
                provider = await asyncio.to_thread(key_file.parse_provider, body["provider"], configured)
                in_use = {key.secret for key in self._operations.all_keys() if key.secret}
                pasted = await asyncio.to_thread(read_keys, body["keys"], provider, in_use)
            except ConfigError as error:
                raise BadRequestError(str(error)) from None
            reply = await self._add(provider, pasted.keys)
            reply["notes"] += pasted.notes
        return exchange.json(await self._once_in_force(reply))

    async def remove(self, exchange: Exchange) -> web.Response:
        async with self._editing():
            reply = await self._remove(exchange.tail)
        return exchange.json(await self._once_in_force(reply))

    @contextlib.asynccontextmanager
    async def _editing(self) -> AsyncIterator[None]:
        """One at a time. If the caller leaves half way, the watcher takes up what was written."""
        try:
            async with self._turn:
                await self._reload("Nothing was changed, since the configuration cannot be loaded")
                yield
        except ConfigError as error:
            raise BadRequestError(str(error), status=409, code=error.code) from None

    async def _once_in_force(self, reply: Reply) -> Reply:
        if reply["file"]:
            reply["notes"] += await self._peers.wait_for_files()
            if "SPACE_ID" in os.environ:
                reply["notes"].append("A Space loses its files when it restarts. Only its secrets last.")
        return reply

    async def _reload(self, otherwise: str = "The key file was edited, but cannot be loaded") -> None:
        await self._configuration.reload()
        if refused := self._configuration.refused:
            raise ConfigError(f"{otherwise}: {refused}")

    async def _add(self, provider: str, secrets: Collection[str]) -> Reply:
        path, before = await self._sources.key_file(), self._labels()
        notices_before = set(self._configuration.notices)
        marks = {fingerprint(provider, secret): secret for secret in secrets}
        new = [secret for mark, secret in marks.items() if mark not in before]
        if new:
            taken = {key.name for key in self._operations.all_keys()}
            await asyncio.to_thread(key_file.add_keys, path, provider, new, taken)
            await self._reload()
        after = self._labels()
        notes = [notice for notice in self._configuration.notices if notice not in notices_before]
        if unused := sum(mark not in after for mark in marks):
            notes.append(f"In {path} but not in use: {unused} of the keys. The configuration's notes say why.")
        return {
            "added": [after[mark] for mark in marks if mark in after and mark not in before],
            "already_present": [before[mark] for mark in marks if mark in before],
            "file": str(path) if new else None,
            "notes": notes,
        }

    async def _remove(self, label: str) -> Reply:
        provider, key = self._operations.key(label)
        source, before = (await self._sources.by_label())[label], self._labels()
        if reason := why_not_removable(label, source):
            raise BadRequestError(reason, status=409, code="key_not_in_file")
        for path in self._configuration.key_files:
            await asyncio.to_thread(key_file.remove_key, path, provider.name, key.secret)
        await self._reload()
        after = self._labels()
        if remaining := after.get(key.fingerprint):
            reason = why_not_removable(remaining, (await self._sources.by_label())[remaining])
            message = f"{label} was taken out of the key file, but is still in use. {reason or ''}"
            raise BadRequestError(message.strip(), status=409, code="key_not_in_file")
        # A weaker file may set the same variable, and a server with a base URL is used even with no key.
        notes = [f"{after[mark]} has come into use in its place." for mark in after if mark not in before]
        return {"removed": label, "file": source["file"], "notes": notes[:3]}

    def _labels(self) -> dict[str, str]:
        """By fingerprint."""
        return {key.fingerprint: key.label for key in self._operations.all_keys()}
