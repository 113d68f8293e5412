"""A provider key, and the names that identify it without revealing it."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

# Matches the name of a header or query parameter that carries a credential.
CREDENTIAL_NAME = re.compile(r"authorization|cookie|(auth|key|token|secret|password|signature|sig|code)$", re.I)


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

    @property
    def secrets(self) -> tuple[str, ...]:
        """What must not show in a reply: the key, and any credential in its headers, such as a gateway's token."""
        return (self.secret, *credentials_in(self.headers)) if self.headers else (self.secret,)


def credentials_in(headers: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the values of the headers that carry a credential, each without a scheme such as "Bearer"."""
    return tuple(value.rpartition(" ")[2] for name, value in headers.items() if CREDENTIAL_NAME.search(name))


def fingerprint(*parts: str) -> str:
    """Returns a short, stable hash of the parts."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]
