"""Finds where each key in use is defined, so that an operator can locate it and the admin API can remove it."""

import asyncio
import contextlib
import os
from pathlib import Path
from typing import Any, Protocol

from rotator import ConfigError, RotatingClient, Settings
from rotator.config.key_file import file_for_new_keys, find_keys, find_variables, providers_with_address
from rotator.config.servers import is_self_hosted
from rotator.model.key import Key

Source = dict[str, Any]


class Configuration(Protocol):
    """The proxy's configuration files, as the admin API sees them. `proxy.reload.Reloader` implements this."""

    files: list[Path]
    key_files: list[Path]
    toml_files: list[Path]
    identity: str
    edition: str | None
    refused: str | None

    @property
    def notices(self) -> list[str]: ...

    async def reload(self) -> None: ...


class Sources:
    """Looks up where keys and servers are defined. It reads the key files on demand, once for each configuration."""

    def __init__(self, client: RotatingClient, key_files: list[Path]) -> None:
        self._client, self._key_files = client, key_files
        self._read_for: Settings | None = None
        self._by_label: dict[str, Source] = {}
        self._key_file = key_files[-1]
        self._servers: dict[str, Path] = {}

    async def by_label(self) -> dict[str, Source]:
        await self._read()
        return self._by_label

    async def key_file(self) -> Path:
        """Returns the file that new keys are written to."""
        await self._read()
        return self._key_file

    async def servers(self) -> dict[str, Path]:
        """Returns the user's own servers whose address and keys are all in one key file, with that file."""
        await self._read()
        return self._servers

    async def _read(self) -> None:
        while (settings := self._client.settings) is not self._read_for:
            keys = self._client.operations.all_keys()
            self._by_label = await asyncio.to_thread(find_sources, keys, self._key_files)
            # If the working folder names a base URL that is being ignored, use the user's file. A key added to the
            # working folder's file would activate that URL, and be sent to it.
            files = self._key_files[:1] if settings.has_ignored_address else self._key_files
            self._key_file = await asyncio.to_thread(_key_file, files)
            self._servers = await asyncio.to_thread(self._find_servers, self._client.operations.labels())
            self._read_for = settings

    def _find_servers(self, labels: dict[str, list[str]]) -> dict[str, Path]:
        found = {}
        for path in self._key_files:
            with contextlib.suppress(ConfigError):
                for name in filter(is_self_hosted, providers_with_address(path) & labels.keys()):
                    sources = [self._by_label.get(label, {}) for label in labels[name]]
                    if all(source.get("kind") == "none" or source.get("file") == str(path) for source in sources):
                        found[name] = path
        return found


def why_not_removable(label: str, source: Source) -> str | None:
    """Returns the reason why the key cannot be removed, or None if it is in a key file and so can be."""
    if source["kind"] == "file":
        return None
    if source["kind"] == "none":
        return f"{label} stands for a server that is sent no key. Remove the server, or pause it."
    place = f"the environment ({source['variable']})" if "variable" in source else "rotator.toml or ROTATOR_PROVIDERS"
    return f"{label} comes from {place}. Remove it there, or pause it."


def _key_file(key_files: list[Path]) -> Path:
    """Chooses the file for new keys: the key file in use that has the highest precedence.

    If none is in use, it is the working folder's, or the user's if that folder is read-only, as in the Docker image.
    """
    of_user, here = key_files[0], key_files[-1]
    return file_for_new_keys(key_files, otherwise=here if os.access(here.parent, os.W_OK) else of_user)


def find_sources(keys: list[Key], key_files: list[Path]) -> dict[str, Source]:
    """Returns where each key is defined, by label. For a key defined twice, the place of higher precedence wins."""
    found: dict[str, Source] = {}
    for path in key_files:
        with contextlib.suppress(ConfigError):  # the reloader already reports a broken file
            for mark, place in find_keys(path).items():
                found[mark] = {"kind": "file", "file": str(path), **place._asdict()}
    for mark, (variable, position) in find_variables(os.environ).items():
        found[mark] = {"kind": "environment", "variable": variable, "position": position}
    return {key.label: found.get(key.fingerprint) or {"kind": "settings" if key.secret else "none"} for key in keys}
