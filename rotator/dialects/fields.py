"""Reads untrusted JSON, in which any field may be absent or of the wrong type. Such a field reads as empty."""

from typing import Any


def as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def dicts_in(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_count(value: Any) -> int:
    return value if type(value) is int and 0 < value < 10**12 else 0


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def camel_case(name: str) -> str:
    """Converts a snake_case name. Google's APIs take `max_output_tokens` as well as `maxOutputTokens`."""
    if "_" not in name:
        return name
    first, *others = name.split("_")
    return first + "".join(word.capitalize() for word in others)


def camel_keys(fields: dict[str, Any]) -> dict[str, Any]:
    return {camel_case(name): value for name, value in fields.items()}


def present(**fields: Any) -> dict[str, Any]:
    """Returns the arguments that are truthy, for JSON in which an empty field is better left out."""
    return {name: value for name, value in fields.items() if value}
