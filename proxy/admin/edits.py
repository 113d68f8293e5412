"""The steps shared by the admin API's edits to the configuration files.

An edit is written to its file and then reloaded from there, just as if the user had made it by hand.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Any

from proxy.admin import space
from proxy.admin.peers import Peers
from proxy.admin.sources import Configuration
from rotator import BadRequestError, ConfigError

Reply = dict[str, Any]


class Edits:
    """Runs one edit at a time, and makes sure that it is applied before the reply is sent."""

    def __init__(self, configuration: Configuration, peers: Peers) -> None:
        self.configuration, self._peers = configuration, peers
        self._lock = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Takes the edit lock and reloads the current files. A ConfigError raised in the block becomes a 409.

        If the caller disconnects midway, the file watcher applies whatever was written.
        """
        try:
            async with self._lock:
                await self.reload("Nothing was changed, since the configuration cannot be loaded")
                yield
        except ConfigError as error:
            raise BadRequestError(str(error), status=409, code=error.code) from None

    async def reload(self, otherwise: str = "The file was edited, but cannot be loaded") -> None:
        """Reloads the files. If they are refused, raises a ConfigError whose message begins with `otherwise`."""
        await self.configuration.reload()
        if refused := self.configuration.refused:
            raise ConfigError(f"{otherwise}: {refused}")

    async def once_in_force(self, reply: Reply) -> Reply:
        """If a file was edited, waits for the other processes to load it. Returns the reply, with any notes added."""
        if reply["file"]:
            reply["notes"] += await self._peers.wait_for_files()
            if space.is_space():
                reply["notes"].append(space.FILES_ARE_LOST)
        return reply


@contextlib.contextmanager
def as_bad_request() -> Iterator[None]:
    """Turns a ConfigError into a 400, for checks of what the caller sent."""
    try:
        yield
    except ConfigError as error:
        raise BadRequestError(str(error)) from None
