"""The clients that were made through the admin API. They are facts, so every replica has them."""

import hashlib
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from rotator.config.settings import ClientPolicy
from rotator.model.caller import Caller
from rotator.replication.journal import Fact, Journal
from rotator.routing.snapshot import caller_of

VERSION = 1
FOR_EVER = 100 * 366 * 86400
REMEMBER_REVOCATIONS = 366 * 86400
REVOCATION_LEAD = 3600  # seconds by which it outranks an edit that another replica makes before it has heard


class IssuedClient(NamedTuple):
    """A client, of whose key only a hash is known."""

    caller: Caller
    policy: ClientPolicy
    key_hash: str
    created: float


def hash_of(key: str) -> str:
    """The keys are 256 random bits, so a plain hash is as hard to reverse as a slow one."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def _checksum(client: IssuedClient) -> int:
    return zlib.crc32(f"{client.key_hash}{client.policy.model_dump_json()}".encode())


class IssuedClients:
    """Each name has one fact. The newest wins, and a revocation is a fact with no policy."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._facts: dict[str, Fact] = {}
        self._by_hash: dict[str, IssuedClient] = {}
        self._revoked: set[str] = set()  # hashes
        self.by_name: dict[str, IssuedClient] = {}
        self.edition = 0  # the same in processes that know the same clients, in whatever order they heard of them

    def holder(self, key: str) -> IssuedClient | None:
        return self._by_hash.get(hash_of(key))

    def has(self, identity: str) -> bool:
        client = self.by_name.get(identity.partition("#")[0])
        return client is not None and client.caller.identity == identity

    def is_revoked(self, key: str) -> bool:
        return hash_of(key) in self._revoked

    def rank(self, name: str) -> float:
        """Of the last word on a name."""
        return self._facts[name]["rank"] if name in self._facts else 0.0

    def put(self, name: str, policy: ClientPolicy, key_hash: str, created: float, serial: str, now: float) -> None:
        fields = {"policy": policy.model_dump(exclude_none=True), "key_hash": key_hash, "created": created}
        self._share(name, self._next_rank(name, now), now + FOR_EVER, fields | {"serial": serial})

    def revoke(self, name: str, now: float) -> None:
        fields = {"revoked_hash": self.by_name[name].key_hash}
        self._share(name, self._next_rank(name, now) + REVOCATION_LEAD, now + REMEMBER_REVOCATIONS, fields)

    def apply(self, fact: Fact) -> None:
        """A fact that this release cannot read leaves its client without access."""
        name = fact["name"].split("|")[1]
        if self.rank(name) >= fact["rank"]:
            return
        self._facts[name] = fact
        if old := self.by_name.pop(name, None):
            del self._by_hash[old.key_hash]
            self.edition ^= _checksum(old)
        if "revoked_hash" in fact:
            self._revoked.add(fact["revoked_hash"])
        elif fact["version"] == VERSION:
            policy = ClientPolicy(**fact["policy"])
            caller = caller_of(name, policy, fact.get("serial", ""))  # those made by 0.2 have none
            client = IssuedClient(caller, policy, fact["key_hash"], fact["created"])
            self.by_name[name] = self._by_hash[client.key_hash] = client
            self.edition ^= _checksum(client)

    def facts(self) -> Iterator[Fact]:
        return iter(self._facts.values())

    def sweep(self, now: float) -> None:
        self._facts = {name: fact for name, fact in self._facts.items() if fact["expires"] > now}
        self._revoked &= {fact.get("revoked_hash") for fact in self._facts.values()}

    def _next_rank(self, name: str, now: float) -> float:
        return max(now, self.rank(name) + 0.001)

    def _share(self, name: str, rank: float, expires: float, fields: dict[str, Any]) -> None:
        fact = {"name": f"client|{name}|", "rank": rank, "expires": expires, "version": VERSION, **fields}
        self.apply(fact)
        self._journal.share(fact)
