"""/admin/keys: listing, pausing, checking, adding and removing provider keys. No reply contains a saved key."""

import asyncio
from collections.abc import Collection

from aiohttp import web

from proxy.admin import space
from proxy.admin.edits import Edits, Reply, as_bad_request
from proxy.admin.overview import Overview
from proxy.admin.queries import read_query
from proxy.admin.sources import Sources, why_not_removable
from proxy.admin.state_copy import StateCopy
from proxy.api.bodies import read_json
from proxy.api.exchange import Exchange
from rotator import BadRequestError
from rotator.config import key_file
from rotator.config.pasted_keys import read_keys
from rotator.hosting import Operations
from rotator.model.key import fingerprint
from rotator.operations.survey import KeyQuery

MAX_CHECKED = 200  # keys in one request


class KeyHandlers:
    """Handles the key routes. Additions and removals are written to a key file and reloaded before the reply."""

    def __init__(
        self, operations: Operations, edits: Edits, sources: Sources, overview: Overview, copy: StateCopy
    ) -> None:
        self._operations, self._edits, self._configuration = operations, edits, edits.configuration
        self._sources, self._overview, self._copy = sources, overview, copy

    async def list(self, exchange: Exchange) -> web.Response:
        return exchange.json(await self._overview.keys(read_query(exchange, KeyQuery)))

    async def act(self, exchange: Exchange) -> web.Response:
        """Pauses, resumes, resets or checks one key. The path ends in `{label}/{action}`."""
        label, _, action = exchange.tail.rpartition("/")
        reply = await self._operations.act(label, action)
        if action != "check":
            reply["notes"] += await self._copy.save(self._operations.store)
        if action == "pause" and space.forgets_state(exchange.settings):
            reply["notes"].append(space.STATE_IS_LOST)
        return exchange.json(reply)

    async def check(self, exchange: Exchange) -> web.Response:
        """Checks the keys with these `labels`, or `limit` of all keys from `start`."""
        query = read_query(exchange, KeyQuery, limit=str(MAX_CHECKED))
        every = [key.label for key in self._operations.all_keys()]
        if len(labels := list(query.labels) or query.page(every)) > MAX_CHECKED:
            raise BadRequestError(f"At most {MAX_CHECKED} keys are checked in one request.")
        return exchange.json({"findings": await self._operations.check_and_record(labels), "total": len(every)})

    async def add(self, exchange: Exchange) -> web.Response:
        body = (await read_json(exchange)).body
        if body.keys() != {"provider", "keys"}:
            raise BadRequestError("The body must have 'provider' and 'keys', and nothing else.")
        async with self._edits.turn():
            with as_bad_request():
                configured = self._operations.providers()
                provider = await asyncio.to_thread(key_file.parse_provider, body["provider"], configured)
                in_use = {key.secret for key in self._operations.all_keys() if key.secret}
                pasted = await asyncio.to_thread(read_keys, body["keys"], provider, in_use)
            if space.wants_secrets(exchange):
                reply = space.secrets_reply(key_file.variable_for(provider, pasted.keys))
                return exchange.json(reply | {"notes": reply["notes"] + pasted.notes})
            reply = await self._add(provider, pasted.keys)
            reply["notes"] += pasted.notes
        return exchange.json(await self._edits.once_in_force(reply))

    async def remove(self, exchange: Exchange) -> web.Response:
        async with self._edits.turn():
            reply = await self._remove(exchange.tail)
        return exchange.json(await self._edits.once_in_force(reply))

    async def _add(self, provider: str, secrets: Collection[str]) -> Reply:
        path, before = await self._sources.key_file(), self._labels()
        notices_before = set(self._configuration.notices)
        marks = {fingerprint(provider, secret): secret for secret in secrets}
        new = [secret for mark, secret in marks.items() if mark not in before]
        if new:
            taken = {key.name for key in self._operations.all_keys()}
            await asyncio.to_thread(key_file.add_keys, path, provider, new, taken)
            await self._edits.reload()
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
        await self._edits.reload()
        after = self._labels()
        if remaining := after.get(key.fingerprint):
            reason = why_not_removable(remaining, (await self._sources.by_label())[remaining])
            message = f"{label} was taken out of the key file, but is still in use. {reason or ''}"
            raise BadRequestError(message.strip(), status=409, code="key_not_in_file")
        # A removal can bring another key into use: a file of lower precedence may set the same variable, and a
        # server with a base URL is used even with no key.
        notes = [f"{after[mark]} has come into use in its place." for mark in after if mark not in before]
        return {"removed": label, "file": source["file"], "notes": notes[:3]}

    def _labels(self) -> dict[str, str]:
        """Returns the label of every key in use, by fingerprint."""
        return {key.fingerprint: key.label for key in self._operations.all_keys()}
