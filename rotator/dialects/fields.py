"""Reading JSON that someone else wrote, where any field may be absent or of the wrong type."""

from typing import Any


def as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def dicts_in(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_count(value: Any) -> int:
    return value if type(value) is int and 0 < value < 10**12 else 0
