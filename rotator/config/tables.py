"""Reads and merges settings as nested dicts, before they are validated."""

import contextlib
from typing import Any

from rotator.config.values import split_list
from rotator.config.variables import Place

Table = dict[str, Any]

_BY_NAME = ("clients", "keys", "named_keys")  # tables whose names are case-insensitive


def table_at(values: Any, *place: str) -> Table:
    """Returns the table at a path of names, or {} if there is none. A value of another type fails validation later."""
    for name in place:
        values = values.get(name) if isinstance(values, dict) else None
    return values if isinstance(values, dict) else {}


def places_in(value: Any, levels: int = 6) -> list[Place]:
    """Returns the path of every table and value in nested tables, down to the depth of the deepest setting."""
    if not isinstance(value, dict) or not levels:
        return []
    return [(name, *inner) for name, item in value.items() for inner in [(), *places_in(item, levels - 1)]]


def normalise(values: Table) -> None:
    """Lower-cases names and splits lists of keys in place, as validation will, so that sources can be merged."""
    sections = [table_at(section) for section in table_at(values, "providers").values()]
    for table in (values, *sections):
        for name in _BY_NAME:
            if named := table_at(table, name):
                table[name] = {inner.lower(): value for inner, value in named.items()}
    for section in sections:
        if "api_keys" in section:
            with contextlib.suppress(ValueError):  # validation reports the error later
                section["api_keys"] = split_list(section["api_keys"])


def merge(values: Table, stronger: Table) -> None:
    """Merges `stronger` into `values` in place, by the rules of `put`."""
    for name, value in stronger.items():
        put(values, (name,), value)


def put(values: dict[Any, Any], place: Place, value: Any) -> None:
    """Sets a nested value. Tables are merged and lists of keys are concatenated, but an alias is replaced whole."""
    name, old = place[0], values.get(place[0])
    both_tables = isinstance(old, dict) and isinstance(value, dict)
    if len(place) > 1:
        values[name] = old if isinstance(old, dict) else {}
        put(values[name], place[1:], value)
    elif both_tables and name == "aliases":
        values[name] |= value
    elif both_tables:
        merge(values[name], value)
    elif name == "api_keys" and isinstance(old, list) and isinstance(value, list):
        values[name] = old + value
    else:
        values[name] = value
