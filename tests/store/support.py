"""What the store's tests share."""

import asyncio
import contextlib
import time

from rotator import Settings
from rotator.clock import Clock
from rotator.limits.declared import limits_of
from rotator.limits.windows import CallSize
from rotator.pool.pool import Pool
from rotator.pool.state import State
from rotator.replication.replicator import Replicator
from rotator.routing.snapshot import Snapshot
from tests.harness import REDIS_TIMEOUT, until


def health_becomes(proxy, status):
    async def check():
        return (await proxy.get("/health")).json == {"status": status}

    return until(check)


def sees(proxy, **states):
    """By the proxy's own state, since asking its admin API would make it look for news."""

    def check():
        keys, _ = proxy.client.operations.keys()
        return states.items() <= {key["label"].partition("-")[2]: key["state"] for key in keys}.items()

    return until(check)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname in ("WARNING", "ERROR")]


async def requests_counted(proxy):
    """As /admin/usage has it, without the wait for the price table."""
    proxy.services.observers.flush()
    today = int(proxy.client.operations.now() // 86400)
    rows = await proxy.client.operations.store.usage(range(today - 1, today + 1))
    return sum(totals.requests for _, totals in rows)


class Process:
    """A pool's state and its Replicator, with a system clock that can be set `wrong_by` some seconds."""

    def __init__(self, wrong_by=0, redis_timeout=REDIS_TIMEOUT, **settings):
        self.wrong_by, settings = wrong_by, Settings(redis_timeout=redis_timeout, **settings)
        self.state = State(Clock(lambda: time.time() + self.wrong_by))
        self.pool = Pool(self.state, Snapshot(settings))
        self.sync = Replicator(self.state, lambda: settings)

    async def start(self, stack):
        stack.push_async_callback(self.sync.aclose)
        await self.sync.start()
        return self

    def debit(self, model="m", tokens=1, **amounts):
        return self.state.windows.debit(limits_of("key", model, amounts, "UTC"), CallSize(1, tokens), self.state.now())

    async def spend(self, **amounts):
        return await self.sync.reserve(self.debit(**amounts))


class Wire:
    """A TCP relay to a port on loopback. It can delay each direction, and lose the replies."""

    def __init__(self, port, delay=0):
        self.port, self.delay, self.loses_replies, self.lost = port, delay, False, 0
        self._tasks = set()

    async def start(self, stack):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.url = f"redis://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        stack.push_async_callback(self._stop)
        return self

    async def _stop(self):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _accept(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port)
        self._tasks.add(asyncio.create_task(self._carry(reader, far_writer, replies=False)))
        self._tasks.add(asyncio.create_task(self._carry(far_reader, writer, replies=True)))

    async def _carry(self, reader, writer, replies):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(2**20):
                await asyncio.sleep(self.delay)
                if replies and self.loses_replies:
                    self.lost += 1
                else:
                    writer.write(data)
