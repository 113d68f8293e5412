"""State without Redis: one small file, or just memory. Processes that share the file add to it in turn."""

import asyncio
import logging
import os
from pathlib import Path
from typing import Annotated

from filelock import FileLock
from pydantic import BaseModel, Field

from rotator.clock import Clock
from rotator.limits.windows import is_daily
from rotator.pool.journal import MOST_USAGE_ROWS, Changes, Fact
from rotator.pool.state import State
from rotator.store.base import FORMAT_VERSION, USAGE_DAYS, Store, UsageRows, add_usage

log = logging.getLogger("rotator")

SHORTEST_KEPT = 5  # seconds; a shorter cooldown is over by the time of a restart

_ClientAndModel = Annotated[str, Field(pattern=r"\|")]
_Counts = Annotated[list[int], Field(min_length=4, max_length=4)]


class _Version(BaseModel):
    version: int


class Document(_Version):
    facts: dict[str, Fact] = {}
    daily: dict[str, tuple[int, int]] = {}  # window: expiry, amount
    usage: dict[int, dict[_ClientAndModel, _Counts]] = {}  # by day

    def merge(self, changes: Changes, now: float) -> None:
        for name in changes.dropped:
            self.facts.pop(name, None)
        for name, fact in changes.facts.items():
            if name not in self.facts or self.facts[name]["rank"] < fact["rank"]:
                self.facts[name] = fact
        for (window, expiry), amount in changes.spent.items():
            old_expiry, old = self.daily.get(window, (0, 0))
            if expiry >= old_expiry:
                self.daily[window] = expiry, amount + (old if expiry == old_expiry else 0)
        for (day, client, model), counts in changes.usage.items():
            rows, name = self.usage.setdefault(day, {}), f"{client}|{model}"
            add_usage(rows, name if name in rows or len(rows) < MOST_USAGE_ROWS else f"{client}|other", counts)
        self.facts = {name: fact for name, fact in self.facts.items() if fact["expires"] > now}
        self.daily = {window: count for window, count in self.daily.items() if count[0] > now}
        self.usage = {day: rows for day, rows in self.usage.items() if day > now // 86400 - USAGE_DAYS}


class FileStore(Store):
    def __init__(self, state: State, folder: Path | None) -> None:
        super().__init__(state)
        self._path = folder / "state.json" if folder else None
        self.kind, self.place = ("file", str(self._path)) if folder else ("memory", "memory")
        self._document = Document(version=FORMAT_VERSION)
        self._unsaved = False  # the file is behind, so memory is the truth
        self._saving = asyncio.Lock()
        self._closing = False

    async def start(self) -> None:
        await self._save(first=True)
        self._task = asyncio.create_task(self._keep_saving())

    async def aclose(self) -> None:
        self._closing = True
        self._urgent.set()
        await self._task

    async def usage(self, days: range) -> UsageRows:
        await self._save()
        rows: UsageRows = {}
        async with self._saving:
            for day in days:
                for name, counts in self._document.usage.get(day, {}).items():
                    add_usage(rows, tuple(name.split("|", 1)), counts)
        return rows

    async def _keep_saving(self) -> None:
        while not self._closing:
            await self._pause(5)
            await self._save()
            if not self._closing:
                await asyncio.sleep(0.05)
        await self._save()

    async def _save(self, *, first: bool = False) -> None:
        async with self._saving:
            changes, now = self._state.journal.take(), self._state.now()
            changes.facts = {n: fact for n, fact in changes.facts.items() if fact["expires"] > now + SHORTEST_KEPT}
            changes.spent = {name: amount for name, amount in changes.spent.items() if is_daily(name[0])}
            changes.owners = {}
            if not (changes or first):
                return
            if self._path is None:
                self._document.merge(changes, now)
                return
            for fact in await asyncio.to_thread(self._rewrite, self._path, changes, now):
                self._state.apply(fact)
            for window, (expiry, amount) in self._document.daily.items():
                self._state.windows.raise_to(window, expiry, amount)

    def _rewrite(self, path: Path, changes: Changes, now: float) -> list[Fact]:
        """Add the changes to the file, and return the facts that others had put there."""
        known, merged = self._document.facts, False
        try:
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with FileLock(path.with_suffix(".lock"), timeout=2):
                if not self._unsaved and path.exists():
                    self._document = self._read(path)
                self._document.merge(changes, now)
                merged = True
                if changes and self._path:
                    with open(path.with_suffix(".new"), "wb") as new:
                        new.write(self._document.model_dump_json().encode())
                        new.flush()
                        os.fsync(new.fileno())
                    path.with_suffix(".new").replace(path)
            self._unsaved = False
        except OSError as error:
            if not self._unsaved:
                log.warning("Cannot write %s (%s). State will not outlive a restart.", path, error.strerror or error)
            self._unsaved = True
            if not merged:
                self._document.merge(changes, now)
        return [fact for name, fact in self._document.facts.items() if known.get(name) != fact]

    def _read(self, path: Path) -> Document:
        content = path.read_bytes()
        try:
            if _Version.model_validate_json(content).version > FORMAT_VERSION:
                log.warning("%s is from a later release. It is left alone, and state is kept in memory.", path)
                self._path = None
                return self._document
            document = Document.model_validate_json(content)
            # Tried on a scratch state first, so that a damaged file changes nothing.
            scratch = State(Clock())
            for name in document.facts.keys() - self._document.facts.keys():
                scratch.apply(document.facts[name])
                float(document.facts[name]["expires"])
            return document
        except (ValueError, KeyError, TypeError, AttributeError):
            log.warning("%s is damaged. It is kept as state.damaged, and a new one is begun.", path)
            path.replace(path.with_suffix(".damaged"))
            return self._document
