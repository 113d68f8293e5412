"""What an operator can see and do. The admin API and the command line are built on this."""

import asyncio
from collections import Counter
from typing import Any

from rotator.errors import BadRequestError
from rotator.history.usage import usage_report
from rotator.pipeline.services import Services
from rotator.pool import report

CHECKS_AT_ONCE = 64


class Operations:
    """A view of the running pool, and the few switches on it."""

    def __init__(self, services: Services) -> None:
        self._pool, self._catalog, self.store = services.pool, services.catalog, services.store
        self._services = services

    @property
    def waiting(self) -> int:
        return self._pool.waiting

    @property
    def in_flight(self) -> int:
        return self._pool.state.in_flight.total()

    @property
    def notices(self) -> list[str]:
        return self._pool.snapshot.notices

    def now(self) -> float:
        return self._pool.state.now()

    def providers(self) -> dict[str, int]:
        """How many keys each has."""
        return {
            provider.name: sum(bool(key.secret) for key in provider.keys) for provider in self._pool.snapshot.remote
        }

    def key_states(self) -> Counter[tuple[str, str]]:
        return report.count_keys(self._pool)

    def keys(self, start: int = 0, limit: int = 200) -> tuple[list[dict[str, Any]], int]:
        """A page of keys, and how many there are."""
        keys = list(self._pool.snapshot.keys.values())
        return [report.describe(self._pool, *entry) for entry in keys[start : start + limit]], len(keys)

    def switch(self, label: str, action: str) -> dict[str, Any]:
        """Pause or resume a key, or reset its cooldowns, on every replica."""
        if not (entry := self._pool.snapshot.keys.get(label)) or action not in ("pause", "resume", "reset"):
            raise BadRequestError("No such key or action. The actions are pause, resume and reset.", status=404)
        state, key = self._pool.state, entry[1]
        old = state.cooldowns.switches.get(key.fingerprint)
        paused = action == "pause" or (action == "reset" and old is not None and old.paused)
        state.cooldowns.switch(key, state.now(), paused=paused, reset=action == "reset")
        if action == "reset":
            self._pool.forget(key)
        self._pool.restart()
        return report.describe(self._pool, *entry)

    async def usage(self, days: int) -> list[dict[str, Any]]:
        """Totals by client and model over the last UTC days, today included."""
        return (await usage_report(self._services, days)).rows

    async def check(self) -> list[dict[str, str]]:
        """Test every key, where that is free."""
        turns = asyncio.Semaphore(CHECKS_AT_ONCE)

        keys = self._pool.snapshot.keys

        async def one(label: str) -> dict[str, str]:
            provider, key = keys[label]
            async with turns:
                finding, reason = await self._catalog.check(provider, key)
            return {"key": label, "provider": provider.name, "finding": finding, "reason": reason}

        return list(await asyncio.gather(*map(one, keys)))
