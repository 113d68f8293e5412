"""Fetches the providers' lists of models, and holds the last good one of each."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from math import inf

import orjson

from rotator.catalog import list_file
from rotator.catalog.listed import Listed, read_list, rows_in
from rotator.dialects.form import Json
from rotator.failures.classify import Failure
from rotator.failures.demand import Demand
from rotator.failures.rules import SET_ASIDE
from rotator.model.key import Key
from rotator.model.price import Tariff
from rotator.model.redaction import Secrets, scrub
from rotator.model.request import VIA_HEADER
from rotator.pool.pool import Pool
from rotator.routing.provider import Provider
from rotator.tasks import Supervisor
from rotator.transports.addresses import list_routes
from rotator.transports.http import HttpTransport

# All in seconds.
LIST_TTL, LIST_RETRY_INTERVAL = 600, 15
LIST_TIMEOUT = 5
INITIAL_LIST_WAIT = 1.0  # how long requests wait for a provider's first list, from the start of the fetch

MAX_KEYS_ASKED = 5


@dataclass
class _Listing:
    """One provider's models, as last fetched."""

    models: dict[str, Listed] = field(default_factory=dict)
    loading: "asyncio.Task[None] | None" = None  # reads the cache file
    fetching: "asyncio.Task[None] | None" = None
    has_been_tried: bool = False
    asked_at: float = -inf
    expires: float = -inf


class ModelLists:
    """Caches each provider's list of models.

    Callers wait only for a provider's first list. After that, a stale list is served while it is being refreshed.
    """

    def __init__(self, pool: Pool, http: HttpTransport, on_change: Callable[[], None]) -> None:
        self._pool, self._http, self._on_change = pool, http, on_change
        self._listings: dict[tuple[str, str], _Listing] = {}  # by provider and base URL
        self._tasks = Supervisor()

    def of(self, provider: Provider) -> dict[str, Listed]:
        """Returns the models that the provider is known to list, and those that the user adds to them."""
        listing = self._listings.get((provider.name, provider.base))
        return dict.fromkeys(provider.settings.list_models, Listed()) | (listing.models if listing else {})

    def find(self, provider: Provider, model: str) -> Listed | None:
        listing = self._listings.get((provider.name, provider.base))
        return (listing.models.get(model) or listing.models.get(provider.model_id(model))) if listing else None

    def has(self, provider: Provider) -> bool:
        listing = self._listings.get((provider.name, provider.base))
        return listing is not None and bool(listing.models)

    async def load(self, provider: Provider) -> None:
        """Loads the list that an earlier run cached on disk, once. It does not call the provider."""
        listing = self._listings.setdefault((provider.name, provider.base), _Listing())
        listing.loading = listing.loading or self._tasks.run_once("load models", self._load(provider, listing))
        if not listing.loading.done():
            await asyncio.wait([listing.loading])

    async def update(self, providers: Iterable[Provider], headers: Mapping[str, str], max_wait: float = inf) -> None:
        """Refreshes each stale list in the background, and waits for the providers that have no list yet.

        The wait for a list ends `max_wait` seconds after its fetch began.
        """
        listings = [self.refresh(provider, headers) for provider in providers]
        for listing in [listing for listing in listings if not (listing.models or listing.has_been_tried)]:
            assert listing.loading
            await asyncio.wait([listing.loading])
            seconds = listing.asked_at + min(max_wait, 2 * LIST_TIMEOUT) - asyncio.get_running_loop().time()
            if listing.fetching and not listing.models and seconds > 0:
                await asyncio.wait([listing.fetching], timeout=seconds)

    def refresh(self, provider: Provider, headers: Mapping[str, str]) -> _Listing:
        """Begins to fetch the provider's list, if it is stale."""
        name, now = (provider.name, provider.base), asyncio.get_running_loop().time()
        listing = self._listings.get(name) or self._listings.setdefault(name, _Listing())
        if now > listing.expires and not self._pool.closed:
            listing.asked_at, listing.expires, via = now, inf, {VIA_HEADER: headers.get(VIA_HEADER, "")}
            listing.loading = listing.loading or self._tasks.run_once("load models", self._load(provider, listing))
            listing.fetching = self._tasks.run_once("list models", self._fetch(provider, listing, via))
        listing.has_been_tried |= self._pool.closed
        return listing

    def mark_stale(self) -> None:
        """Marks every list as stale, and forgets those of removed providers. Call it when the configuration changes."""
        wanted = {(provider.name, provider.base) for provider in self._pool.snapshot.remote}
        self._listings = {name: listing for name, listing in self._listings.items() if name in wanted}
        for listing in self._listings.values():
            listing.expires, listing.has_been_tried = -inf, False

    async def aclose(self) -> None:
        await self._tasks.aclose()

    async def _load(self, provider: Provider, listing: _Listing) -> None:
        if (folder := self._pool.snapshot.settings.state_dir) and provider.base:
            path = list_file.path_of(folder, provider)
            self._install(provider, listing, await asyncio.to_thread(lambda: read_list(list_file.load(path))))

    async def _fetch(self, provider: Provider, listing: _Listing, headers: Mapping[str, str]) -> None:
        ttl = LIST_RETRY_INTERVAL
        try:
            await self.load(provider)
            if rows := await self._ask(provider, headers):
                if folder := self._pool.snapshot.settings.state_dir:
                    await asyncio.to_thread(list_file.save, list_file.path_of(folder, provider), rows)
                self._install(provider, listing, await asyncio.to_thread(read_list, rows))
                ttl = LIST_TTL
        finally:
            listing.has_been_tried, listing.expires = True, asyncio.get_running_loop().time() + ttl

    async def _ask(self, provider: Provider, headers: Mapping[str, str]) -> list[Json]:
        """Fetches the list's rows, trying a few keys. Returns [] on failure.

        A failure here starts no cooldown, since a key that may not list models may still be able to chat.
        """
        keys = itertools.islice((key for key in provider.keys if self._is_usable(provider, key)), MAX_KEYS_ASKED)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LIST_TIMEOUT):
                for key, route in itertools.product(keys, list_routes(provider)):
                    with contextlib.suppress(Failure, orjson.JSONDecodeError):
                        content = await self._http.get(provider, key, route, headers)
                        return await asyncio.to_thread(_rows, content, key.secrets)
        return []

    def _install(self, provider: Provider, listing: _Listing, models: dict[str, Listed]) -> None:
        if models and models != listing.models:
            listing.models = models
            self._pool.state.prices.learn(provider, {provider.model_id(name): _tariff(models[name]) for name in models})
            self._on_change()

    def _is_usable(self, provider: Provider, key: Key) -> bool:
        current, state = self._pool.snapshot.providers.get(provider.name), self._pool.state
        is_set_aside = any(hold.kind in SET_ASIDE for hold in state.health.holds(key, "", Demand(), state.now()))
        return current is not None and key.fingerprint in current.by_fingerprint and not is_set_aside


def _rows(content: bytes, secrets: Secrets) -> list[Json]:
    return rows_in(orjson.loads(scrub(content, secrets)))


def _tariff(listed: Listed) -> Tariff:
    return Tariff(listed.price, listed.facts.get("output", 0), listed.facts.get("context", 0))
