"""`rotator serve`: binds the socket, and runs the proxy in one process or several."""

import argparse
import contextlib
import logging
import os
import secrets
import socket
import sys

from proxy.auth import require_key
from proxy.cli.running import registered
from proxy.server import BACKLOG, ServePlan, run_loop, serve
from proxy.workers import supervise
from rotator import ConfigError, RotatingClient, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="beyond loopback, PROXY_API_KEY must be set (%(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one (%(default)s)")
    parser.add_argument("--workers", type=int, default=1, help="processes, which share one store (%(default)s)")
    parser.add_argument("--debug", action="store_true", help="log what is sent to providers and what comes back")


def run(args: argparse.Namespace) -> int:
    if not 1 <= args.workers <= 256:
        raise ConfigError("--workers must be from 1 to 256.")
    if args.workers > 1 and sys.platform == "win32":
        raise ConfigError(
            "On Windows, processes cannot share a port. In place of --workers, run `rotator serve` on several ports: "
            "they share their limits and usage."
        )
    if args.workers > 1:
        run_loop(_check_for_workers(args.settings))
    _allow_many_sockets()
    plan = ServePlan(_bind(args), args.env_file, secrets.token_hex(8), args.debug)
    with registered(plan.listener, args.env_file):
        if args.workers == 1:
            run_loop(serve(plan, args.settings))
        else:
            supervise(plan, args.settings, args.workers)
    return 0


async def _check_for_workers(settings: Settings) -> None:
    """Raises ConfigError for a bad setting or an unusable store, so that it is reported once and not by each worker."""
    client = RotatingClient(settings=settings)
    if settings.redis_url:
        return  # Redis may come up later, and /health says so until it does
    logging.disable(logging.WARNING)  # the store would warn that it continues in memory, which is untrue here
    try:
        async with client:
            store = client.operations.store
            if store.kind == "memory":
                raise ConfigError(
                    f"--workers needs a store, or each worker would spend every quota on its own: {store.problem}. "
                    "Set ROTATOR_STATE_DIR to a folder that can be written, or set REDIS_URL."
                )
    finally:
        logging.disable(logging.NOTSET)


def _bind(args: argparse.Namespace) -> socket.socket:
    try:
        listener = socket.socket(socket.AF_INET6 if ":" in args.host else socket.AF_INET)
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((args.host, args.port))
        require_key(args.settings, listener)
        listener.listen(BACKLOG)
    except (OSError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(
            f"Cannot listen on {args.host}:{args.port} ({cause}). Try another --port or --host."
        ) from None
    return listener


def _allow_many_sockets() -> None:
    """Raises the soft limit on open files. Each stream takes two sockets, and the default is often 1,024 or less."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
