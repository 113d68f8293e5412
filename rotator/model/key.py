"""A provider key, and the names that identify it without revealing it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True, eq=False)
class Key:
    """One key of one provider. Only `secret` and `headers` are confidential."""

    secret: str = field(repr=False)  # empty for a server that needs none
    name: str  # how the configuration refers to it
    label: str  # "provider-name", as logs and headers show it
    fingerprint: str
    group: str  # the owner of its quota: its quota group if it has one, and otherwise its fingerprint
    priority: int = 0  # keys with a lower number are used first
    concurrency: int = 0  # the most calls at once; 0 for no limit
    base: str = ""  # its own base URL, in place of its provider's
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)  # sent with it; names are in lower case


def fingerprint(*parts: str) -> str:
    """Returns a short, stable hash of the parts."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]
