"""The providers' model lists, cached, and the free check of a key."""

import asyncio
import contextlib
import itertools
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import orjson
from cachetools import FIFOCache

from rotator.catalog.descriptions import Listed, describe, describe_alias, read_listed
from rotator.dialects.fields import as_dict, dicts_in
from rotator.dialects.lenient import json_object
from rotator.failures.classify import Failure, classify
from rotator.failures.demand import Demand
from rotator.failures.rules import SET_ASIDE, Kind
from rotator.model.caller import Caller
from rotator.model.key import Key
from rotator.model.price import Tariff
from rotator.model.redaction import scrub
from rotator.model.request import VIA_HEADER
from rotator.model.usage import Size
from rotator.pool.pool import Pool
from rotator.providers.facts import UNKNOWN, ModelFacts, model_facts
from rotator.providers.prices import table_prices
from rotator.routing.aliases import Alias
from rotator.routing.price_book import PriceBook
from rotator.routing.provider import Provider, Target
from rotator.routing.snapshot import Snapshot
from rotator.tasks import Supervisor
from rotator.transports.http import HttpTransport

FRESH = 600  # seconds
FRESH_AFTER_FAILURE = 15
LIST_TIMEOUT = 5
MAX_LISTED = 20_000
MAX_FACTS = 4096
_VERSION = re.compile(r"(:latest|-\d{4,8}|-\d{4}-\d\d-\d\d)$")
FINDINGS = {Kind.BAD_KEY: "rejected", Kind.NO_CREDIT: "out of credit", Kind.RATE: "limited", Kind.QUOTA: "spent"}

Lists = dict[Provider, dict[str, Listed]]


class Finding(NamedTuple):
    """The result of checking a key."""

    name: str  # "works", "cannot be told", or one of FINDINGS
    reason: str = ""
    status: int | None = None  # of the provider's error


@dataclass
class _Listing:
    """One provider's models, as last fetched."""

    models: dict[str, Listed]
    expires: float = 0.0
    fetching: "asyncio.Task[None] | None" = None


class Catalog:
    """Asks providers which models they have, and whether a key works."""

    def __init__(self, pool: Pool, http: HttpTransport) -> None:
        self._pool, self._http, self._prices = pool, http, pool.state.prices
        self._facts: FIFOCache[tuple[str, str], ModelFacts] = FIFOCache(MAX_FACTS)
        self._listings: dict[tuple[str, str], _Listing] = {}  # by provider and base URL
        self._fetches = Supervisor()

    async def listing(self, snapshot: Snapshot, name: str, headers: Mapping[str, str]) -> list[Provider]:
        """The providers that list a model."""
        lists = await self._lists(snapshot, headers)
        return [provider for provider, listed in lists.items() if name in listed]

    async def models(self, snapshot: Snapshot, caller: Caller, headers: Mapping[str, str]) -> list[dict[str, Any]]:
        """The aliases and models that the caller may use."""
        return await asyncio.to_thread(_rows, snapshot, caller, await self._lists(snapshot, headers), self._prices)

    async def caught_by_glob(
        self, snapshot: Snapshot, caller: Caller, name: str, headers: Mapping[str, str]
    ) -> dict[str, Any] | None:
        """The row for a name that no list has, if an alias such as `claude-*` would take it."""
        found = snapshot.named(name) or snapshot.aliases.catch_all
        if not isinstance(found, Alias) or not found.targets or not found.is_open_to(caller, name):
            return None
        return await asyncio.to_thread(_alias_row, name, found, await self._lists(snapshot, headers), self._prices)

    async def unlisted_notes(self) -> list[str]:
        """For the aliases' targets that their providers do not list. A list that cannot be had proves nothing."""
        # Azure lists base models, while a target there names a deployment.
        targets = [target for target in self._pool.snapshot.aliases.targets if target.provider.name != "azure"]
        providers = {target.provider for target in targets if target.provider.wire != "local"}
        lists = dict(zip(providers, await asyncio.gather(*(self._listed(one, {}) for one in providers)), strict=True))
        return [
            f"{target} is not among the models that {target.provider.name} lists. It may be retired, or misspelt."
            for target in targets
            if _lacks(lists.get(target.provider, {}), target)
        ]

    async def facts(self, target: Target) -> ModelFacts:
        """What the bundled table says of a model."""
        if not target.provider.table_name:
            return UNKNOWN
        name = target.provider.table_name, target.model
        if name not in self._facts:
            self._facts[name] = await asyncio.to_thread(model_facts, *name)
            if not self._prices.known(*target).price:  # its estimate takes many rows to find
                await asyncio.to_thread(table_prices, target.provider.name, embeds=False)
        return self._facts[name]

    async def load_prices(self, target: Target, size: Size) -> None:
        """Gets all that may price a call: the provider's list, if it has prices, and the rows for an estimate."""
        provider = target.provider
        if provider.profile.lists_prices:
            await self._listed(provider, {})
        if not all(self._prices.known(provider, model).price for model in (target.model, *size.other_models)):
            await asyncio.to_thread(table_prices, provider.name, embeds=size.output == 0)

    def look_for_prices(self, provider: Provider) -> None:
        """Begins to fetch the provider's list, if it has prices, so that later calls need no estimate."""
        if provider.profile.lists_prices and not self._pool.closed:
            self._refresh(provider, {})

    async def check(self, provider: Provider, key: Key) -> Finding:
        """Returns how one free call with the key ends. Here "works" means only that the call was answered."""
        route = provider.profile.key_check
        if route and route != "models" and provider.base != provider.profile.base:
            route = "models" if route in provider.profile.paths else route
        if not route or not provider.base:
            return Finding("cannot be told", "This provider has no free check.")
        try:
            async with asyncio.timeout(3 * LIST_TIMEOUT):
                answer = json_object(await self._http.get(provider, key, route, {}))
        except TimeoutError:
            return Finding("cannot be told", "No answer in time.")
        except Failure as failure:
            error = classify(failure, time.time(), secret=key.secret)
            return Finding(FINDINGS.get(error.kind, "cannot be told"), error.message, error.status)
        if answer.get("api_key_blocked") or answer.get("api_key_disabled"):
            return Finding("rejected", "The key is blocked or disabled.")
        if answer.get("team_blocked") or as_dict(answer.get("data")).get("limit_remaining") == 0:
            return Finding("out of credit", "Its spending limit is reached.")
        return Finding("works")

    def forget(self) -> None:
        for listing in self._listings.values():
            listing.expires = 0
        wanted = {(provider.name, provider.base) for provider in self._pool.snapshot.remote}
        self._listings = {name: listing for name, listing in self._listings.items() if name in wanted}

    async def aclose(self) -> None:
        await self._fetches.aclose()

    async def _lists(self, snapshot: Snapshot, headers: Mapping[str, str]) -> Lists:
        lists = await asyncio.gather(*(self._listed(provider, headers) for provider in snapshot.remote))
        return dict(zip(snapshot.remote, lists, strict=True))

    async def _listed(self, provider: Provider, headers: Mapping[str, str]) -> dict[str, Listed]:
        listing = self._refresh(provider, headers)
        if listing.fetching and not listing.models:  # a stale list will do while the new one comes
            await asyncio.wait([listing.fetching])
        return dict.fromkeys(provider.settings.list_models, Listed()) | listing.models

    def _refresh(self, provider: Provider, headers: Mapping[str, str]) -> _Listing:
        """Returns the provider's listing, which is being fetched again if it is stale."""
        listing = self._listings.setdefault((provider.name, provider.base), _Listing({}))
        if provider.base and time.monotonic() > listing.expires and (not listing.fetching or listing.fetching.done()):
            via = {VIA_HEADER: headers.get(VIA_HEADER, "")}
            listing.fetching = self._fetches.run_once("list models", self._fetch(provider, listing, via))
        return listing

    async def _fetch(self, provider: Provider, listing: _Listing, headers: Mapping[str, str]) -> None:
        """A key that may not list models can still chat, so a failure here cools nothing."""
        fresh = FRESH_AFTER_FAILURE
        keys = (key for key in provider.keys if self._usable(provider, key))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LIST_TIMEOUT):
                for key in itertools.islice(keys, 5):
                    with contextlib.suppress(Failure, orjson.JSONDecodeError):
                        content = await self._http.get(provider, key, "models", headers)
                        listing.models, fresh = await asyncio.to_thread(_names, content, key.secret), FRESH
                        self._prices.learn(provider, _tariffs(provider, listing.models))
                        break
        listing.expires = time.monotonic() + fresh

    def _usable(self, provider: Provider, key: Key) -> bool:
        current, state = self._pool.snapshot.providers.get(provider.name), self._pool.state
        is_set_aside = any(hold.kind in SET_ASIDE for hold in state.health.holds(key, "", Demand(), state.now()))
        return current is not None and key.fingerprint in current.by_fingerprint and not is_set_aside


