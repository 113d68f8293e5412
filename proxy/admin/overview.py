"""Builds the dashboard's overview. Any process can answer for all the processes that share its store."""

from proxy.admin import activity
from proxy.admin.activity import Report
from proxy.admin.peers import Peers
from proxy.admin.sources import Configuration, Sources, why_not_removable
from proxy.admin.state_copy import StateCopy
from rotator.hosting import Operations
from rotator.operations.survey import KeyQuery
from rotator.pool.status import READY, Condition, Status
from rotator.providers.profiles import PROFILES


class Overview:
    """Combines this process's view of the keys with every process's report."""

    def __init__(
        self, operations: Operations, configuration: Configuration, sources: Sources, peers: Peers, copy: StateCopy
    ) -> None:
        self._operations, self._configuration = operations, configuration
        self._sources, self._peers, self._copy = sources, peers, copy

    async def overview(self, query: KeyQuery) -> Report:
        operations, store = self._operations, self._operations.store
        reports, ended = await self._peers.membership()
        page, now = await self._page_of_keys(query, reports), operations.now()
        return {
            "now": now,
            "store": {
                "kind": store.kind,
                "degraded": store.degraded,
                "shared": operations.is_shared,
                "problem": store.problem,
                "copy_problem": self._copy.problem,
            },
            "configuration": {
                "key_file": str(await self._sources.key_file()),
                "notices": self._configuration.notices,
                "refused": next(filter(None, (report.get("refused") for report in reports)), None),
                "known_providers": sorted({*operations.providers(), *PROFILES} - {"local"}),
                "custom_hosts": operations.custom_hosts(),
                "removable_servers": sorted(await self._sources.servers()),
            },
            "keys": page["keys"],
            "keys_total": page["total"],
            "keys_matching": page["matching"],
            "key_counts": page["counts"],
            "providers": page["providers"],
            "usage": await operations.usage(1),
            **activity.merge(reports, ended, now),
        }

    async def keys(self, query: KeyQuery) -> Report:
        return await self._page_of_keys(query, await self._peers.reports())

    async def _page_of_keys(self, query: KeyQuery, reports: list[Report]) -> Report:
        page, sources = await self._operations.survey.find(query), await self._sources.by_label()
        # A reload between the two lookups may have removed a key.
        page["keys"] = [key for key in page["keys"] if key["label"] in sources]
        by_label = {key["label"]: key for key in page["keys"]}
        for label, key in by_label.items():
            key |= {"source": sources[label], "not_removable": why_not_removable(label, sources[label])}
        for report in reports:
            if report["name"] != self._peers.name:
                for theirs in report["keys"]:
                    if ours := by_label.get(theirs["label"]):
                        _merge_key(ours, theirs, all_models=not query.model)
        return page


def _merge_key(ours: Report, theirs: Report, *, all_models: bool) -> None:
    """Adds another process's in-flight calls and observed quotas to a key's row. The key's state stays ours."""
    ours["in_flight"] += theirs["in_flight"]
    rows = {row["model"]: row for row in ours["models"]}
    # A model that only the other process has a row for gets the key's state for all other models.
    blank: Report = Status(Condition(ours["other_models"])).state_fields() | READY.cause_fields() | {"quota": []}
    for seen in theirs["models"]:
        if all_models or seen["model"] in rows:
            row = rows.setdefault(seen["model"], {"model": seen["model"], **blank})
            row["quota"] = _least_left([*row["quota"], *seen["quota"]])
    ours["models"] = list(rows.values())


def _least_left(quotas: list[Report]) -> list[Report]:
    """Returns, for each quota name, the observation with the least left."""
    least: dict[str, Report] = {}
    for quota in sorted(quotas, key=lambda quota: (quota["name"], quota["left"])):
        least.setdefault(quota["name"], quota)
    return list(least.values())
