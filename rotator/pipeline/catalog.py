"""The providers' model lists, cached, and the free check of a key."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import orjson

from rotator.dialects.fields import as_count, as_dict, dicts_in
from rotator.dialects.requests import json_object
from rotator.failures.rules import SET_ASIDE, Kind
from rotator.failures.verdicts import Failure, judge
from rotator.model.key import Key, scrub
from rotator.model.request import VIA_HEADER
from rotator.pipeline.exchange import Services
from rotator.routing.snapshot import Provider, Target

FRESH = 600  # seconds
FRESH_AFTER_FAILURE = 15
LIST_TIMEOUT = 5
MOST_LISTED = 20_000
_FINDINGS = {Kind.BAD_KEY: "rejected", Kind.NO_CREDIT: "out of credit", Kind.RATE: "limited", Kind.QUOTA: "limited"}


@dataclass
class _Listing:
    models: dict[str, int]  # name: when it was created
    expires: float = 0.0
    fetching: "asyncio.Task[None] | None" = None


class Catalog:
    def __init__(self, services: Services) -> None:
        self._pool, self._direct = services.pool, services.transports.direct
        self._listings: dict[tuple[str, str], _Listing] = {}

    async def targets(self, name: str, headers: Mapping[str, str]) -> list[Target]:
        """What a bare name means, when that depends on who lists it."""
        routes = self._pool.routes
        lists = await asyncio.gather(*(self._listed(provider, headers) for provider in routes.remote))
        return routes.choose(
            name, [provider for provider, listed in zip(routes.remote, lists, strict=True) if name in listed]
        )

    async def models(self, headers: Mapping[str, str]) -> list[dict[str, Any]]:
        routes = self._pool.routes
        lists = await asyncio.gather(*(self._listed(provider, headers) for provider in routes.remote))
        rows = [(alias, 0, "rotator") for alias, targets in routes.aliases.items() if targets]
        for provider, listed in zip(routes.remote, lists, strict=True):
            rows += [
                (f"{provider.name}/{m}", created, provider.name) for m, created in listed.items() if _shown(provider, m)
            ]
        if routes.providers["local"].wire == "local":
            rows += [(f"local/{model}", 0, "local") for model in routes.local_models]
        return [{"id": name, "object": "model", "created": created, "owned_by": owner} for name, created, owner in rows]

    async def check(self, provider: Provider, key: Key) -> tuple[str, str]:
        """A finding and its reason. It costs nothing, so it shows that a key exists and seldom that it has credit."""
        route = provider.profile.key_check
        if route and route != "models" and provider.base != provider.profile.base:
            route = "models" if route in provider.profile.paths else route
        if not route or not provider.base:
            return "cannot be told", "This provider has no free check."
        try:
            async with asyncio.timeout(3 * LIST_TIMEOUT):
                answer = json_object(await self._direct.get(provider, key, route, {}))
        except TimeoutError:
            return "cannot be told", "No answer in time."
        except Failure as failure:
            verdict = judge(failure, time.time(), secret=key.secret)
            return _FINDINGS.get(verdict.kind, "cannot be told"), verdict.message
        if answer.get("api_key_blocked") or answer.get("api_key_disabled"):
            return "rejected", "The key is blocked or disabled."
        if answer.get("team_blocked") or as_dict(answer.get("data")).get("limit_remaining") == 0:
            return "out of credit", "Its spending limit is reached."
        return "works", ""

    def forget(self) -> None:
        for listing in self._listings.values():
            listing.expires = 0
        wanted = {(provider.name, provider.base) for provider in self._pool.routes.remote}
        self._listings = {name: listing for name, listing in self._listings.items() if name in wanted}

    async def aclose(self) -> None:
        if fetches := [listing.fetching for listing in self._listings.values() if listing.fetching]:
            for fetch in fetches:
                fetch.cancel()
            await asyncio.wait(fetches)

    async def _listed(self, provider: Provider, headers: Mapping[str, str]) -> dict[str, int]:
        listing = self._listings.setdefault((provider.name, provider.base), _Listing({}))
        if provider.base and time.monotonic() > listing.expires:
            via = {VIA_HEADER: headers.get(VIA_HEADER, "")}
            fetching = listing.fetching = listing.fetching or asyncio.create_task(self._fetch(provider, listing, via))
            if not listing.models:  # a stale list will do while the new one comes
                await asyncio.wait([fetching])
        return dict.fromkeys(provider.settings.list_models, 0) | listing.models

    async def _fetch(self, provider: Provider, listing: _Listing, headers: Mapping[str, str]) -> None:
        """A key that may not list models can still chat, so a failure here cools nothing."""
        state, fresh = self._pool.state, FRESH_AFTER_FAILURE
        keys = (key for key in provider.keys if state.cooldowns.blocking(key, "", state.now())[1] not in SET_ASIDE)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LIST_TIMEOUT):
                for key in itertools.islice(keys, 5):
                    with contextlib.suppress(Failure, orjson.JSONDecodeError):
                        content = await self._direct.get(provider, key, "models", headers)
                        listing.models, fresh = _names(orjson.loads(scrub(content, key.secret))), FRESH
                        break
        listing.expires, listing.fetching = time.monotonic() + fresh, None


def _names(answer: Any) -> dict[str, int]:
    rows = dicts_in(answer) or dicts_in(as_dict(answer).get("data") or as_dict(answer).get("models"))
    named = ((row.get("id") or row.get("name"), as_count(row.get("created"))) for row in rows[:MOST_LISTED])
    return {name.removeprefix("models/"): created for name, created in named if isinstance(name, str)}


def _shown(provider: Provider, model: str) -> bool:
    def matches(globs: list[str]) -> bool:
        return any(fnmatchcase(name, glob) for glob in globs for name in (model, f"{provider.name}/{model}"))

    return matches(provider.settings.whitelist_models) or not matches(provider.settings.ignore_models)
