"""One serving process: it listens, reloads the configuration when its files change, and drains on a signal."""

import asyncio
import gc
import logging
import multiprocessing
import signal
import socket
import sys
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from aiohttp import web

from proxy.admin.log import Log
from proxy.admin.monitor import Monitor
from proxy.app import App
from proxy.auth import Gate, is_loopback
from rotator import ConfigError, RotatingClient, Settings
from rotator.hosting import config_files, load_settings

T = TypeVar("T")

BACKLOG = 4096
_AT_START_ONLY = ("redis_url", "redis_timeout", "state_dir", "local_idle")


@dataclass
class Plan:
    listener: socket.socket
    env_file: str | None
    instance: str
    announce: bool = True


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    if sys.platform == "win32":
        return asyncio.run(main)
    import uvloop

    return uvloop.run(main)


def require_key(settings: Settings, listener: socket.socket) -> None:
    host = listener.getsockname()[0]
    if not settings.proxy_api_key and not is_loopback(host):
        raise ConfigError(f"Serving on {host} needs PROXY_API_KEY, or anyone could spend your keys.")


def http_server(app: App) -> web.Server:
    # A caller who leaves cancels the handler. Idle connections outlast a load balancer's, which are 600 s at most.
    return web.Server(app, handler_cancellation=True, access_log=None, keepalive_timeout=620)


async def serve(plan: Plan, settings: Settings) -> None:
    loop, stop, log = asyncio.get_running_loop(), asyncio.Event(), Log(settings.log_format)

    def on_signal(number: int, frame: object) -> None:
        if number == signal.SIGINT:
            signal.signal(number, signal.SIG_DFL)  # a second Ctrl-C does not wait for the drain
        if not loop.is_closed():
            loop.call_soon_threadsafe(stop.set)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    logging.getLogger().addHandler(log)
    # Its messages about malformed HTTP quote the request's lines, which may hold a key.
    logging.getLogger("aiohttp.server").disabled = True
    try:
        async with RotatingClient(settings=settings, instance=plan.instance) as client:
            monitor = Monitor(client, log)
            app = App(client, monitor)
            handler = http_server(app)
            server = await loop.create_server(handler, sock=plan.listener, backlog=BACKLOG)
            if plan.announce:
                _announce(client, plan.listener, log)
            # What start-up made lives for ever, and need not be looked at by each collection.
            gc.freeze()
            gc.set_threshold(20_000)
            chores = [
                asyncio.create_task(monitor.keep_reporting()),
                asyncio.create_task(_watch(plan, client, app, log, stop)),
            ]
            await stop.wait()

            server.close()
            app.draining = True
            deadline = loop.time() + client.settings.drain_timeout
            while app.active and loop.time() < deadline:
                await asyncio.sleep(0.05)
            for chore in chores:
                chore.cancel()
        # Closing the client has ended what was left with an error, which is now on its way out.
        handler.pre_shutdown()
        await handler.shutdown(1)
        monitor.flush()
    finally:
        log.close()


def _announce(client: RotatingClient, listener: socket.socket, log: Log) -> None:
    host, port = listener.getsockname()[:2]
    root = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    operations, settings = client.operations, client.settings
    counts = [
        f"{name} ({n} key{'s' * (n > 1)})" if n else f"{name} (no key)" for name, n in operations.providers().items()
    ]
    none = "none yet. Put a line such as GEMINI_API_KEY=... in keys.env in this folder; no restart is needed."
    auth = (
        "send PROXY_API_KEY or a client key"
        if settings.proxy_api_key or settings.clients
        else "none; this machine only"
    )
    lines = [
        f"Base URL   {root}/v1",
        f"Dashboard  {root}/",
        f"Providers  {', '.join(counts) or none}",
        f"State      {operations.store.place}",
        f"Auth       {auth}",
        *(f"Note       {notice}" for notice in operations.notices),
    ]
    if settings.log_format == "json":
        log.say("\n".join(lines))
    else:
        print("\n".join(lines), flush=True)


async def _watch(plan: Plan, client: RotatingClient, app: App, log: Log, stop: asyncio.Event) -> None:
    def stamps() -> list[tuple[int, int] | None]:
        found: list[tuple[int, int] | None] = []
        for path in config_files(plan.env_file):
            try:
                found.append((path.stat().st_mtime_ns, path.stat().st_size))
            except OSError:
                found.append(None)
        return found

    loaded = seen = await asyncio.to_thread(stamps)
    while True:
        await asyncio.sleep(0.4)
        if (parent := multiprocessing.parent_process()) and not parent.is_alive():
            stop.set()
        previous, seen = seen, await asyncio.to_thread(stamps)
        if seen == loaded or seen != previous:  # a file that is still changing may be half written
            continue
        loaded, before = seen, client.settings
        try:
            settings = await asyncio.to_thread(load_settings, plan.env_file)
            require_key(settings, plan.listener)
            await client.reconfigure(settings)
        except ConfigError as error:
            log.say(f"The old configuration stays: {error}", "warning")
            continue
        app.gate, log.style = Gate(settings), settings.log_format
        log.say(f"Configuration reloaded: {sum(client.operations.providers().values())} keys.")
        unapplied = [name for name in _AT_START_ONLY if getattr(settings, name) != getattr(before, name)]
        for notice in [*client.operations.notices, *(f"A new {name} takes a restart." for name in unapplied)]:
            log.say(notice, "warning")
