"""What the dashboard shows. Whichever process is asked answers for all that share its store."""

import asyncio
import os

from proxy.admin import activity
from proxy.admin.activity import Activity, Report
from proxy.admin.sources import Configuration, Sources
from rotator import RotatingClient
from rotator.operations.survey import KeyQuery

KEYS_REPORTED = 200  # of each provider
REPORT_EVERY = 1.0  # seconds; a report that has not changed is not sent


class Overview:
    """Publishes this process's report, and merges it with the others'.

    Replicas of the first release read and write the same reports, so a report may gain fields but not lose any.
    """

    def __init__(self, client: RotatingClient, configuration: Configuration, own: Activity) -> None:
        self._operations = client.operations
        self._configuration, self._activity = configuration, own
        self._name = os.urandom(8).hex()
        self.sources = Sources(client, configuration)

    async def keep_reporting(self) -> None:
        while True:
            if self._operations.store.kind != "memory":
                await self._operations.store.publish(self._report())
            await asyncio.sleep(REPORT_EVERY)

    async def overview(self, query: KeyQuery) -> Report:
        operations, store, reports = self._operations, self._operations.store, await self.reports()
        page, now = await self._page_of_keys(query, reports), operations.now()
        return {
            "now": now,
            "store": {
                "kind": store.kind,
                "degraded": store.degraded,
                "shared": operations.is_shared,
                "problem": store.problem,
            },
            "configuration": {
                "key_file": str(self._configuration.key_files[-1]),
                "notices": self._configuration.notices,
                "refused": next(filter(None, (report.get("refused") for report in reports)), None),
                "providers": list(operations.providers()),
            },
            "keys": page["keys"],
            "keys_total": page["total"],
            "keys_matching": page["matching"],
            "key_counts": page["counts"],
            "usage": await operations.usage(1),
            **activity.merge(reports, now),
        }

    async def keys(self, query: KeyQuery) -> Report:
        return await self._page_of_keys(query, await self.reports())

    async def reports(self) -> list[Report]:
        """One for each live process."""
        return await self._operations.store.exchange(self._report())

    async def _page_of_keys(self, query: KeyQuery, reports: list[Report]) -> Report:
        page, sources = await self._operations.find_keys(query), await self.sources.by_label()
        by_label = {key["label"]: key for key in page["keys"]}
        for label, key in by_label.items():
            key["source"] = sources.get(label)
        for report in reports:
            if report["name"] == self._name:
                continue
            for theirs in report["keys"]:
                if ours := by_label.get(theirs["label"]):
                    _merge_key(ours, theirs)
        return page

    def _report(self) -> Report:
        operations = self._operations
        return {
            "name": self._name,
            "waiting": operations.waiting,
            "in_flight": operations.in_flight,
            "keys": operations.survey.known_only_here(KEYS_REPORTED),
            "refused": self._configuration.refused,
            **self._activity.report(),
        }


def _merge_key(ours: Report, theirs: Report) -> None:
    """Add another process's calls, and the quotas that it has seen. A key's state is this process's to say."""
    ours["in_flight"] += theirs["in_flight"]
    models = {model["model"]: model for model in ours["models"]}
    unremarkable = {"state": ours["other_models"], "reason": None, "detail": None, "seconds_left": 0, "quota": []}
    for model in theirs["models"]:
        known = models.setdefault(model["model"], {"model": model["model"], **unremarkable})
        known["quota"] = _least_left([*known["quota"], *model["quota"]])
    ours["models"] = list(models.values())


def _least_left(quotas: list[Report]) -> list[Report]:
    least: dict[str, Report] = {}
    for quota in sorted(quotas, key=lambda quota: (quota["name"], quota["left"])):
        least.setdefault(quota["name"], quota)
    return list(least.values())
