"""Registers and finds the proxies that this user has running, and sends requests to them."""

import argparse
import contextlib
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import orjson
from filelock import FileLock, Timeout
from yarl import URL

from rotator import ConfigError, RotatorError
from rotator.config.load import state_folder
from rotator.transports.network import new_session

ANSWER_WITHIN = aiohttp.ClientTimeout(total=20, connect=3)  # seconds; the first model list queries every provider
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Endpoint:
    """Where a proxy is, and the key to send it."""

    root: str
    key: str

    async def get(self, path: str) -> Any:
        """Returns the JSON reply to a GET. Raises RotatorError, with the proxy's status if it gave one."""
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        try:
            async with (
                new_session(URL(self.root), headers=headers, timeout=ANSWER_WITHIN) as session,
                session.get(self.root + path, allow_redirects=False) as response,
            ):
                answer = await response.json()
                if response.ok:
                    return answer
                raise RotatorError(f"{self.root} says: {answer['error']['message']}", status=response.status)
        except (aiohttp.ContentTypeError, ValueError, KeyError, TypeError):
            raise RotatorError(f"The server at {self.root} is not this proxy.") from None
        except (aiohttp.ClientError, TimeoutError):
            raise RotatorError(f"No proxy answers at {self.root}.") from None


async def ask_admin(args: argparse.Namespace, path: str) -> tuple[Endpoint, Any] | None:
    """GETs an admin path from the first proxy that answers it, and returns that proxy and its reply.

    Returns None if no proxy is running. If every proxy fails, raises the first error.
    """
    secret = args.settings.admin_key or args.settings.proxy_api_key
    key, errors = secret.get_secret_value() if secret else "", []
    proxies = [Endpoint(root_of(args.url), key)] if args.url else running_proxies(args.env_file, key, of_agents=True)
    for proxy in proxies:
        try:
            return proxy, await proxy.get(path)
        except RotatorError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return None


def root_of(url: str) -> str:
    """Returns the root of a URL that the user typed, with a scheme and without `/v1`. Raises ConfigError."""
    with contextlib.suppress(ValueError):
        parsed = URL(url.strip() if "://" in url else f"http://{url.strip()}")
        if parsed.scheme in ("http", "https") and parsed.host:
            return str(parsed).rstrip("/").removesuffix("/v1")
    raise ConfigError("--url must be a URL such as http://127.0.0.1:8000.")


def root_at(listener: socket.socket) -> str:
    """Returns the URL at which this machine can reach the listening socket."""
    host, port = listener.getsockname()[:2]
    return str(URL.build(scheme="http", host=_LOOPBACK.get(host, host), port=port))


@contextlib.contextmanager
def registered(listener: socket.socket, env_file: str | None, admin_key: str | None = None) -> Iterator[None]:
    """Records this proxy in a file for the duration of the block, so that other commands can find it.

    The process holds a lock on the record, so an unlocked record is known to be left over from a crash. A proxy that
    serves one agent includes its `admin_key`, which is in none of the user's files.
    """
    path = _folder() / f"{os.getpid()}.json"
    note = {"version": 1, "root": root_at(listener), "source": _source(env_file), "admin_key": admin_key}
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # if this fails, the proxy still runs but cannot be found
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.callback(_remove, path)
            stack.enter_context(_lock_of(path))
            path.touch(mode=0o600)
            path.write_bytes(orjson.dumps(note))
        yield


def running_proxies(env_file: str | None, key: str, *, of_agents: bool = False) -> list[Endpoint]:
    """Returns the running proxies, starting with those that read the same files as this command.

    If `env_file` is given, proxies that read other files are left out. A proxy that serves one agent ends with that
    agent, so it is included only with `of_agents`, and comes last.
    """
    found = []
    for path in sorted(_folder().glob("*.json")):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if not _is_held(path):
                _remove(path)
                continue
            note = orjson.loads(path.read_bytes())
            is_foreign, admin_key = note["source"] != _source(env_file), note["admin_key"]
            if not (is_foreign and env_file) and (of_agents or not admin_key):
                found.append((bool(admin_key), is_foreign, Endpoint(note["root"], admin_key or key)))
    return [proxy for *_, proxy in sorted(found, key=lambda entry: entry[:2])]


def _folder() -> Path:
    """Returns the folder that holds the records of running proxies.

    It ignores `state_dir`. An untrusted project can set that, and could then choose where PROXY_API_KEY is sent.
    """
    return state_folder() / "running"


def _source(env_file: str | None) -> str:
    """Identifies the files that a proxy reads: its --env-file, or else its working folder."""
    return Path(env_file or ".").resolve().as_uri()


def _lock_of(note: Path) -> FileLock:
    return FileLock(note.with_suffix(".lock"), blocking=False)


def _is_held(note: Path) -> bool:
    try:
        with _lock_of(note):
            return False
    except Timeout:
        return True


def _remove(note: Path) -> None:
    with contextlib.suppress(OSError):
        note.unlink(missing_ok=True)
        note.with_suffix(".lock").unlink(missing_ok=True)
