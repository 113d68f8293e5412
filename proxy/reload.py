"""Taking up edits to the configuration's files."""

import asyncio
import socket
from pathlib import Path

from proxy.auth import require_key
from proxy.telemetry.log import Log
from rotator import ConfigError, RotatingClient, Settings
from rotator.hosting import config_files, load_settings

LOOK_EVERY = 0.4  # seconds
_AT_START_ONLY = ("redis_url", "redis_timeout", "state_dir", "local_idle")

Stamps = list[tuple[int, int, int] | None]


class Reloader:
    """Applies each edit whole, or says why the old configuration stays."""

    def __init__(self, client: RotatingClient, log: Log, env_file: str | None, listener: socket.socket) -> None:
        self._client, self._log, self._env_file, self._listener = client, log, env_file, listener
        # Unknown at first, so the files are read once more: they may have changed since the start read them.
        self._loaded: Stamps | None = None
        self.refused: str | None = None

    async def keep_watching(self) -> None:
        seen = None
        while True:
            previous, seen = seen, await asyncio.to_thread(_stamps, config_files(self._env_file))
            # A file that is still changing may be half written.
            if seen == previous and seen != self._loaded:
                edited, self._loaded = self._loaded is not None, seen
                await self._reload(edited)
            await asyncio.sleep(LOOK_EVERY)

    async def _reload(self, edited: bool) -> None:
        before = self._client.settings
        try:
            settings = await asyncio.to_thread(load_settings, self._env_file)
            if not edited and settings == before:
                return
            require_key(settings, self._listener)
            require_auth_kept(before, settings)
            await self._client.reconfigure(settings)
        except ConfigError as error:
            self.refused = str(error)
            self._log.say(f"The old configuration stays: {error}", "warning")
            return
        except Exception as error:  # its message might quote a file, and so a key
            self._log.say(f"The old configuration stays: reading the new one raised {type(error).__name__}.", "error")
            return
        self._log.style = settings.log_format
        self._log.say(f"Configuration reloaded: {sum(self._client.operations.providers().values())} keys.")
        for notice in [*self._client.operations.notices, *_unapplied(before, settings)]:
            self._log.say(notice, "warning")


def require_auth_kept(before: Settings, after: Settings) -> None:
    """An emptied file looks just like this, and the keys that callers hold should go on working."""
    if before.proxy_api_key and not (after.proxy_api_key or after.clients):
        raise ConfigError("PROXY_API_KEY is gone. To serve without a key, restart.")
    if before.admin_key and not (after.admin_key or after.proxy_api_key):
        raise ConfigError("ROTATOR_ADMIN_KEY is gone. To go on without it, restart.")


def _unapplied(before: Settings, after: Settings) -> list[str]:
    notices = [
        f"A new {name} takes a restart." for name in _AT_START_ONLY if getattr(after, name) != getattr(before, name)
    ]
    if before.clients and not (after.clients or after.proxy_api_key):
        notices.append("No client key is left, so every request is refused. To serve without a key, restart.")
    return notices


def _stamps(paths: list[Path]) -> Stamps:
    stamps: Stamps = []
    for path in paths:
        try:
            status = path.stat()
            stamps.append((status.st_ino, status.st_mtime_ns, status.st_size))
        except OSError:
            stamps.append(None)
    return stamps
