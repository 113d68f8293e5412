"""Where each key in force came from, so that an operator can find it and the admin API can remove it."""

import asyncio
import contextlib
import os
from pathlib import Path
from typing import Any, Protocol

from rotator import ConfigError, RotatingClient, Settings
from rotator.config.key_file import find_keys, find_variables

Source = dict[str, Any]


class Configuration(Protocol):
    """The files that configure the proxy, as the admin API sees them. `proxy.reload` has the class."""

    refused: str | None

    @property
    def key_files(self) -> list[Path]: ...

    @property
    def notices(self) -> list[str]: ...

    async def reload(self) -> None: ...


class Sources:
    """Reads the key files once for each configuration, and only when asked."""

    def __init__(self, client: RotatingClient, configuration: Configuration) -> None:
        self._client, self._configuration = client, configuration
        self._read_for: Settings | None = None
        self._by_label: dict[str, Source] = {}

    async def by_label(self) -> dict[str, Source]:
        if (settings := self._client.settings) is not self._read_for:
            labels = self._client.operations.labels()
            found = await asyncio.to_thread(_find, self._configuration.key_files)
            self._by_label = {label: found.get(mark, {"kind": "settings"}) for mark, label in labels.items()}
            self._read_for = settings
        return self._by_label


def _find(key_files: list[Path]) -> dict[str, Source]:
    """By fingerprint. Where a key stands twice, the stronger place is given."""
    sources: dict[str, Source] = {}
    for path in key_files:
        with contextlib.suppress(ConfigError):  # the refused edit says so
            for mark, place in find_keys(path).items():
                sources[mark] = {"kind": "file", "file": str(path), **place._asdict()}
    for mark, variable in find_variables(os.environ).items():
        sources[mark] = {"kind": "environment", "variable": variable}
    return sources
