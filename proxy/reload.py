"""Watches the configuration files, and applies edits to the running proxy."""

import asyncio
import hashlib
import socket
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from proxy.auth import require_key
from proxy.telemetry.log import Log
from rotator import ConfigError, RotatingClient, Settings
from rotator.config.sources import is_toml
from rotator.hosting import config_files, key_files, load_settings

LOOK_EVERY = 0.4  # seconds
_AT_START_ONLY = ("redis_url", "redis_timeout", "state_dir", "state_repo", "local_idle")


class Reloader:
    """Reloads the configuration when its files change. An edit is applied whole, or refused with a reason."""

    def __init__(
        self,
        client: RotatingClient,
        log: Log,
        env_file: str | None,
        listener: socket.socket | None,
        fixed: Mapping[str, Any] | None = None,
    ) -> None:
        self._client, self._log, self._env_file, self._listener = client, log, env_file, listener
        self._at_start, self._fixed = client.settings, fixed
        self._unlisted: list[str] = []  # notes on alias targets that their providers do not list
        self._reloaded = asyncio.Event()
        self._lock = asyncio.Lock()
        self.files = [path.absolute() for path in config_files(env_file)]
        self.key_files = [path.absolute() for path in key_files(env_file)]  # lowest precedence first
        of_user, other = self.files[:2]
        # Highest precedence for aliases first: a file given by --env-file, the user's file, the working folder's.
        self.toml_files = [other, of_user] if env_file and is_toml(Path(env_file)) else [of_user, other]
        self.identity = _digest((socket.gethostname(), self.files))  # the same for processes that read the same files
        # A digest of the files' metadata at the last attempt to load them. It starts as None, because the files may
        # have changed since start-up read them.
        self.edition: str | None = None
        self.refused: str | None = None  # why the current files were not applied
        self.on_applied: Callable[[Settings], Awaitable[None]] | None = None

    @property
    def notices(self) -> list[str]:
        return [*self._client.operations.notices, *self._unlisted, *_unapplied(self._at_start, self._client.settings)]

    async def keep_watching(self) -> None:
        """Polls the files, and reloads once a change has stayed the same for two polls in a row."""
        seen = None
        while True:
            previous, seen = seen, await asyncio.to_thread(_edition, self.files)
            # A file that is still changing may be half written.
            if seen == previous and seen != self.edition:
                await self.reload()
            await asyncio.sleep(LOOK_EVERY)

    async def keep_checking_targets(self, *, warn: bool) -> None:
        """Finds alias targets that their providers do not list, at the start and after each reload.

        Fetching the providers' lists takes seconds, so this is a task of its own that nothing waits for.
        """
        catalog = (await self._client.open()).catalog
        while True:
            self._reloaded.clear()
            self._unlisted = await catalog.unlisted_notes()
            for notice in self._unlisted if warn else ():
                self._log.say(notice, "warning")
            await self._reloaded.wait()

    async def resume_from(self, settings: Settings) -> None:
        """Applies the settings that another process last applied, in place of those from start-up."""
        await self._client.reconfigure(settings)
        self._log.style = settings.log_format

    async def reload(self) -> None:
        """Loads and applies the files, unless they are unchanged since the last attempt."""
        async with self._lock:
            edition = await asyncio.to_thread(_edition, self.files)
            if edition != self.edition:
                self.refused = await self._apply(edited=self.edition is not None)
                self.edition = edition
                if self.refused:
                    self._log.say(f"The old configuration stays: {self.refused}", "warning")

    async def _apply(self, edited: bool) -> str | None:
        """Applies the files' settings. Returns None, or the reason why they were refused."""
        before = self._client.settings
        try:
            settings = (await asyncio.to_thread(load_settings, self._env_file)).model_copy(update=self._fixed)
            if not edited and settings == before:
                return None
            if self._listener:
                require_key(settings, self._listener)
            _require_auth_kept(before, settings)
            await self._client.reconfigure(settings)
        except ConfigError as error:
            return str(error)
        except Exception as error:  # its message might quote a file, and so a key
            return f"reading the new one raised {type(error).__name__}."
        if self.on_applied:
            await self.on_applied(settings)
        self._unlisted = []
        self._reloaded.set()
        self._log.style = settings.log_format
        self._log.say(f"Configuration reloaded: {sum(self._client.operations.providers().values())} keys.")
        for notice in self.notices:
            self._log.say(notice, "warning")
        return None


def _require_auth_kept(before: Settings, after: Settings) -> None:
    """Raises ConfigError if the new settings drop the proxy key or the admin key, with nothing in its place.

    A file that was emptied by accident has this effect, and the keys that callers hold should go on working.
    """
    if before.proxy_api_key and not (after.proxy_api_key or after.clients):
        raise ConfigError("PROXY_API_KEY is gone. To serve without a key, restart.")
    if before.admin_key and not (after.admin_key or after.proxy_api_key):
        raise ConfigError("ROTATOR_ADMIN_KEY is gone. To go on without it, restart.")


def _unapplied(before: Settings, after: Settings) -> list[str]:
    """Returns a note for each change since start-up that needs a restart to take effect."""
    notices = [
        f"A new {name} takes a restart." for name in _AT_START_ONLY if getattr(after, name) != getattr(before, name)
    ]
    if before.clients and not (after.clients or after.proxy_api_key):
        notices.append("No client key is left, so every request is refused. To serve without a key, restart.")
    return notices


def _edition(paths: list[Path]) -> str:
    """Returns a digest that changes whenever one of the files is written, replaced, created or deleted."""
    return _digest([_stamp(path) for path in paths])


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_mtime_ns, status.st_size, status.st_mode


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
