"""Decides when the state is saved to ROTATOR_STATE_REPO: every few minutes, after a change, and at shutdown."""

import asyncio
import logging

from rotator.hosting import Ended, Observer
from rotator.replication.replicator import Replicator
from rotator.store.base import StoreError

log = logging.getLogger("rotator")

SAVE_EVERY = 180  # seconds


class StateCopy(Observer):
    """Saves the state to its dataset, if it has one, and notes whether there has been traffic since the last save."""

    def __init__(self) -> None:
        self._is_behind = False
        self.problem: str | None = None  # why the last save failed

    def observe(self, ended: Ended) -> None:
        self._is_behind = True

    async def keep_saving(self, store: Replicator) -> None:
        while True:
            await asyncio.sleep(SAVE_EVERY)
            await self.catch_up(store)

    async def catch_up(self, store: Replicator) -> None:
        """Saves the state if there has been traffic since the last save, or that save failed."""
        if self._is_behind:
            await self.save(store)

    async def save(self, store: Replicator) -> list[str]:
        """Saves the state now. On failure it returns a note, and the next periodic save tries again."""
        self._is_behind = False
        try:
            await store.save_copy()
        except StoreError as error:
            self._is_behind, self.problem = True, f"The state was not saved to ROTATOR_STATE_REPO: {error}."
            log.warning(self.problem)
            return [self.problem]
        except asyncio.CancelledError:
            self._is_behind = True
            raise
        self.problem = None
        return []
