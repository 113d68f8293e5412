"""Caches a provider's last good list of models in a file, so that a restart works while the provider is down.

A file is `{"version": 1, "rows": [...]}`, with the rows as the provider gave them. It is only a cache, so a
failure to read or write it is ignored.
"""

import contextlib
import os
import tempfile
from pathlib import Path

import orjson

from rotator.dialects.fields import dicts_in
from rotator.dialects.form import Json
from rotator.model.key import fingerprint
from rotator.routing.provider import Provider

VERSION = 1


def path_of(state_dir: Path, provider: Provider) -> Path:
    return state_dir / "models" / f"{provider.name}-{fingerprint(provider.base)}.json"


def load(path: Path) -> list[Json]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = orjson.loads(path.read_bytes())
        return dicts_in(stored["rows"]) if stored["version"] == VERSION else []
    return []


def save(path: Path, rows: list[Json]) -> None:
    with contextlib.suppress(OSError, orjson.JSONEncodeError):
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (draft := Path(folder) / path.name).write_bytes(orjson.dumps({"version": VERSION, "rows": rows}))
            os.replace(draft, path)
