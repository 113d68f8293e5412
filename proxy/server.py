"""Runs one serving process: builds the proxy, listens on a socket, and drains on SIGINT or SIGTERM."""

import asyncio
import contextlib
import gc
import logging
import multiprocessing
import signal
import socket
import sys
from collections.abc import AsyncIterator, Coroutine, Mapping
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

from proxy.admin.activity import Activity
from proxy.admin.api import Admin
from proxy.admin.peers import Peers
from proxy.admin.state_copy import StateCopy
from proxy.app import App
from proxy.auth import KeyRing
from proxy.listener import Listener
from proxy.reload import Reloader
from proxy.routes import Routes
from proxy.telemetry.log import Log
from proxy.telemetry.metrics import Metrics
from proxy.telemetry.tracing import open_spans
from rotator import RotatingClient, Settings
from rotator.alerts.watch import Watch
from rotator.config.load import user_folder
from rotator.hosting import Supervisor
from rotator.transports.debug_log import DebugLog

T = TypeVar("T")

BACKLOG = 4096
SHUTDOWN_REPLY_SECONDS = 1.0  # time allowed for the error replies of a shutdown to reach their callers


@dataclass
class ServePlan:
    """The options that `rotator serve` passes to each serving process."""

    listener: socket.socket
    env_file: str | None
    instance: str
    debug: bool = False
    worker: int = 0  # the first prints the banner, and warns of unlisted alias targets
    # For a worker that replaces a dead one: the settings that the workers last applied, and whether keys are required.
    inherited: KeyRing | None = None
    reloads: Connection | None = None  # a pipe on which a worker sends its supervisor the settings that it applies


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine to completion on uvloop, or on asyncio's own loop on Windows."""
    if sys.platform == "win32":
        return asyncio.run(main)
    import uvloop

    return uvloop.run(main)


class Proxy:
    """Builds and owns the parts of one serving process. Use it with `async with`."""

    def __init__(
        self,
        settings: Settings,
        instance: str | None = None,
        env_file: str | None = None,
        listener: socket.socket | None = None,
        fixed: Mapping[str, Any] | None = None,
        inherited: KeyRing | None = None,
    ) -> None:
        """`fixed` holds settings that override the configuration files, at the start and at every reload.

        `inherited` is given to a worker that replaces a dead one. The worker opens its store with the start-up
        `settings`, like the others, and then applies the newer settings that `inherited` holds.
        """
        settings = settings.model_copy(update=fixed)
        self.log, self._metrics, self._activity = Log(settings.log_format), Metrics(), Activity()
        self._copy = StateCopy()
        observers = [self.log, self._metrics, self._activity, self._copy]
        self.client = RotatingClient(settings=settings, instance=instance, observers=observers)
        self.reloader = Reloader(self.client, self.log, env_file, listener, fixed)
        self.tasks = Supervisor()
        self._inherited = inherited

    async def __aenter__(self) -> Self:
        services = self._services = await self.client.open()
        operations = self.client.operations
        if self._inherited:
            await self.reloader.resume_from(self._inherited.settings)
        key_ring = self._inherited or KeyRing(self.client.settings)
        peers = self._peers = Peers(operations, self.reloader, self._activity)
        admin = Admin(services, self.client, self.reloader, key_ring, peers, self._metrics, self._copy)
        routes = Routes(self.client.batcher, admin)
        self._spans = open_spans()
        trace = self._spans.add if self._spans else None
        self.app = App(services, operations, key_ring, routes, self.client.instance, trace)
        self.handler = Listener(self.app)
        self.tasks.keep_running("close idle connections", self.handler.keep_closing_idle)
        self.tasks.keep_running("report", peers.keep_reporting)
        self.tasks.keep_running("metrics", partial(self._metrics.keep_refreshing, operations))
        if self.client.settings.state_repo:
            self.tasks.keep_running("state copy", partial(self._copy.keep_saving, services.store))
        watch = Watch(services, lambda: self.reloader.refused)
        self.tasks.keep_running("alerts", watch.keep_watching)
        return self

    @contextlib.asynccontextmanager
    async def listening(
        self, listener: socket.socket, *, debug: bool = False, is_worker: bool = False
    ) -> AsyncIterator[asyncio.Server]:
        """Starts the proxy and serves on the socket. Also handles the process's logging and reloads edited files."""
        logging.getLogger().addHandler(self.log)
        # aiohttp's messages about malformed HTTP quote the request's lines, which may hold a key.
        logging.getLogger("aiohttp.server").disabled = True
        with contextlib.closing(self.log):
            async with self:
                if debug:
                    debug_log = DebugLog(partial(self.log.say, level="debug"), lambda: self.client.settings)
                    (await self.client.open()).transports.connections.debug_log = debug_log
                if is_worker:
                    # The others may be serving already. They wait for this one to load any edit that follows its
                    # first report, and the reload brings the earlier ones.
                    await self._peers.publish()
                    await self.reloader.reload()
                server = await asyncio.get_running_loop().create_server(self.handler, sock=listener, backlog=BACKLOG)
                self.tasks.keep_running("reload", self.reloader.keep_watching)
                with contextlib.closing(server):
                    yield server

    async def drain(self) -> None:
        """Marks the proxy as draining, and waits up to `drain_timeout` for open requests to finish."""
        self.app.draining = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self.client.settings.drain_timeout):
                if self.handler.active:  # save the state now: the host may kill the process before they finish
                    await self._copy.catch_up(self._services.store)
                while self.handler.active:
                    await asyncio.sleep(0.05)

    async def __aexit__(self, *exc_info: object) -> None:
        await self.tasks.aclose()
        self._services.observers.flush()
        await self._peers.publish()  # so that the charts still show this process's last requests
        await self.client.aclose()
        # Closing the client failed the remaining requests. Give their error replies time to be sent.
        self.handler.pre_shutdown()
        await self.handler.shutdown(SHUTDOWN_REPLY_SECONDS)
        self._services.observers.flush()  # so that those requests are logged
        await self._copy.catch_up(self._services.store)
        if self._spans:
            await self._spans.aclose()


