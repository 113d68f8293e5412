"""/admin/keys: listing, switching, checking, adding and removing provider keys. No reply holds one."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection
from typing import Any

from aiohttp import web

from proxy.admin.overview import Overview
from proxy.admin.sources import Configuration, Source
from proxy.api.bodies import read_json
from proxy.api.exchange import Exchange
from rotator import BadRequestError, ConfigError, RotatingClient
from rotator.config import key_file
from rotator.model.key import fingerprint
from rotator.operations.survey import ATTENTION, KeyQuery
from rotator.pool.report import STATES

USUAL_PAGE, LARGEST_PAGE = 200, 1000
OTHERS_FOLLOW_WITHIN = 1.2  # seconds, for the processes that watch the same file

Reply = dict[str, Any]


class KeyHandlers:
    """An edit goes into the user's key file, and is loaded from there like any other, before the reply."""

    def __init__(self, client: RotatingClient, configuration: Configuration, overview: Overview) -> None:
        self._operations = client.operations
        self._configuration, self._overview = configuration, overview
        self._turn = asyncio.Lock()

    async def list(self, exchange: Exchange) -> web.Response:
        return exchange.json(await self._overview.keys(key_query(exchange, usual_order="configuration")))

    async def act(self, exchange: Exchange) -> web.Response:
        label, _, action = exchange.tail.rpartition("/")
        if action == "check":
            return exchange.json(await self._operations.check_key(*self._operations.key(label)))
        key = self._operations.switch(label, action)
        notes = await self._operations.save()
        if action == "reset" and any(part["reason"] for part in [key, *key["models"]]):
            notes.append("Counts against declared limits stay, and so do calls in flight.")
        return exchange.json(key | {"notes": notes})

    async def add(self, exchange: Exchange) -> web.Response:
        body = (await read_json(exchange)).body
        if body.keys() != {"provider", "keys"}:
            raise BadRequestError("The body must have 'provider' and 'keys', and nothing else.")
        try:
            provider = await asyncio.to_thread(key_file.parse_provider, body["provider"], exchange.settings.providers)
            secrets = await asyncio.to_thread(key_file.parse_keys, body["keys"])
        except ConfigError as error:
            raise BadRequestError(str(error)) from None
        async with self._editing():
            reply = await self._add(provider, secrets)
        return exchange.json(await self._with_reach(reply))

    async def remove(self, exchange: Exchange) -> web.Response:
        async with self._editing():
            reply = await self._remove(exchange.tail)
        return exchange.json(await self._with_reach(reply))

    @contextlib.asynccontextmanager
    async def _editing(self) -> AsyncIterator[None]:
        """One at a time. If the caller leaves half way, the watcher takes up what was written."""
        try:
            async with self._turn:
                await self._reload()
                yield
        except ConfigError as error:
            raise BadRequestError(str(error), status=409, code=error.code) from None

    async def _with_reach(self, reply: Reply) -> Reply:
        """Wait for the processes that will see an edit, and name those that will not."""
        if len(await self._overview.reports()) > 1:
            await asyncio.sleep(OTHERS_FOLLOW_WITHIN)
        if self._operations.store.kind == "redis":
            reply["notes"].append("Replicas on other hosts have key files of their own, and do not see this edit.")
        return reply

    async def _reload(self) -> None:
        await self._configuration.reload()
        if refused := self._configuration.refused:
            raise ConfigError(f"The configuration cannot be loaded. Mend it first: {refused}")

    async def _add(self, provider: str, secrets: Collection[str]) -> Reply:
        path, before = self._configuration.key_files[-1], self._operations.labels()
        notices_before = set(self._configuration.notices)
        marks = {fingerprint(provider, secret): secret for secret in secrets}
        new = [secret for mark, secret in marks.items() if mark not in before]
        written = await asyncio.to_thread(key_file.add_keys, path, provider, new) if new else []
        await self._reload()
        after = self._operations.labels()
        notes = [notice for notice in self._configuration.notices if notice not in notices_before]
        if unused := sum(mark not in after for mark in marks):
            notes.append(f"{unused} of the keys are in {path.name} but not in use. See the configuration's notes.")
        return {
            "added": [after[mark] for mark in marks if mark in after and mark not in before],
            "already_present": [before[mark] for mark in marks if mark in before],
            "file": str(path) if written else None,
            "notes": notes,
        }

    async def _remove(self, label: str) -> Reply:
        provider, key = self._operations.key(label)
        source = (await self._overview.sources.by_label())[label]
        if source["kind"] != "file":
            message = f"{label} comes from {_in_words(source)}. Remove it there, or pause it."
            raise BadRequestError(message, status=409, code="key_not_in_file")
        for path in self._configuration.key_files:
            await asyncio.to_thread(key_file.remove_key, path, provider.name, key.secret)
        await self._reload()
        if remaining := self._operations.labels().get(key.fingerprint):
            other = _in_words((await self._overview.sources.by_label())[remaining])
            message = f"{label} was taken out of the key file, but is still in use, since it is also in {other}."
            raise BadRequestError(message, status=409, code="key_not_in_file")
        return {"removed": label, "file": source["file"], "notes": []}


def key_query(exchange: Exchange, usual_order: str) -> KeyQuery:
    query = exchange.http.query
    return KeyQuery(
        start=_number(exchange, "start", 0, 10**9),
        limit=_number(exchange, "limit", USUAL_PAGE, LARGEST_PAGE),
        search=query.get("q", "")[:200],
        state=_choice(exchange, "state", (*STATES, ATTENTION)),
        provider=query.get("provider", "").strip().lower(),
        attention_first=(_choice(exchange, "order", (ATTENTION, "configuration")) or usual_order) == ATTENTION,
    )


def _number(exchange: Exchange, name: str, default: int, most: int) -> int:
    text = exchange.http.query.get(name, str(default))
    if not (text.isascii() and text.isdigit() and len(text) < 12 and int(text) <= most):
        raise BadRequestError(f"'{name}' must be a whole number up to {most}.", param=name)
    return int(text)


def _choice(exchange: Exchange, name: str, choices: Collection[str]) -> str:
    text = exchange.http.query.get(name, "").strip().lower()
    if text and text not in choices:
        raise BadRequestError(f"'{name}' must be one of {', '.join(choices)}.", param=name)
    return text


def _in_words(source: Source) -> str:
    if source["kind"] == "environment":
        return f"the environment ({source['variable']})"
    return source.get("file", "rotator.toml or another setting")
