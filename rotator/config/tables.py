"""Settings as nested tables, before they are validated."""

import contextlib
from typing import Any

from rotator.config.values import split_list
from rotator.config.variables import Place

Table = dict[str, Any]

_BY_NAME = ("clients", "keys", "named_keys")  # tables whose names are case-insensitive


def table_at(values: Any, *place: str) -> Table:
    """Returns the table at a place, or an empty one. Anything else there fails validation later."""
    for name in place:
        values = values.get(name) if isinstance(values, dict) else None
    return values if isinstance(values, dict) else {}


def places_in(value: Any, levels: int = 6) -> list[Place]:
    """Returns the place of everything in nested tables, as deep as any setting lies."""
    if not isinstance(value, dict) or not levels:
        return []
    return [(name, *inner) for name, item in value.items() for inner in [(), *places_in(item, levels - 1)]]


def normalise(values: Table) -> None:
    """Spells names and lists of keys as validation will, so that two sources can be compared and merged."""
    sections = [table_at(section) for section in table_at(values, "providers").values()]
    for table in (values, *sections):
        for name in _BY_NAME:
            if named := table_at(table, name):
                table[name] = {inner.lower(): value for inner, value in named.items()}
    for section in sections:
        if "api_keys" in section:
            with contextlib.suppress(ValueError):  # validation names the cause
                section["api_keys"] = split_list(section["api_keys"])


def merge(values: Table, stronger: Table) -> None:
    for name, value in stronger.items():
        put(values, (name,), value)


def put(values: dict[Any, Any], place: Place, value: Any) -> None:
    """Sets a nested value. Tables merge and lists of keys add up, but an alias is replaced whole."""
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
