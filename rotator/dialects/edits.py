"""Drops, renames and sets a request's fields. A dotted path reaches into objects, and into each item of a list."""

from typing import Any

from rotator.dialects.form import Json
from rotator.providers.rules import FieldEdits

# Always dropped: an upstream gateway might obey these, and send a key somewhere else.
DESTINATION_FIELDS = frozenset(
    {"api_base", "base_url", "api_key", "api_version", "user_config", "client_id", "client_secret", "extra_headers"}
    | {"vertex_ai_credentials", "vertex_credentials", "custom_llm_provider", "aws_bedrock_runtime_endpoint"}
)


def apply(edits: FieldEdits, body: Json) -> list[str]:
    """Applies the edits to `body` in place, and returns the paths of the fields that were dropped.

    Nested objects and lists are copied before they are changed, so `body` may be a shallow copy.
    """
    dropped = [path for path in edits.drop if _take(body, path) is not None]
    for old, new in edits.rename.items():
        old_holder, _, old_name = old.rpartition(".")
        new_holder, _, new_name = new.rpartition(".")
        if old_holder == new_holder:
            for holder in _holders(body, old):
                holder[new_name] = holder.pop(old_name)
        elif (value := _take(body, old)) is not None:
            _put(body, new, value)
    for path, value in edits.set.items():
        _put(body, path, value)
    return sorted(dropped)


def _holders(fields: Json, path: str) -> list[Json]:
    """Returns the objects that contain the path's last field. Nested ones are copied, so they are safe to change."""
    name, _, rest = path.partition(".")
    if not rest:
        return [fields] if name in fields else []
    held = fields.get(name)
    if isinstance(held, dict):
        fields[name] = dict(held)
        return _holders(fields[name], rest)
    if isinstance(held, list):
        fields[name] = [dict(item) if isinstance(item, dict) else item for item in held]
        return [holder for item in fields[name] if isinstance(item, dict) for holder in _holders(item, rest)]
    return []


def _take(fields: Json, path: str) -> Any:
    """Removes the field wherever the path matches, and returns the first of its values that is not None."""
    taken = [holder.pop(path.rpartition(".")[2]) for holder in _holders(fields, path)]
    return next((value for value in taken if value is not None), None)


def _put(fields: Json, path: str, value: Any) -> None:
    name, _, rest = path.partition(".")
    if rest:
        fields[name] = dict(fields[name]) if isinstance(fields.get(name), dict) else {}
        _put(fields[name], rest, value)
    else:
        fields[name] = value
