"""Decides whether a provider belongs to the user or to the project, when the working folder configures it.

A key is sent only to a base URL that its owner chose. So a provider either uses the user's base URL, or belongs wholly
to the project and gets none of the user's credentials. `trust.py` defines "user" and "project".
"""

from enum import Enum, auto
from typing import Any

from rotator.config.settings import Limits
from rotator.config.tables import Table, table_at
from rotator.config.variables import is_known
from rotator.providers.profiles import PROFILES

KEYS = ("api_keys", "named_keys")

_CLOUDS = ("bedrock", "vertex_ai")
_ACCOUNTING_SETTINGS = {*Limits.model_fields, "concurrency", "price", "group", "priority"}


class Ownership(Enum):
    """How the project's section for a provider is treated."""

    SHARED = auto()  # the project's section is merged over the user's, as far as `trust.py` allows
    PROJECTS = auto()  # the provider gets the project's address and keys, and only limits from the user
    REFUSED = auto()  # the project's section is ignored


def ownership(name: str, users: Table, projects: Table, *, pinned: bool) -> Ownership:
    """Returns who owns a provider, given the user's section for it and the project's.

    `pinned` means that the environment or `--env-file` sets the base URL, which outranks the project's.
    """
    has_keys = any(map(projects.get, KEYS))
    address = projects.get("api_base")
    if not address or pinned or is_users_address(name, users, address):
        # With no key, litellm looks for one in the environment, and for many providers falls back to OpenAI's.
        is_keyless = not has_keys and not has_credentials(users) and name not in _CLOUDS
        borrows = is_keyless and _uses_litellm(name, users | projects) and not (users and _uses_litellm(name, users))
        return Ownership.REFUSED if borrows else Ownership.SHARED
    if _uses_litellm(name, projects) or (not has_keys and _uses_litellm(name, users | projects)):
        return Ownership.REFUSED  # even when given a key, litellm may send this machine's cloud credentials
    if has_keys or not _has_address(name, users):
        return Ownership.PROJECTS
    return Ownership.SHARED


def is_users_address(name: str, users: Table, address: Any) -> bool:
    """True if this is the address that the user's keys already go to: the user's base URL, or else the default."""
    usual = users.get("api_base") or (PROFILES[name].base if name in PROFILES else "")
    return bool(usual) and str(address).rstrip("/") == str(usual).rstrip("/")


def has_credentials(provider: Table) -> bool:
    """True if the section has keys, or has litellm options, `set_fields` or headers, any of which could hold a key."""
    return any(part.get(name) for part in parts_of(provider) for name in (*KEYS, "litellm", "set_fields", "headers"))


def only_limits(section: Table) -> Table:
    """Returns the limits, budgets and prices of a provider's section, with those of its models and keys."""
    kept = {name: value for name, value in section.items() if name in _ACCOUNTING_SETTINGS}
    for table in ("models", "keys"):
        if inner := table_at(section, table):
            kept[table] = {name: only_limits(table_at(part)) for name, part in inner.items()}
    return kept


def parts_of(provider: Any) -> list[Table]:
    """Returns a provider's section, and those of its models and keys."""
    inner = [*table_at(provider, "models").values(), *table_at(provider, "keys").values()]
    return [table_at(part) for part in (provider, *inner)]


def wire_in(section: Table) -> str:
    """Returns the wire that a provider's section sets, in lower case, or "" if it sets none."""
    return str(section.get("wire") or "").strip().lower()


def _has_address(name: str, section: Table) -> bool:
    return bool(section.get("api_base") or (PROFILES[name].base if name in PROFILES else is_known(name)))


def _uses_litellm(name: str, section: Table) -> bool:
    """True if calls go through litellm's own code for this provider, which looks up credentials by itself."""
    if wire := wire_in(section):
        return wire == "litellm" and is_known(name)
    return name in _CLOUDS or (name not in PROFILES and is_known(name) and not section.get("api_base"))
