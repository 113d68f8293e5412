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
from rotator.dialects.lenient import json_object
from rotator.failures.rules import SET_ASIDE, Kind
from rotator.failures.verdicts import Failure, judge
from rotator.model.caller import Caller
from rotator.model.key import Key
from rotator.model.redaction import scrub
from rotator.model.request import VIA_HEADER
from rotator.pipeline.lessons import Lessons
from rotator.pool.pool import Pool
from rotator.providers.facts import UNKNOWN, ModelFacts, model_facts
from rotator.providers.profiles import CUSTOM
from rotator.routing.provider import Provider, Target
from rotator.routing.snapshot import Snapshot
from rotator.tasks import Supervisor
from rotator.transports.http import HttpTransport

FRESH = 600  # seconds
FRESH_AFTER_FAILURE = 15
LIST_TIMEOUT = 5
MOST_LISTED = 20_000
MOST_FACTS = 4096
_MAKERS = {"anthropic": "anthropic", "gemini": "gemini", "responses": "openai"}
_FINDINGS = {Kind.BAD_KEY: "rejected", Kind.NO_CREDIT: "out of credit", Kind.RATE: "limited", Kind.QUOTA: "limited"}


@dataclass
class _Listing:
    """One provider's models, as last fetched."""

    models: dict[str, int]  # name: when it was created
    expires: float = 0.0
    fetching: "asyncio.Task[None] | None" = None


class Catalog:
    """Asks providers which models they have, and whether a key works."""

    def __init__(self, pool: Pool, http: HttpTransport) -> None:
        self._pool, self._http = pool, http
        self.lessons = Lessons(pool.state.clock)
        self._facts: dict[tuple[str, str], ModelFacts] = {}
        self._listings: dict[tuple[str, str], _Listing] = {}  # by provider and base URL
        self._fetches = Supervisor()

    async def listing(self, snapshot: Snapshot, name: str, headers: Mapping[str, str]) -> list[Provider]:
        """The providers that list a model."""
        lists = await self._lists(snapshot, headers)
        return [provider for provider, listed in lists.items() if name in listed]

    async def models(self, snapshot: Snapshot, caller: Caller, headers: Mapping[str, str]) -> list[dict[str, Any]]:
        """The aliases and models that the caller may use."""
        aliases = snapshot.aliases.by_name.values()
        rows = [(alias.name, 0, "rotator") for alias in aliases if alias.targets and not alias.is_glob]
        for provider, listed in (await self._lists(snapshot, headers)).items():
            shown = [model for model in listed if _shown(provider, model)]
            rows += [(f"{provider.name}/{model}", listed[model], provider.name) for model in shown]
        if snapshot.providers["local"].wire == "local":
            rows += [(f"local/{model}", 0, "local") for model in snapshot.local_models]
        return [
            {"id": name, "object": "model", "created": created, "owned_by": owner}
            for name, created, owner in rows
            if caller.may_use(name)
        ]

    async def facts(self, target: Target) -> ModelFacts:
        """What the bundled table says of a model. A provider of the user's own is taken to serve its wire's models."""
        provider = target.provider
        listed_under = _MAKERS.get(provider.wire, "") if provider.profile is CUSTOM else provider.litellm_name
        if listed_under in ("", "custom_openai"):
            return UNKNOWN
        name = listed_under, target.model
        if name not in self._facts:
            facts = await asyncio.to_thread(model_facts, *name)
            if len(self._facts) >= MOST_FACTS:
                del self._facts[next(iter(self._facts))]
            self._facts[name] = facts
        return self._facts[name]

    async def check(self, provider: Provider, key: Key) -> tuple[str, str]:
        """A finding and its reason. It costs nothing, so it shows that a key exists and seldom that it has credit."""
        route = provider.profile.key_check
        if route and route != "models" and provider.base != provider.profile.base:
            route = "models" if route in provider.profile.paths else route
        if not route or not provider.base:
            return "cannot be told", "This provider has no free check."
        try:
            async with asyncio.timeout(3 * LIST_TIMEOUT):
                answer = json_object(await self._http.get(provider, key, route, {}))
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
        wanted = {(provider.name, provider.base) for provider in self._pool.snapshot.remote}
        self._listings = {name: listing for name, listing in self._listings.items() if name in wanted}

    async def aclose(self) -> None:
        await self._fetches.aclose()

    async def _lists(self, snapshot: Snapshot, headers: Mapping[str, str]) -> dict[Provider, dict[str, int]]:
        lists = await asyncio.gather(*(self._listed(provider, headers) for provider in snapshot.remote))
        return dict(zip(snapshot.remote, lists, strict=True))

    async def _listed(self, provider: Provider, headers: Mapping[str, str]) -> dict[str, int]:
        listing = self._listings.setdefault((provider.name, provider.base), _Listing({}))
        if provider.base and time.monotonic() > listing.expires:
            via = {VIA_HEADER: headers.get(VIA_HEADER, "")}
            if listing.fetching is None or listing.fetching.done():
                listing.fetching = self._fetches.run_once("list models", self._fetch(provider, listing, via))
            if not listing.models:  # a stale list will do while the new one comes
                await asyncio.wait([listing.fetching])
        return dict.fromkeys(provider.settings.list_models, 0) | listing.models

    async def _fetch(self, provider: Provider, listing: _Listing, headers: Mapping[str, str]) -> None:
        """A key that may not list models can still chat, so a failure here cools nothing."""
        fresh = FRESH_AFTER_FAILURE
        keys = (key for key in provider.keys if self._usable(provider, key))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LIST_TIMEOUT):
                for key in itertools.islice(keys, 5):
                    with contextlib.suppress(Failure, orjson.JSONDecodeError):
                        content = await self._http.get(provider, key, "models", headers)
                        listing.models, fresh = _names(orjson.loads(scrub(content, key.secret))), FRESH
                        break
        listing.expires = time.monotonic() + fresh

    def _usable(self, provider: Provider, key: Key) -> bool:
        current, state = self._pool.snapshot.providers.get(provider.name), self._pool.state
        _, reason = state.cooldowns.blocking(key, "", state.now())
        return current is not None and key.fingerprint in current.by_fingerprint and reason not in SET_ASIDE


def _names(answer: Any) -> dict[str, int]:
    rows = dicts_in(answer) or dicts_in(as_dict(answer).get("data") or as_dict(answer).get("models"))
    named = ((row.get("id") or row.get("name"), as_count(row.get("created"))) for row in rows[:MOST_LISTED])
    return {name.removeprefix("models/"): created for name, created in named if isinstance(name, str)}


def _shown(provider: Provider, model: str) -> bool:
    def matches(globs: list[str]) -> bool:
        return any(fnmatchcase(name, glob) for glob in globs for name in (model, f"{provider.name}/{model}"))

    return matches(provider.settings.whitelist_models) or not matches(provider.settings.ignore_models)
