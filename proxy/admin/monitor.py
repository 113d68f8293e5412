"""Hands each record to the log, the metrics and the dashboard."""

import asyncio
import itertools
import os

from proxy.admin import activity
from proxy.admin.log import Log
from proxy.admin.metrics import Metrics
from rotator import RotatingClient
from rotator.hosting import Attempt, Record

KEYS_SHOWN = 200
GATHER_SECONDS = 0.05


class Monitor:
    def __init__(self, client: RotatingClient, log: Log) -> None:
        self._client, self._operations, self._log = client, client.operations, log
        self._activity, self._metrics = activity.Activity(), Metrics()
        self._name = os.urandom(8).hex()
        self._ended: list[tuple[Record, float]] = []
        self._attempts: list[Attempt] = []
        client.operations.watch(self._attempts.append)

    def request(self, record: Record) -> None:
        """Records are handed on a few at a time, since the same code runs faster in a tight loop."""
        if not self._ended:
            asyncio.get_running_loop().call_later(GATHER_SECONDS, self.flush)
        self._ended.append((record, self._operations.now()))

    def flush(self) -> None:
        ended, self._ended = self._ended, []
        for record, now in ended:
            self._log.request(record, now)
            self._metrics.request(record)
            self._activity.request(record, now)
        for attempt in self._attempts:
            self._metrics.attempt(attempt)
            self._activity.attempt(attempt)
        self._attempts.clear()

    async def render_metrics(self) -> bytes:
        self.flush()
        self._metrics.refresh(self._client, keys=True)
        return await asyncio.to_thread(self._metrics.render)

    async def overview(self) -> activity.Report:
        self.flush()
        keys, total = self._operations.keys(0, KEYS_SHOWN)
        reports, store, now = await self._exchange(), self._operations.store, self._operations.now()
        return {
            "now": now,
            "store": {"kind": store.kind, "degraded": store.degraded},
            "keys": activity.merge_keys(keys, self._others(reports)),
            "keys_total": total,
            "usage": await self._operations.usage(1),
            **activity.merge(reports, now),
        }

    async def keys(self, start: int, limit: int) -> activity.Report:
        keys, total = self._operations.keys(start, limit)
        return {"keys": activity.merge_keys(keys, self._others(await self._exchange())), "total": total}

    async def keep_reporting(self) -> None:
        """Whichever worker is asked has to answer for all of them."""
        for tick in itertools.count():
            self.flush()
            self._metrics.refresh(self._client, keys=tick % 10 == 0 and "PROMETHEUS_MULTIPROC_DIR" in os.environ)
            if self._operations.store.kind == "redis":
                await self._exchange()
            await asyncio.sleep(1)

    def _others(self, reports: list[activity.Report]) -> list[activity.Report]:
        return [report for report in reports if report["name"] != self._name]

    async def _exchange(self) -> list[activity.Report]:
        operations = self._operations
        busy = [key for key in operations.keys(0, KEYS_SHOWN)[0] if key["in_flight"] or key["models"]]
        own = {"name": self._name, "waiting": operations.waiting, "in_flight": operations.in_flight, "keys": busy}
        return await operations.store.exchange(own | self._activity.report())
