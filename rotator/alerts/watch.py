"""Posts new alerts, from one process only."""

import asyncio
import time
from collections.abc import Callable
from math import inf

from rotator.alerts.conditions import HOUR, Alert, find_alerts
from rotator.alerts.webhook import post
from rotator.limits.retry_budget import RetryBudget
from rotator.model.key import fingerprint
from rotator.pipeline.services import Services

MAX_CPU_SHARE = 0.01  # the pause grows, up to its maximum, so that checking takes at most this fraction of the time

# All in seconds.
LOOK_EVERY = 1.0
MAX_PAUSE_SECONDS = 15.0
STORE_GRACE = 2.0  # a store that recovers within this time raises no alert
PROVISIONAL_WAIT = 1.5  # a provisional alert waits this long for other processes to report their calls in flight
MAX_PROVISIONAL_WAIT_SECONDS = 120  # and this long at most for those calls to end
COUNT_OLDER_EVERY = 120
LEADER_GRACE_SECONDS = 10.0  # after an outage, for the leader's locks to reach the store
WAIT_FOR_EACH_OLDER = 900  # during an outage, a process delays its alerts this long for each older process

MAX_MESSAGES = 10  # in a burst; after that, one a minute
MAX_PENDING = 1000


class Watch:
    """Checks for alerts once a second in the background, and posts all the new ones as one message.

    Every process finds the same alerts. Each alert has a lock in the store, and the process that gets the lock posts
    it. While the store is unreachable there are no shared locks, so the oldest process is the leader, and posts at
    once. The others wait until the store is back, or for so long that their message is a reminder and not a duplicate.
    """

    def __init__(self, services: Services, refused_edit: Callable[[], str | None]) -> None:
        """`refused_edit` returns why the last reload of the configuration failed, or None if it did not."""
        self._services, self._state, self._refused_edit = services, services.pool.state, refused_edit
        self._older, self._count_older_at = 0, 0.0  # how many live processes are older; when to count them again
        self._pending: dict[str, Alert] = {}
        self._provisional_since: dict[str, float] = {}
        self._messages = RetryBudget(MAX_MESSAGES, 1 / 60)
        self._last_reload_error: str | None = None
        self._unreachable_since, self._last_unreachable = inf, -inf  # of the store

    async def keep_watching(self) -> None:
        loop = asyncio.get_running_loop()
        started, pause = loop.time(), 0.0
        while True:
            await asyncio.sleep(pause)
            pause = LOOK_EVERY
            if not (url := self._services.pool.snapshot.settings.webhook_url):
                continue
            await self._count_older(loop.time() - started)
            worked = time.thread_time()
            found = [*self._store_alert(), *self._reload_alert(), *await find_alerts(self._services.pool)]
            pause = min(max(pause, (time.thread_time() - worked) / MAX_CPU_SHARE), MAX_PAUSE_SECONDS)
            for alert in await self._confirmed([*filter(self._is_unposted, found)]):
                if len(self._pending) < MAX_PENDING:
                    self._pending[alert.name] = alert
            if lines := await self._claim_pending():
                await post(self._services.transports.connections, url, lines)

    async def _count_older(self, age: float) -> None:
        """Updates the number of processes that are older than this one.

        It counts at every check while this process is new, since an older one may not have reported yet, and then only
        every COUNT_OLDER_EVERY seconds.
        """
        if age >= self._count_older_at and (older := await self._services.store.members.count_older()) is not None:
            self._older = older
            self._count_older_at = age + COUNT_OLDER_EVERY if age >= LOOK_EVERY else 0

    async def _confirmed(self, alerts: list[Alert]) -> list[Alert]:
        """Returns the alerts that may be posted. A provisional one must first outlast the calls that could undo it."""
        now, before = self._state.now(), self._provisional_since
        since = {alert.name: before.get(alert.name, now) for alert in alerts if alert.provisional}
        self._provisional_since, wait = since, PROVISIONAL_WAIT
        if since and any(report.get("in_flight") for report in await self._services.store.members.others()):
            wait = MAX_PROVISIONAL_WAIT_SECONDS
        return [alert for alert in alerts if since.get(alert.name, -inf) + wait <= now]

    def _store_alert(self) -> list[Alert]:
        store, now = self._services.store, self._state.now()
        if not store.degraded:
            self._unreachable_since = inf
            return []
        self._unreachable_since, self._last_unreachable = min(self._unreachable_since, now), now
        if not STORE_GRACE <= now - self._unreachable_since < HOUR:
            return []
        effect = "each process may spend only its share of a budget" if store.is_unreachable else "history is dropped"
        text = f"{store.problem}. Requests go on, and {effect}."
        return [Alert("store", text, self._unreachable_since + HOUR)]

    def _reload_alert(self) -> list[Alert]:
        error, before = self._refused_edit(), self._last_reload_error
        self._last_reload_error = error
        if error is None or error == before:
            return []
        text = f"A reload failed, so the old configuration stays: {error}"
        return [Alert(f"reload|{error}", text, self._state.now() + HOUR)]

    async def _claim_pending(self) -> list[str]:
        """Tries to lock each pending alert, and returns the texts of those that this process is to post."""
        now = self._state.now()
        if not self._pending or self._leaves_it_to_leader(now) or not self._messages.has_any(now):
            return []
        alerts, self._pending = list(self._pending.values()), {}
        lock = self._services.store.lock
        granted = await asyncio.gather(*(lock(_lock_name(alert), alert.quiet_until) for alert in alerts))
        lines = [alert.text for alert, is_ours in zip(alerts, granted, strict=True) if is_ours]
        if lines:
            self._messages.add(-1, now)
        return lines

    def _leaves_it_to_leader(self, now: float) -> bool:
        if self._services.store.is_unreachable:
            return bool(self._older) and now < self._unreachable_since + self._older * WAIT_FOR_EACH_OLDER
        return bool(self._older) and now < self._last_unreachable + LEADER_GRACE_SECONDS

    def _is_unposted(self, alert: Alert) -> bool:
        return not self._services.store.is_locked(_lock_name(alert))


def _lock_name(alert: Alert) -> str:
    return f"alert|{fingerprint(alert.name)}|"
