"""Builds, starts and closes a client's services."""

import asyncio
import atexit
import concurrent.futures
from collections.abc import Sequence
from concurrent.futures import Future
from weakref import WeakSet

from rotator.clock import Clock
from rotator.config.settings import Settings
from rotator.errors import shutting_down
from rotator.library.batcher import EmbeddingBatcher
from rotator.library.chunks import Feed
from rotator.library.loop_thread import LoopThread
from rotator.operations import Operations
from rotator.pipeline.observers import Observer
from rotator.pipeline.services import Services
from rotator.pool.pool import Pool
from rotator.pool.state import State
from rotator.routing.snapshot import Snapshot
from rotator.transports.registry import Transports

MAX_EXIT_SECONDS = 15  # how long an exiting process waits for its clients to close

_running: "set[Engine]" = set()


class Engine:
    """The services and state behind a RotatingClient. Its coroutines run on its loop thread.

    It holds no reference to the client, so that the client can be garbage collected, which closes the engine.
    """

    operations: Operations

    def __init__(self, settings: Settings, instance: str, observers: Sequence[Observer]) -> None:
        self.loop_thread = LoopThread()
        self.batcher = EmbeddingBatcher(self)
        self.snapshot = Snapshot(settings)
        self.feeds: WeakSet[Feed] = WeakSet()  # the streams that users hold
        self._instance, self._observers = instance, observers
        self._opening: asyncio.Task[Services] | None = None

    async def open(self) -> Services:
        """Returns the services, and starts them on the first call."""
        if self.loop_thread.closed:
            raise shutting_down()
        self._opening = self._opening or asyncio.create_task(self._start())
        return await asyncio.shield(self._opening)

    async def reconfigure(self, settings: Settings) -> None:
        services = await self.open()
        self.snapshot = await asyncio.to_thread(Snapshot, settings)
        services.pool.configure(self.snapshot)
        services.transports.connections.configure(settings)
        services.catalog.on_reload()

    def close(self) -> "Future[None]":
        """Begin to close, from any thread."""
        closing = self.loop_thread.close(self._stop)
        closing.add_done_callback(lambda closing: _running.discard(self))
        return closing

    async def _start(self) -> Services:
        _running.add(self)
        pool = Pool(State(Clock()), self.snapshot)
        services = Services(pool, Transports(self.snapshot.settings, self._instance), self._observers)
        self.operations = Operations(services)
        await services.start()
        return services

    async def _stop(self) -> None:
        if self._opening:
            services = await self._opening
            for feed in list(self.feeds):
                feed.close()  # which counts its usage
            await self.batcher.aclose()
            await services.aclose()


@atexit.register
def _close_all() -> None:
    """Saves the usage and the vectors of the clients that a program has left open."""
    concurrent.futures.wait([engine.close() for engine in list(_running)], MAX_EXIT_SECONDS)
