"""Whose address a provider has, when the working folder names one.

A key goes only to an address from a place that its owner controls. So a provider is either the user's, or wholly the
project's and then has none of the user's credentials.
"""

from enum import Enum, auto
from typing import Any

from rotator.config.settings import Limits
from rotator.config.tables import Table, table_at
from rotator.config.variables import is_known
from rotator.providers.profiles import PROFILES

KEYS = ("api_keys", "named_keys")

_CLOUDS = ("bedrock", "vertex_ai")
_COUNTING = {*Limits.model_fields, "concurrency", "price", "group", "priority"}


class Ownership(Enum):
    """What becomes of a provider for which the project has a section."""

    SHARED = auto()  # the project's section is merged over the user's, as far as `trust.py` allows
    PROJECTS = auto()  # it has the project's address and keys, and only the user's limits
    REFUSED = auto()  # the project's section is ignored


def ownership(name: str, users: Table, projects: Table, *, pinned: bool) -> Ownership:
    """Decides by the two sections for a provider. It is `pinned` if the user's base URL outranks the project's."""
    has_keys = any(map(projects.get, KEYS))
    address = projects.get("api_base")
    if not address or pinned or is_users_address(name, users, address):
        # With no key, litellm looks for one in the environment, and for many providers settles for OpenAI's.
        is_keyless = not has_keys and not has_credentials(users) and name not in _CLOUDS
        borrows = is_keyless and _uses_litellm(name, users | projects) and not (users and _uses_litellm(name, users))
        return Ownership.REFUSED if borrows else Ownership.SHARED
    if _uses_litellm(name, projects) or (not has_keys and _uses_litellm(name, users | projects)):
        return Ownership.REFUSED  # even beside a key, litellm may send a cloud's credentials
    if has_keys or not _has_address(name, users):
        return Ownership.PROJECTS
    return Ownership.SHARED


def is_users_address(name: str, users: Table, address: Any) -> bool:
    """True if the user's keys go to this address anyway."""
    usual = users.get("api_base") or (PROFILES[name].base if name in PROFILES else "")
    return bool(usual) and str(address).rstrip("/") == str(usual).rstrip("/")


def has_credentials(provider: Table) -> bool:
    """True if the section has keys, or options and request fields that could hold one."""
    return any(part.get(name) for part in parts_of(provider) for name in (*KEYS, "litellm", "set_fields", "headers"))


def only_limits(section: Table) -> Table:
    """Returns the limits, budgets and prices of a provider's section, with those of its models and keys."""
    kept = {name: value for name, value in section.items() if name in _COUNTING}
    for table in ("models", "keys"):
        if inner := table_at(section, table):
            kept[table] = {name: only_limits(table_at(part)) for name, part in inner.items()}
    return kept


def parts_of(provider: Any) -> list[Table]:
    """Returns a provider's section, and those of its models and keys."""
    inner = [*table_at(provider, "models").values(), *table_at(provider, "keys").values()]
    return [table_at(part) for part in (provider, *inner)]


def _has_address(name: str, section: Table) -> bool:
    return bool(section.get("api_base") or (PROFILES[name].base if name in PROFILES else is_known(name)))


def _uses_litellm(name: str, section: Table) -> bool:
    """True if litellm's own code for this provider is used, which finds credentials by itself."""
    if wire := str(section.get("wire") or "").strip().lower():
        return wire == "litellm" and is_known(name)
    return name in _CLOUDS or (name not in PROFILES and is_known(name) and not section.get("api_base"))