async def serve(plan: ServePlan, settings: Settings) -> None:
    """Serves until a signal arrives or the parent process dies, and then drains."""
    stop = _stop_on_signal()
    proxy = Proxy(settings, plan.instance, plan.env_file, plan.listener, inherited=plan.inherited)
    if plan.reloads:
        proxy.reloader.on_applied = partial(_tell_supervisor, plan.reloads)
    async with proxy.listening(plan.listener, debug=plan.debug, is_worker=bool(plan.reloads)) as server:
        if plan.worker == 0 and not plan.inherited:
            _announce(proxy.client, plan, proxy.log)
        # Objects made at start-up are never freed, so the garbage collector need not scan them.
        gc.freeze()
        gc.set_threshold(20_000)
        proxy.tasks.keep_running("watch the parent", partial(_stop_with_parent, stop))
        check_targets = partial(proxy.reloader.keep_checking_targets, warn=plan.worker == 0)
        proxy.tasks.keep_running("look for the aliases' targets", check_targets)
        await stop.wait()
        server.close()
        await proxy.drain()


async def _tell_supervisor(reloads: Connection, settings: Settings) -> None:
    with contextlib.suppress(BrokenPipeError):  # the supervisor is stopping, and will replace no more workers
        await asyncio.to_thread(reloads.send, settings)


def _stop_on_signal() -> asyncio.Event:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def on_signal(number: int, frame: object) -> None:
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)  # a second Ctrl-C does not wait for the drain
        if not loop.is_closed():
            loop.call_soon_threadsafe(stop.set)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    return stop


async def _stop_with_parent(stop: asyncio.Event) -> None:
    """Sets `stop` when the parent process dies, so that a worker does not outlive its supervisor."""
    if parent := multiprocessing.parent_process():
        while parent.is_alive():
            await asyncio.sleep(0.4)
        stop.set()


def _announce(client: RotatingClient, plan: ServePlan, log: Log) -> None:
    """Prints the start-up banner, or logs it if the log format is JSON."""
    host, port = plan.listener.getsockname()[:2]
    root = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    operations, settings = client.operations, client.settings
    counts = [f"{name} ({_keys(count)})" for name, count in operations.providers().items()]
    none = "none yet. Add keys on the dashboard, run `rotator keys add gemini`, or put GEMINI_API_KEY=... in keys.env."
    no_files = f"none in this folder or in {user_folder()}"
    auth = (
        "send PROXY_API_KEY or a client key"
        if settings.proxy_api_key or settings.clients
        else "none; this machine only"
    )
    lines = [
        f"Base URL   {root}/v1",
        f"Dashboard  {root}/",
        f"Providers  {', '.join(counts) or none}",
        f"Files      {', '.join(str(path.absolute()) for path in settings.files) or no_files}",
        f"State      {operations.store.place}",
        f"Auth       {auth}",
        *(f"Note       {notice}" for notice in operations.notices),
    ]
    if plan.debug:
        lines.insert(0, "Debug      on: this log shows every prompt and reply, with keys redacted. Keep it private.")
    # A note can quote an untrusted project's configuration, so control characters are removed.
    lines = ["".join(filter(str.isprintable, line)) for line in lines]
    if settings.log_format == "json":
        log.say("\n".join(lines))
    else:
        print("\n".join(lines), flush=True)


def _keys(count: int) -> str:
    return {0: "no key", 1: "1 key"}.get(count, f"{count} keys")
