"""The ids of the responses and items that are made or stored here.

A stored response's id holds the secret under which it is encrypted. Each of its items' ids holds the same secret and
the item's place, so that a reference to the item is enough to find it.
"""

import re
import secrets

# In each id that is made here. No provider knows such an id, so it is removed when a client echoes it.
ITEM_MARK = "_rotator"
_STORED_RESPONSE = re.compile(rf"resp{ITEM_MARK}_([0-9a-f]{{32}})")
_STORED_ITEM = re.compile(rf"[a-z]+{ITEM_MARK}_([0-9a-f]{{32}})_(\d{{1,6}})(?:_(.+))?")


def new_response_id() -> str:
    return f"resp{ITEM_MARK}_{secrets.token_hex(16)}"


def is_own(response_id: str) -> bool:
    return _STORED_RESPONSE.fullmatch(response_id) is not None


def item_id(response_id: str, place: int, given: str, kind: object) -> str:
    """Returns the id for an item of one of our responses. Reasoning keeps its provider's within it, to be sent back."""
    prefix = found[0] if (found := re.match(r"[a-z]{1,4}(?=_)", given)) else "item"
    original = f"_{given}" if kind == "reasoning" and given and ITEM_MARK not in given else ""
    return f"{prefix}{response_id.removeprefix('resp')}_{place}{original}"


def locate(item: str) -> tuple[str, int] | None:
    """Returns the id of the stored response that an item's id leads to, and the item's place there."""
    found = _STORED_ITEM.fullmatch(item)
    return (f"resp{ITEM_MARK}_{found[1]}", int(found[2])) if found else None


def original_id(item: str) -> str:
    """Returns the id that a reasoning item had at its provider, if we have replaced that."""
    found = _STORED_ITEM.fullmatch(item)
    return found[3] or "" if found else ""
