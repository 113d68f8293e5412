"""Finding the proxies that this user has running, and asking them things."""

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

ANSWER_WITHIN = aiohttp.ClientTimeout(total=20, connect=3)  # seconds; a first list of models asks every provider
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Endpoint:
    """Where a proxy is, and the key to send it."""

    root: str
    key: str

    async def get(self, path: str) -> Any:
        """Raises RotatorError, with the proxy's status if it gave one."""
        headers = {"Authorization": f"Bearer {self.key}"}
        try:
            async with aiohttp.request("GET", self.root + path, headers=headers, timeout=ANSWER_WITHIN) as response:
                answer = await response.json()
                if response.ok:
                    return answer
                raise RotatorError(f"{self.root} says: {answer['error']['message']}", status=response.status)
        except (aiohttp.ContentTypeError, ValueError, KeyError, TypeError):
            raise RotatorError(f"The server at {self.root} is not this proxy.") from None
        except (aiohttp.ClientError, TimeoutError):
            raise RotatorError(f"No proxy answers at {self.root}.") from None


def root_of(url: str) -> str:
    """Of a base URL as the user typed it."""
    with contextlib.suppress(ValueError):
        parsed = URL(url.strip() if "://" in url else f"http://{url.strip()}")
        if parsed.scheme in ("http", "https") and parsed.host:
            return str(parsed).rstrip("/").removesuffix("/v1")
    raise ConfigError("--url must be a URL such as http://127.0.0.1:8000.")


def root_at(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return str(URL.build(scheme="http", host=_LOOPBACK.get(host, host), port=port))


@contextlib.contextmanager
def registered(listener: socket.socket, env_file: str | None) -> Iterator[None]:
    """Leave a note of this proxy. Its lock ends with the process, so a note left by a crash is known for one."""
    note = _folder() / f"{os.getpid()}.json"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # with nowhere to write, it is only not found
            note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.callback(_remove, note)
            stack.enter_context(_lock_of(note))
            note.write_bytes(orjson.dumps({"version": 1, "root": root_at(listener), "source": _source(env_file)}))
        yield


def running_roots(env_file: str | None) -> list[str]:
    """Those that read the same files first. Naming a key file rules out the others."""
    own, others = [], []
    for path in sorted(_folder().glob("*.json")):
        with contextlib.suppress(OSError, ValueError, KeyError):
            if not _is_held(path):
                _remove(path)
            elif (note := orjson.loads(path.read_bytes()))["source"] == _source(env_file):
                own.append(note["root"])
            elif not env_file:
                others.append(note["root"])
    return own + others


def _folder() -> Path:
    """Not `state_dir`: a cloned project can set that, and would then choose where PROXY_API_KEY is sent."""
    return state_folder() / "running"


def _source(env_file: str | None) -> str:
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
