"""What the dashboard shows, gathered from every process that shares the store."""

import asyncio
import os

from proxy.admin import activity
from rotator.hosting import Operations

KEYS_SHOWN = 200


class Overview:
    """Posts this process's report, and merges everyone's."""

    def __init__(self, operations: Operations, own: activity.Activity) -> None:
        self._operations, self._activity = operations, own
        self._name = os.urandom(8).hex()

    async def overview(self) -> activity.Report:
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
        while True:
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
