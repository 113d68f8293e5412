"""Exchanges status reports with the other processes that share the store, and waits for them to apply edits."""

import asyncio
from collections.abc import Callable

from proxy.admin.activity import Activity, Report
from proxy.admin.sources import Configuration
from rotator.hosting import Operations
from rotator.replication.members import Membership

KEYS_REPORTED = 200  # of each provider
# All in seconds.
REPORT_EVERY = 1.0  # a report that has not changed is not sent
LOOK_EVERY = 0.1
MAX_WAIT_SECONDS = 4.0  # a limit is needed, since a killed process leaves a report that never changes


class Peers:
    """Publishes this process's report, and reads the others'."""

    def __init__(self, operations: Operations, configuration: Configuration, activity: Activity) -> None:
        self._operations, self._configuration, self._activity = operations, configuration, activity
        self.name = operations.process_id

    async def keep_reporting(self) -> None:
        """Publishes this process's report every second.

        It publishes early once an edit has been applied here, since the process that made it is waiting for that.
        """
        loop = asyncio.get_running_loop()
        while True:
            in_force, due = self._in_force(), loop.time() + REPORT_EVERY
            await self.publish()
            while loop.time() < due and self._in_force() == in_force:
                await asyncio.sleep(2 * LOOK_EVERY)

    async def publish(self) -> None:
        if self._operations.store.kind != "memory":
            await self._operations.store.members.publish(self._report())

    async def reports(self) -> list[Report]:
        """Returns the report of each live process, including this one."""
        return (await self.membership()).live

    async def membership(self) -> Membership:
        """Publishes this process's report, and returns those of the live and the recently ended processes."""
        return await self._operations.store.members.exchange(self._report())

    async def wait_for_files(self) -> list[str]:
        """Waits until every process that reads the same files has loaded them. Returns notes on any that may not."""
        files = self._configuration.identity
        notes = await self._wait_for("edition", lambda report: report.get("files") == files)
        if self._operations.store.kind == "redis":
            notes.append("Replicas on other hosts do not see this edit, unless they read the same file.")
        elif any(report.get("files") != files for report in await self.reports()):
            notes.append("Another process on this store reads other files, and may not see this edit.")
        return notes

    async def wait_for_clients(self) -> list[str]:
        """Waits until every process has the same clients as this one. Returns a note if some do not in time."""
        return await self._wait_for("clients", lambda report: "clients" in report)

    async def _wait_for(self, field: str, concerned: Callable[[Report], bool]) -> list[str]:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + MAX_WAIT_SECONDS
        while behind := sum(
            report[field] != self._in_force()[field] for report in filter(concerned, await self.reports())
        ):
            if loop.time() > deadline:
                return [f"{behind} of the other processes did not confirm this within {MAX_WAIT_SECONDS:g} s."]
            await asyncio.sleep(LOOK_EVERY)
        return []

    def _in_force(self) -> Report:
        """Returns the versions of the files and of the clients that this process last loaded."""
        return {"edition": self._configuration.edition, "clients": self._operations.clients.edition}

    def _report(self) -> Report:
        operations = self._operations
        return {
            "name": self.name,
            "waiting": operations.waiting,
            "in_flight": operations.in_flight,
            "keys": operations.survey.known_only_here(KEYS_REPORTED),
            "refused": self._configuration.refused,
            "files": self._configuration.identity,
            **self._in_force(),
            **self._activity.report(),
        }
