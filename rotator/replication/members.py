"""Keeps track of the processes on a store, through the report that each one publishes."""

import contextlib
from typing import NamedTuple

from rotator.clock import Clock
from rotator.replication.link import Link, loop_time
from rotator.store.base import Posted, Report, StoreError

BUSY_LIFE = 6  # seconds that a busy process's report is valid, so that a dead one's calls soon leave the dashboard
RENEW_AFTER = 0.75  # the fraction of a report's life after which it is posted again


class Membership(NamedTuple):
    """The reports of the processes that are alive, and of those that have recently ended."""

    live: list[Report]
    ended: list[Report]


class Members:
    """Posts this process's report, and reads the others'. While the store is unreachable, this process seems alone."""

    def __init__(self, link: Link, process_id: str, clock: Clock) -> None:
        self._link, self._store, self._name, self._clock = link, link.store, process_id, clock
        self._posted: Report | None = None
        self._posted_after, self._renew_at = 0, 0.0  # `Link.fresh_starts` at the last post; a time on the loop's clock

    async def publish(self, report: Report) -> None:
        """Posts this process's report if it has changed, is about to expire, or may have been lost by the store."""
        starts = self._link.fresh_starts
        is_current = report == self._posted and starts == self._posted_after and loop_time() < self._renew_at
        if is_current or not self._link.connected:
            return
        life = BUSY_LIFE if report.get("in_flight") or report.get("waiting") else self._store.report_life
        with self._link.disconnecting_on_failure():
            await self._store.post_report(self._name, Posted(report, self._clock.now() + life))
            self._posted, self._posted_after, self._renew_at = report, starts, loop_time() + RENEW_AFTER * life
            if self._store.remote:
                self._link.put_off_poll()

    async def exchange(self, report: Report) -> Membership:
        """Posts this process's report, catches up with the change feed, and returns every process's report."""
        await self.publish(report)
        async with self._link.turn_if_connected():
            await self._link.poll()
        others, now = (await self._read() or {}).values(), self._clock.now()
        live = [posted.report for posted in others if posted.until > now]
        return Membership([*live, report], [posted.report for posted in others if posted.until <= now])

    async def others(self) -> list[Report]:
        """Returns the reports of the other live processes."""
        return [posted.report for posted in (await self._read() or {}).values() if posted.until > self._clock.now()]

    async def count_older(self) -> int | None:
        """Returns how many live processes began before this one. None while the store is unreachable."""
        if (others := await self._read()) is None:
            return None
        now = self._clock.now()
        return sum(name < self._name and posted.until > now for name, posted in others.items())

    async def withdraw(self) -> None:
        """Marks this process's report as expired, which tells the others that it has ended."""
        if self._posted is not None:
            with contextlib.suppress(StoreError):
                await self._store.post_report(self._name, Posted(self._posted, until=self._clock.now() - 1))

    async def _read(self) -> dict[str, Posted] | None:
        """Returns the other processes' reports by process id, or None if the store cannot be reached."""
        if self._link.connected:
            with self._link.disconnecting_on_failure():
                posts = await self._store.reports(self._clock.now())
                return {name: posted for name, posted in posts.items() if name != self._name}
        return None
