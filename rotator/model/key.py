"""A provider key, and the names by which it is known without showing it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True, eq=False)
class Key:
    """One key of one provider. Only `secret` and `headers` are confidential."""

    secret: str = field(repr=False)  # empty for a server that needs none
    name: str  # how the configuration refers to it
    label: str
    fingerprint: str
    group: str  # who owns its quota: the fingerprint again, unless it is in a quota group
    priority: int = 0
    concurrency: int = 0
    base: str = ""  # its own base URL, in place of its provider's
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)  # that go with it, by names in lower case


def fingerprint(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]
