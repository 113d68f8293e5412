"""What all edits to the configuration's files share. An edit is loaded from its file, like any other."""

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
    """Lets one edit happen at a time, and brings it into force before the reply."""

    def __init__(self, configuration: Configuration, peers: Peers) -> None:
        self.configuration, self._peers = configuration, peers
        self._turn = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Waits for other edits to end, and loads the files as they stand. A ConfigError within becomes a 409.

        If the caller leaves half way, the watcher takes up what was written.
        """
        try:
            async with self._turn:
                await self.reload("Nothing was changed, since the configuration cannot be loaded")
                yield
        except ConfigError as error:
            raise BadRequestError(str(error), status=409, code=error.code) from None

    async def reload(self, otherwise: str = "The file was edited, but cannot be loaded") -> None:
        await self.configuration.reload()
        if refused := self.configuration.refused:
            raise ConfigError(f"{otherwise}: {refused}")

    async def once_in_force(self, reply: Reply) -> Reply:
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
