"""Answers questions about models: which exist, what each can take, and what an alias stands for now."""

import asyncio
import re
from collections.abc import Mapping
from datetime import date
from math import inf

from cachetools import FIFOCache

from rotator.catalog.choices import ModelChoice, choice_of, expand, facts_of, is_shown, listed_choices
from rotator.catalog.descriptions import Row, alias_row, model_row
from rotator.catalog.listed import Listed
from rotator.catalog.lists import INITIAL_LIST_WAIT, ModelLists
from rotator.model.caller import Caller
from rotator.model.usage import Size
from rotator.pool.pool import Pool
from rotator.providers.facts import ModelFacts
from rotator.providers.families import family_of
from rotator.providers.prices import table_prices
from rotator.routing.aliases import Alias
from rotator.routing.provider import Provider, Target
from rotator.routing.snapshot import Snapshot
from rotator.transports.http import HttpTransport

MAX_FACTS = 4096
MAX_EXPANSIONS = 1024
_VERSION = re.compile(r"(:latest|-\d{4,8}|-\d{4}-\d\d-\d\d)$")

Headers = Mapping[str, str]  # the caller's headers, passed on so that a proxy that is its own provider detects the loop


class Catalog:
    """Looks up models' facts and expands aliases, using the providers' model lists.

    Results are cached until a list or the configuration changes.
    """

    def __init__(self, pool: Pool, http: HttpTransport) -> None:
        self._pool, self._prices = pool, pool.state.prices
        self._lists = ModelLists(pool, http, on_change=self._reset_caches)
        self._expanding = asyncio.Lock()
        self._reset_caches()

    async def facts(self, target: Target, headers: Headers) -> ModelFacts:
        """Returns what is known about a model. The provider's list is fetched only if the name looks like a model's."""
        if facts := self._facts.get(target):
            return facts
        (provider, model), known = target, self._facts
        await self._lists.load(provider)
        facts = await asyncio.to_thread(self._read_facts, target)
        is_likely = facts.context or family_of(model) or model.startswith(provider.profile.families)
        if is_likely and provider.profile.lists_facts:
            await self._lists.update([provider], headers, INITIAL_LIST_WAIT / 4 if facts.context else INITIAL_LIST_WAIT)
            facts = await asyncio.to_thread(self._read_facts, target)
        known[target] = facts
        return facts

    async def choices(self, snapshot: Snapshot, entries: list[str], headers: Headers) -> list[ModelChoice]:
        """Returns every model that an alias's entries could stand for.

        A slow list is waited for only if no other list has a usable model, or if it may offer a free model where the
        best so far is a paid one.
        """
        providers = snapshot.aliases.listed_for(entries)
        for max_wait in (INITIAL_LIST_WAIT, inf):
            await self._lists.update(providers, headers, max_wait)
            choices = [choice for entry in entries for choice in await self._expanded(snapshot, entry)]
            first = next((choice for choice in choices if not choice.skip_reason), None)
            may_be_free = any(one.profile.free_variant and not self._lists.has(one) for one in providers)
            if first and not (first.cost.is_paid and may_be_free):
                break
        return choices

    async def listed_by(self, snapshot: Snapshot, name: str, headers: Headers) -> list[Provider]:
        """Returns the providers that list a model. A slow list is awaited only if no other has the model."""
        for max_wait in (INITIAL_LIST_WAIT, inf):
            await self._lists.update(snapshot.remote, headers, max_wait)
            if found := [provider for provider in snapshot.remote if name in self._lists.of(provider)]:
                break
        return found

    async def fetch_lists(self, providers: list[Provider]) -> None:
        """Returns once each provider has given its list, or has failed to."""
        await self._lists.update(providers, {})

    async def models(self, snapshot: Snapshot, caller: Caller, headers: Headers) -> list[Row]:
        """Returns the rows of /v1/models for a caller: the user's aliases, the models, then the built-in aliases."""
        for max_wait in (2 * INITIAL_LIST_WAIT, inf):
            await self._lists.update(snapshot.remote, headers, max_wait)
            if any(map(self._lists.has, snapshot.remote)):
                break
        lists = {provider: self._lists.of(provider) for provider in snapshot.remote}
        if (local := snapshot.providers["local"]).wire == "local":
            lists[local] = dict.fromkeys(snapshot.local_models, Listed())
        named = [alias for alias in snapshot.aliases.by_name.values() if not alias.is_glob]
        aliases = [row for alias in named if (row := await self._alias_row(snapshot, alias.name, alias))]
        own = [row for row in aliases if row["id"] in snapshot.settings.aliases]
        rows = [*own, *await asyncio.to_thread(self._model_rows, lists), *aliases[len(own) :]]
        return [row for row in rows if caller.may_use(row["id"])]

    async def glob_alias_row(self, snapshot: Snapshot, caller: Caller, name: str) -> Row | None:
        """Returns the row for an unlisted name, if a glob alias such as `claude-*` opens it to the caller."""
        found = snapshot.named(name) or snapshot.aliases.catch_all
        if not isinstance(found, Alias) or not found.is_open_to(caller, name):
            return None
        return await self._alias_row(snapshot, name, found)

    async def unlisted_notes(self) -> list[str]:
        """Returns a notice for each alias target that is missing from its provider's list, if there is a list."""
        targets = [one for one in self._pool.snapshot.aliases.targets if not one.provider.profile.lists_base_models]
        await self.fetch_lists([target.provider for target in targets])
        return [
            f"{target} is not among the models that {target.provider.name} lists. It may be retired, or misspelt."
            for target in targets
            if self._lists.has(target.provider) and _lacks(self._lists.of(target.provider), target.model)
        ]

    async def load_prices(self, target: Target, size: Size) -> None:
        """Loads what is needed to price a call: the provider's list if it has prices, and the rows for an estimate."""
        provider = target.provider
        if provider.profile.lists_prices:
            await self.fetch_lists([provider])
        if not all(self._prices.known(provider, model).price for model in (target.model, *size.other_models)):
            await asyncio.to_thread(table_prices, provider.name, embeds=size.output == 0)

    def prefetch_prices(self, provider: Provider) -> None:
        """Begins to fetch the provider's list, if it has prices, so that later calls need no estimate."""
        if provider.profile.lists_prices:
            self._lists.refresh(provider, {})

    def on_reload(self) -> None:
        self._lists.mark_stale()
        self._reset_caches()

    async def aclose(self) -> None:
        await self._lists.aclose()

    def _reset_caches(self) -> None:
        """Replaces the caches with new objects, so that work already under way writes only to the old ones."""
        self._facts: FIFOCache[Target, ModelFacts] = FIFOCache(MAX_FACTS)
        self._by_provider: dict[Provider, list[ModelChoice]] = {}
        self._expansions: FIFOCache[tuple[Snapshot, str], list[ModelChoice]] = FIFOCache(MAX_EXPANSIONS)
        self._today = date.today()

    def _read_facts(self, target: Target) -> ModelFacts:
        if target.provider.table_name and not self._prices.known(*target).price:
            table_prices(target.provider.name, embeds=False)  # warms the cache for a price estimate, which is slow
        return facts_of(target, self._lists.find(*target))

    async def _expanded(self, snapshot: Snapshot, entry: str) -> list[ModelChoice]:
        if self._today != date.today():  # a model may have been retired overnight
            self._reset_caches()
        if (choices := self._expansions.get((snapshot, entry))) is not None:
            return choices
        async with self._expanding:
            expansions = self._expansions
            if (snapshot, entry) not in expansions:
                expansions[snapshot, entry] = await asyncio.to_thread(self._expand, snapshot, entry, self._by_provider)
            return expansions[snapshot, entry]

    def _expand(
        self, snapshot: Snapshot, entry: str, by_provider: dict[Provider, list[ModelChoice]]
    ) -> list[ModelChoice]:
        if target := snapshot.aliases.target_of(entry):
            return [choice_of(target, self._lists.find(*target), self._prices)]
        providers = snapshot.aliases.listed_for([entry])
        for provider in providers:
            if provider not in by_provider:
                by_provider[provider] = listed_choices(provider, self._lists.of(provider), self._prices)
        return expand(entry, {provider: by_provider[provider] for provider in providers})

    async def _alias_row(self, snapshot: Snapshot, name: str, alias: Alias) -> Row | None:
        expanded = [choice for entry in alias.written for choice in await self._expanded(snapshot, entry)]
        choices = [choice for choice in expanded if not choice.skip_reason]
        return await asyncio.to_thread(alias_row, name, choices, self._prices) if choices else None

    def _model_rows(self, lists: dict[Provider, dict[str, Listed]]) -> list[Row]:
        shown = [
            (Target(provider, model), listed)
            for provider, models in lists.items()
            for model, listed in models.items()
            if is_shown(provider, model)
        ]
        return [model_row(target, listed.created, facts_of(target, listed), self._prices) for target, listed in shown]


def _lacks(models: dict[str, Listed], name: str) -> bool:
    """True if the model is not listed. A name may add a variant (`:nitro`), or omit a listed date or `:latest`."""
    stem = name.removeprefix("models/").removesuffix("-latest")
    spellings = {name, stem, stem.partition(":")[0]}
    return not any(model in spellings or _VERSION.sub("", model) == stem for model in models)
