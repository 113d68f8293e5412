"""Reads state.json, in which the first release kept its state."""

import logging
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rotator.store.changes import Bucket, Changes, Entry
from rotator.usage.totals import Totals, UsageRow

log = logging.getLogger("rotator")

_Count = Annotated[int, Field(ge=0, lt=2**62)]
_ClientAndModel = Annotated[str, Field(pattern=r"\|")]


class _Versioned(BaseModel):
    """The field that every version of the file has."""

    version: int


class _StoredEntry(BaseModel):
    """The fields that every kind of entry has."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    name: str
    rank: float
    expires: float


class _Version1(_Versioned):
    """The whole file."""

    facts: dict[str, _StoredEntry] = {}
    daily: dict[str, tuple[_Count, _Count]] = {}  # by window: expiry, amount
    usage: dict[_Count, dict[_ClientAndModel, tuple[_Count, _Count, _Count, _Count]]] = {}  # by day


def read_state_json(path: Path) -> Changes | None:
    """Returns the file's contents as changes to import.

    Returns None if there is no such file, and also, after logging a warning, if the file cannot be used.
    """
    try:
        content = path.read_bytes()
        if _Versioned.model_validate_json(content).version <= 1:
            return _as_changes(_Version1.model_validate_json(content))
        problem = "is from a later release"
    except FileNotFoundError:
        return None
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    except ValidationError:
        problem = "is damaged"
    log.warning("%s %s, so it is not imported. It is left as it is.", path, problem)
    return None


def _as_changes(document: _Version1) -> Changes:
    changes = Changes()
    changes.entries = {entry.name: Entry.from_json(entry.model_dump()) for entry in document.facts.values()}
    changes.spent = {Bucket(window, expiry): amount for window, (expiry, amount) in document.daily.items()}
    for day, rows in document.usage.items():
        for name, counts in rows.items():
            client, _, model = name.partition("|")
            changes.usage[UsageRow(day, client, model)] = Totals(*counts)
    return changes