def _tariffs(provider: Provider, models: dict[str, Listed]) -> dict[str, Tariff]:
    return {provider.model_id(name): Tariff(one.price, one.output, one.context) for name, one in models.items()}


def _names(content: bytes, secret: str) -> dict[str, Listed]:
    answer = orjson.loads(scrub(content, secret))
    rows = dicts_in(answer) or dicts_in(as_dict(answer).get("data") or as_dict(answer).get("models"))
    named = ((row.get("id") or row.get("name"), row) for row in rows[:MAX_LISTED])
    return {name.removeprefix("models/"): read_listed(row) for name, row in named if isinstance(name, str)}


def _rows(snapshot: Snapshot, caller: Caller, lists: Lists, prices: PriceBook) -> list[dict[str, Any]]:
    aliases = snapshot.aliases.by_name.values()
    rows = [_alias_row(alias.name, alias, lists, prices) for alias in aliases if alias.targets and not alias.is_glob]
    if (local := snapshot.providers["local"]).wire == "local":
        lists = lists | {local: dict.fromkeys(snapshot.local_models, Listed())}
    for provider, models in lists.items():
        for model, listed in models.items():
            if _shown(provider, model):
                target = Target(provider, model)
                rows.append(_row(str(target), listed.created, provider.name) | describe(target, listed, prices))
    return [row for row in rows if caller.may_use(row["id"])]


def _alias_row(name: str, alias: Alias, lists: Lists, prices: PriceBook) -> dict[str, Any]:
    targets = [
        describe(target, lists.get(target.provider, {}).get(target.model, Listed()), prices) for target in alias.targets
    ]
    return _row(name, 0, "rotator") | describe_alias(targets)


def _row(name: str, created: int, owner: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": created, "owned_by": owner}


def _lacks(models: dict[str, Listed], target: Target) -> bool:
    """A name may add a variant to a listed one (`:nitro`), or leave out its date or `:latest`."""
    if models.keys() <= set(target.provider.settings.list_models):
        return False
    stem = target.model.removeprefix("models/").removesuffix("-latest")
    spellings = {target.model, stem, stem.partition(":")[0]}
    return not any(model in spellings or _VERSION.sub("", model) == stem for model in models)


def _shown(provider: Provider, model: str) -> bool:
    def matches(globs: list[str]) -> bool:
        return any(fnmatchcase(name, glob) for glob in globs for name in (model, f"{provider.name}/{model}"))

    return matches(provider.settings.whitelist_models) or not matches(provider.settings.ignore_models)
