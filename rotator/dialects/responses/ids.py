"""Makes and parses the ids of the responses and items that rotator writes or stores.

A stored response's id contains the secret under which it is encrypted. The id of each of its items contains the same
secret and the item's position, so a reference to an item is enough to find it.
"""

import re
import secrets

# Part of every id that rotator makes. No provider knows such an id, so it is removed when a client sends it back.
ITEM_MARK = "_rotator"
_STORED_RESPONSE = re.compile(rf"resp{ITEM_MARK}_([0-9a-f]{{32}})")
_STORED_ITEM = re.compile(rf"[a-z]+{ITEM_MARK}_([0-9a-f]{{32}})_(\d{{1,6}})(?:_(.+))?")


def new_response_id() -> str:
    return f"resp{ITEM_MARK}_{secrets.token_hex(16)}"


def is_own(response_id: str) -> bool:
    """Returns whether the id has the form that `new_response_id` gives."""
    return _STORED_RESPONSE.fullmatch(response_id) is not None


def item_id(response_id: str, place: int, given: str, kind: object) -> str:
    """Returns the id for the item at `place` in one of our responses.

    `given` is the id that the item had. A reasoning item's new id includes it, because the provider needs it back.
    """
    prefix = found[0] if (found := re.match(r"[a-z]{1,4}(?=_)", given)) else "item"
    original = f"_{given}" if kind == "reasoning" and given and ITEM_MARK not in given else ""
    return f"{prefix}{response_id.removeprefix('resp')}_{place}{original}"


def locate(item: str) -> tuple[str, int] | None:
    """Returns the stored response's id and the item's position in it, or None if this is no stored item's id."""
    found = _STORED_ITEM.fullmatch(item)
    return (f"resp{ITEM_MARK}_{found[1]}", int(found[2])) if found else None


def original_id(item: str) -> str:
    """Returns the provider's id that `item_id` embedded in a reasoning item's id, or an empty string."""
    found = _STORED_ITEM.fullmatch(item)
    return found[3] or "" if found else ""
