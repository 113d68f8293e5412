"""A proxy inside the launching process, which lasts as long as the agent."""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
import sys
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import TextIO

from proxy.cli.running import Endpoint, root_at
from proxy.server import Proxy
from rotator.config.load import load_settings, state_folder

LONGEST_LOG = 5 * 2**20  # bytes, above which the next launch begins it afresh


def log_file() -> Path:
    return state_folder() / "launch.log"


@contextlib.asynccontextmanager
async def own_proxy(env_file: str | None) -> AsyncIterator[Endpoint]:
    """On a free port, with a key that is good for this launch alone."""
    key = os.environ["PROXY_API_KEY"] = secrets.token_urlsafe(24)  # a reload reads it from there
    listener = socket.create_server(("127.0.0.1", 0))
    proxy = Proxy(load_settings(env_file), secrets.token_hex(8), env_file, listener)
    logging.getLogger().addHandler(proxy.log)
    logging.getLogger("aiohttp.server").disabled = True
    with contextlib.closing(proxy.log):
        async with proxy:
            server = await asyncio.get_running_loop().create_server(proxy.handler, sock=listener)
            proxy.tasks.keep_running("reload", proxy.reloader.keep_watching)
            with contextlib.closing(server):
                yield Endpoint(root_at(listener), key)


@contextlib.contextmanager
def output_in_log() -> Iterator[list[TextIO]]:
    """Gives the real standard output and error. Meanwhile all that this process writes, in any library, is logged."""
    with contextlib.ExitStack() as stack:
        log, screen = stack.enter_context(_open_log()), []
        for stream in (sys.stdout, sys.stderr):
            real = stack.enter_context(open(os.dup(stream.fileno()), "w", buffering=1, errors="replace"))
            stack.callback(os.dup2, real.fileno(), stream.fileno())
            stack.callback(stream.flush)
            os.dup2(log.fileno(), stream.fileno())
            screen.append(real)
        yield list(screen)


def _open_log() -> TextIO:
    path = log_file()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if path.exists() and path.stat().st_size > LONGEST_LOG:
            os.truncate(path, 0)
        return path.open("a")
    except OSError:
        return open(os.devnull, "w")
