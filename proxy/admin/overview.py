"""What the dashboard shows. Whichever process is asked answers for all that share its store."""

import asyncio
import os

from proxy.admin import activity
from proxy.admin.activity import Activity, Report
from rotator.hosting import Operations

KEYS_SHOWN = 200
REPORT_EVERY = 1.0  # seconds; a report that has not changed is not sent


class Overview:
    """Publishes this process's report, and merges it with the others'.

    Replicas of the first release read and write the same reports, so a report may gain fields but not lose any.
    """

    def __init__(self, operations: Operations, own: Activity) -> None:
        self._operations, self._activity = operations, own
        self._name = os.urandom(8).hex()

    async def keep_reporting(self) -> None:
        while True:
            if self._operations.store.kind != "memory":
                await self._operations.store.publish(self._report())
            await asyncio.sleep(REPORT_EVERY)

    async def overview(self) -> Report:
        store = self._operations.store
        reports = await store.exchange(self._report())
        page, now = self._page_of_keys(0, KEYS_SHOWN, reports), self._operations.now()
        return {
            "now": now,
            "store": {"kind": store.kind, "degraded": store.degraded},
            "keys": page["keys"],
            "keys_total": page["total"],
            "usage": await self._operations.usage(1),
            **activity.merge(reports, now),
        }

    async def keys(self, start: int, limit: int) -> Report:
        return self._page_of_keys(start, limit, await self._operations.store.exchange(self._report()))

    def _page_of_keys(self, start: int, limit: int, reports: list[Report]) -> Report:
        keys, total = self._operations.keys(start, limit)
        by_label = {key["label"]: key for key in keys}
        for report in reports:
            if report["name"] == self._name:
                continue
            for theirs in report["keys"]:
                if ours := by_label.get(theirs["label"]):
                    _merge_key(ours, theirs)
        return {"keys": keys, "total": total}

    def _report(self) -> Report:
        operations = self._operations
        keys, _ = operations.keys(0, KEYS_SHOWN)
        return {
            "name": self._name,
            "waiting": operations.waiting,
            "in_flight": operations.in_flight,
            "keys": [part for part in map(_own_part, keys) if part["in_flight"] or part["models"]],
            **self._activity.report(),
        }


def _own_part(key: Report) -> Report:
    """Calls in flight and the quota last seen. Rests are shared already, and their countdown would look like news."""
    models = [{"model": model["model"], "quota": model["quota"]} for model in key["models"] if model["quota"]]
    return {"label": key["label"], "in_flight": key["in_flight"], "models": models}


def _merge_key(ours: Report, theirs: Report) -> None:
    ours["in_flight"] += theirs["in_flight"]
    models = {model["model"]: model for model in ours["models"]}
    for model in theirs["models"]:
        known = models.setdefault(model["model"], model | {"reason": None, "detail": None, "seconds_left": 0})
        known["quota"] = _least_left([*known["quota"], *model["quota"]])
    ours["models"] = [model for model in models.values() if model["reason"] or model["quota"]]


def _least_left(quotas: list[Report]) -> list[Report]:
    least: dict[str, Report] = {}
    for quota in sorted(quotas, key=lambda quota: (quota["name"], quota["left"])):
        least.setdefault(quota["name"], quota)
    return list(least.values())
