"""Stores the clients that were issued through the admin API, and replicates them to every process."""

import hashlib
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from rotator.config.settings import ClientPolicy
from rotator.model.caller import Caller
from rotator.replication.replicated_map import VERSION_STEP, Codec
from rotator.replication.shared_state import SharedState
from rotator.routing.snapshot import caller_of

FORMAT = 1
GRANT_TTL = 100 * 366 * 86400  # in effect, a grant never expires
REVOCATION_TTL = 366 * 86400
# Seconds added to a revocation's version, so that it wins over an edit by a replica that has not yet received it.
REVOCATION_LEAD = 3600


class IssuedClient(NamedTuple):
    """A client issued through the admin API. Only the hash of its key is kept."""

    caller: Caller
    policy: ClientPolicy
    key_hash: str
    created: float


class _Grant(NamedTuple):
    """What is stored for a client that has access."""

    policy: ClientPolicy
    key_hash: str
    created: float
    serial: str


class _Revocation(NamedTuple):
    """What is stored for a client that has lost its access."""

    revoked_hash: str


def hash_of(key: str) -> str:
    """Returns a key's hash. The keys are 256 random bits, so a plain hash is as hard to reverse as a slow one."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


class IssuedClients:
    """The issued clients, indexed by name and by key hash.

    Each name has one replicated entry, which is either a grant or a revocation.
    """

    def __init__(self, state: SharedState) -> None:
        self._map = state.new_map("client", Codec(_encode, _decode), self._index)
        self._by_hash: dict[str, IssuedClient] = {}
        self._revoked: dict[str, str] = {}  # names, by hash
        self.by_name: dict[str, IssuedClient] = {}
        # A checksum of the clients. It is equal in processes that have the same ones, in whatever order they arrived.
        self.edition = 0
        self.on_change: Callable[[str], None] = lambda name: None

    def holder(self, key: str) -> IssuedClient | None:
        """Returns the client that has this key, if any."""
        return self._by_hash.get(hash_of(key))

    def has(self, identity: str) -> bool:
        """True if the client with this `Caller.identity` still exists. A new client of the same name does not count."""
        client = self.by_name.get(identity.partition("#")[0])
        return client is not None and client.caller.identity == identity

    def former_holder(self, key: str) -> str | None:
        """Returns the name of the client that had this key, if it was revoked."""
        return self._revoked.get(hash_of(key))

    def was_revoked(self, name: str) -> bool:
        return isinstance(self._map.values.get(f"{name}|"), _Revocation)

    def version(self, name: str) -> float:
        return self._map.version(f"{name}|")

    def put(self, name: str, policy: ClientPolicy, key_hash: str, created: float, serial: str, now: float) -> None:
        self._map.put(f"{name}|", _Grant(policy, key_hash, created, serial), now, now + GRANT_TTL)

    def revoke(self, name: str, now: float) -> None:
        version = max(now, self.version(name) + VERSION_STEP) + REVOCATION_LEAD
        self._map.put(f"{name}|", _Revocation(self.by_name[name].key_hash), version, now + REVOCATION_TTL)

    def _index(self, key: str, old: _Grant | _Revocation | None, new: _Grant | _Revocation | None) -> None:
        """Updates the indexes and the checksum when a replicated entry changes."""
        name = key.removesuffix("|")
        if isinstance(old, _Grant):
            del self.by_name[name], self._by_hash[old.key_hash]
            self.edition ^= _checksum(old)
        elif old:
            self._revoked.pop(old.revoked_hash, None)
        if isinstance(new, _Grant):
            client = IssuedClient(caller_of(name, new.policy, new.serial), new.policy, new.key_hash, new.created)
            self.by_name[name] = self._by_hash[new.key_hash] = client
            self.edition ^= _checksum(new)
        elif new:
            self._revoked[new.revoked_hash] = name
        self.on_change(name)


def _checksum(grant: _Grant) -> int:
    return zlib.crc32(f"{grant.key_hash}{grant.policy.model_dump_json()}".encode())


def _encode(value: _Grant | _Revocation) -> dict[str, Any]:
    fields = {"version": FORMAT, **value._asdict()}
    return fields | {"policy": value.policy.model_dump(exclude_none=True)} if isinstance(value, _Grant) else fields


def _decode(fields: dict[str, Any]) -> _Grant | _Revocation:
    """Decodes a stored client. An entry that this release cannot read counts as a revocation."""
    try:
        if fields["version"] == FORMAT and "revoked_hash" not in fields:
            serial = fields.get("serial", "")  # entries written by 0.2 have no serial
            return _Grant(ClientPolicy(**fields["policy"]), fields["key_hash"], fields["created"], serial)
    except (LookupError, TypeError, ValueError):
        pass
    return _Revocation(fields.get("revoked_hash", ""))
