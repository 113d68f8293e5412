"""Lets commands inspect the pool through its store when no proxy is running."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator

from rotator import ConfigError, RotatingClient, Settings
from rotator.store.sqlite import FILE_NAME

NO_KEYS = "No keys are configured. Add one with `rotator keys add PROVIDER`."


@contextlib.asynccontextmanager
async def client_on_the_store(settings: Settings) -> AsyncIterator[RotatingClient]:
    """Yields an open client that uses the store if one exists, and never creates one.

    Raises ConfigError if no provider is configured.
    """
    folder = settings.state_dir
    has_file = folder is not None and await asyncio.to_thread(os.path.exists, folder / FILE_NAME)
    if not (has_file or settings.redis_url):
        settings = settings.model_copy(update={"state_dir": None})
    client = RotatingClient(settings=settings)
    try:
        await client.open()
        if not client.operations.providers():
            raise ConfigError(" ".join([*client.operations.notices, NO_KEYS]))
        yield client
    finally:
        await client.aclose()
