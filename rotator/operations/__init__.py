"""Implements what an operator can see and do. The admin API and the command line are built on this."""

import asyncio
from collections import Counter
from typing import Any

from yarl import URL

from rotator.catalog.key_check import KeyCheckResult
from rotator.errors import BadRequestError
from rotator.failures.rules import Kind
from rotator.model.key import Key
from rotator.operations.aliases import alias_report
from rotator.operations.checks import ask_providers, with_known_state
from rotator.operations.clients import Clients
from rotator.operations.quotas import quota_report
from rotator.operations.sharing import is_shared, notes_on_reach
from rotator.operations.survey import KeyQuery, Survey
from rotator.operations.usage import usage_report
from rotator.pipeline.services import Services
from rotator.pool.health.cooldowns import ALL_MODELS, Cause
from rotator.pool.health.key_health import Event
from rotator.pool.status import STATES, Row
from rotator.routing.provider import Provider

MAX_DETAIL_LENGTH = 300
SWITCHES = ("pause", "resume", "reset")
_NOTED = (Kind.BAD_KEY, Kind.NO_CREDIT, Kind.UNREACHABLE)  # the failures of a check that are recorded on the key


class Operations:
    """Reports on the running pool, and pauses, resumes, resets and checks its keys."""

    def __init__(self, services: Services) -> None:
        self._pool, self._http, self.store = services.pool, services.transports.http, services.store
        self._services = services
        self.survey, self.clients = Survey(services), Clients(services)

    @property
    def waiting(self) -> int:
        return self._pool.waiting

    @property
    def in_flight(self) -> int:
        return self._pool.state.in_flight.total()

    @property
    def notices(self) -> list[str]:
        return self._pool.snapshot.notices

    @property
    def is_shared(self) -> bool:
        return is_shared(self.store)

    @property
    def process_id(self) -> str:
        return self._pool.state.process_id

    def now(self) -> float:
        return self._pool.state.now()

    def providers(self) -> dict[str, int]:
        """Returns how many keys each provider has."""
        return {
            provider.name: sum(bool(key.secret) for key in provider.keys) for provider in self._pool.snapshot.remote
        }

    async def key_states(self) -> Counter[tuple[str, str]]:
        """Returns how many keys each provider has in each state."""
        providers = (await self.survey.find(KeyQuery(limit=0)))["providers"]
        return Counter({(row["name"], state): row["counts"][state] for row in providers for state in STATES})

    def keys(self, start: int = 0, limit: int = 200) -> tuple[list[Row], int]:
        """Returns a page of keys as this process knows them, and the total number of keys."""
        keys = list(self._pool.snapshot.keys.values())
        return self.survey.describe(keys[start : start + limit]), len(keys)

    def all_keys(self) -> list[Key]:
        return [key for _, key in self._pool.snapshot.keys.values()]

    def labels(self) -> dict[str, list[str]]:
        """Returns the labels of each provider's keys."""
        return {provider.name: [key.label for key in provider.keys] for provider in self._pool.snapshot.remote}

    def custom_hosts(self) -> dict[str, str]:
        """Returns the host of each provider that is not reached at its usual address."""
        moved = [provider for provider in self._pool.snapshot.remote if provider.base != provider.profile.base]
        return {provider.name: URL(provider.base).host_port_subcomponent or "" for provider in moved}

    def key(self, label: str) -> tuple[Provider, Key]:
        if entry := self._pool.snapshot.keys.get(label):
            return entry
        raise BadRequestError("No key has this label.", status=404, code="no_such_key")

    async def act(self, label: str, action: str) -> Row:
        """Pauses, resumes, resets or checks a key, and returns the result once the store has been updated.

        The result's `notes` say what the action did not achieve.
        """
        if action not in (*SWITCHES, "check"):
            raise BadRequestError("No such action. The actions are pause, resume, reset and check.", status=404)
        provider, key = self.key(label)
        await self.store.flush()
        if action == "check":
            return (await self.check_and_record([label]))[0]
        self.switch(label, action)
        await self.store.flush()
        notes, [row] = notes_on_reach(self.store), await self.survey.look_at([(provider, key)])
        if action == "reset" and any(part["reason"] for part in [row, *row["models"]]):
            notes.append("It is still held: counts against declared limits stay, and so do calls in flight.")
        return row | {"notes": notes}

    def switch(self, label: str, action: str) -> None:
        """Pauses or resumes a key, or resets its cooldowns and learned limits, on every replica."""
        health, (_, key) = self._pool.state.health, self.key(label)
        paused = action == "pause" or (action == "reset" and health.is_paused(key))
        health.switch(key, paused=paused, reset=action == "reset")

    async def usage(self, days: int) -> list[dict[str, Any]]:
        """Returns totals by client and model over the last `days` UTC days, today included."""
        return await asyncio.to_thread((await usage_report(self._services, days)).served)

    async def quotas(self) -> list[Row]:
        """Returns what is left today of each model in use."""
        return await quota_report(self._services)

    async def aliases(self) -> list[Row]:
        """Returns what each alias stands for now."""
        return await alias_report(self._services)

    async def check(self) -> list[dict[str, str]]:
        """Checks every key with its provider, and returns the findings. It is free, and changes no key's state."""
        entries = list(self._pool.snapshot.keys.values())
        findings, states = await ask_providers(self._http, entries), await self.survey.look_at(entries)
        return [_finding_row(found, state) for found, state in zip(findings, states, strict=True)]

    async def check_and_record(self, labels: list[str]) -> list[Row]:
        """Checks keys, and records what their providers said.

        A key that is not allowed to list models may still serve chat, so a failure is recorded but starts no cooldown.
        """
        entries = [self.key(label) for label in labels]
        findings = await ask_providers(self._http, entries)
        for (_, key), found in zip(entries, findings, strict=True):
            self._record(key, found)
        return list(map(_recorded_row, findings, await self.survey.look_at(entries)))

    def _record(self, key: Key, found: KeyCheckResult) -> None:
        health = self._pool.state.health
        if found.kind in _NOTED:
            health.cool(key, ALL_MODELS, Cause(found.kind, found.reason[:MAX_DETAIL_LENGTH], seconds=0))
        disproved = {Kind.BAD_KEY} if found.name == "works" else set()
        disproved |= {Kind.UNREACHABLE} - {found.kind}
        health.lift([one for one in health.of(key) if one.kind in disproved], Event.ANSWERED, self.now())


def _recorded_row(found: KeyCheckResult, state: Row) -> Row:
    still_aside = found.name == "works" and state["state"] == "set_aside"
    notes = ["It stays set aside until its cooldown ends, or it is reset."] if still_aside else []
    return {**_finding_row(found, state), "state": state["state"], "notes": notes}


def _finding_row(found: KeyCheckResult, state: Row) -> dict[str, str]:
    finding, reason, *_ = with_known_state(found, state)
    return {"key": state["label"], "provider": state["provider"], "finding": finding, "reason": reason}
