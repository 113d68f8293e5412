"""The long-lived parts that requests share."""

import asyncio
from collections.abc import Iterable

from rotator.cache.replies import ReplyCache
from rotator.cache.tiers import Tiers
from rotator.catalog.models import Catalog
from rotator.conversations.archive import StoredResponses
from rotator.pipeline.budget_watch import BudgetWatch
from rotator.pipeline.deadlines import Deadlines
from rotator.pipeline.observers import Bookkeeper, Observer, Observers
from rotator.pipeline.poller import Poller
from rotator.pipeline.quota_watch import QuotaWatch
from rotator.planning.overrides import LearnedOverrides
from rotator.pool.pool import Pool
from rotator.providers.bundled import model_table
from rotator.replication.replicator import Replicator
from rotator.tasks import Supervisor
from rotator.transports.registry import Transports


class Services:
    """Creates and owns the parts that the phases use. It is made, started and closed on one event loop."""

    def __init__(self, pool: Pool, transports: Transports, observers: Iterable[Observer] = ()) -> None:
        self.pool, self.transports = pool, transports
        self.clock = pool.state.clock
        self.store = Replicator(pool.state, lambda: pool.snapshot.settings)
        self.catalog = Catalog(pool, transports.http)
        self.tiers = Tiers()
        self.replies, self.archive = (
            ReplyCache(self.tiers, self.clock),
            StoredResponses(lambda: pool.snapshot.settings, self.clock),
        )
        self.overrides = LearnedOverrides(self.clock)
        self.quotas = QuotaWatch(pool, self.store)
        self.observers = Observers([Bookkeeper(pool), self.quotas, *observers])
        self.deadlines, self.poller = Deadlines(), Poller()
        self.budgets = BudgetWatch(pool, self.store, self.observers)
        self.tasks = Supervisor()

    async def start(self) -> None:
        await asyncio.to_thread(model_table)
        await self.store.start()
        await self.budgets.start()
        self.tasks.keep_running("budgets", self.budgets.keep_reading)
        self.tasks.keep_running("sweep", self.pool.keep_sweeping)

    async def aclose(self) -> None:
        self.pool.close()
        await self.tasks.aclose()
        await self.pool.reviewer.aclose()
        await self.catalog.aclose()
        await self.transports.aclose()
        await self.replies.aclose()
        await self.tiers.aclose()
        await self.archive.aclose()
        self.observers.flush()
        await self.quotas.aclose()
        await self.store.aclose()
