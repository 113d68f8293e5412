"""Runs a private proxy inside the `rotator launch` process, for as long as the agent runs."""

import contextlib
import os
import secrets
import socket
import sys
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import TextIO

from pydantic import SecretStr

from proxy.cli.running import Endpoint, registered, root_at
from proxy.server import Proxy
from rotator import Settings
from rotator.config.load import state_folder

MAX_LOG_BYTES = 5 * 2**20  # a larger log is emptied at the next launch


def log_file() -> Path:
    return state_folder() / "launch.log"


@contextlib.asynccontextmanager
async def own_proxy(settings: Settings, env_file: str | None) -> AsyncIterator[Endpoint]:
    """Starts a proxy on a free port and yields its endpoint.

    The endpoint's key is valid only for this launch, and gives no access to the admin API.
    """
    key, admin_key = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
    listener = socket.create_server(("127.0.0.1", 0))
    fixed = {"proxy_api_key": SecretStr(key), "admin_key": SecretStr(admin_key), "clients": {}}
    proxy = Proxy(settings, secrets.token_hex(8), env_file, listener, fixed)
    async with proxy.listening(listener):
        with registered(listener, env_file, admin_key):
            yield Endpoint(root_at(listener), key)


@contextlib.contextmanager
def output_in_log() -> Iterator[list[TextIO]]:
    """Redirects this process's standard output and error to the launch log, and yields the original two streams.

    The file descriptors themselves are redirected, so the output of every library is caught.
    """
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
        if path.exists() and path.stat().st_size > MAX_LOG_BYTES:
            os.truncate(path, 0)
        return path.open("a")
    except OSError:
        return open(os.devnull, "w")
