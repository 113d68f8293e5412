"""Creates, changes, lists and revokes clients."""

import re
import secrets
from typing import Any, TypeVar

import orjson
from pydantic import ValidationError

from rotator.clients.issued import IssuedClient, hash_of
from rotator.config.settings import ClientPolicy, Section
from rotator.config.values import Name
from rotator.errors import BadRequestError, RotatorError
from rotator.limits.declared import caller_limits
from rotator.model.caller import Caller
from rotator.operations.paging import Paging, in_turns
from rotator.operations.sharing import notes_on_reach
from rotator.pipeline.services import Services
from rotator.pool.report import quota
from rotator.pool.status import Row

Shape = TypeVar("Shape", bound=Section)

KEY_PREFIX = "rotator-ck-"  # distinguishes a revoked key of ours from the dummy key that a keyless proxy is sent
MAX_CLIENTS = 1000
MAX_MODELS, MAX_MODEL_LENGTH = 100, 256
_RESERVED = ("default", "admin", "other")


class _Named(Section):
    """A new client's name."""

    name: Name


class Clients:
    """Manages clients. Those in the configuration can only be listed; issued ones can also be changed and revoked."""

    def __init__(self, services: Services) -> None:
        self._pool, self._store, self._now = services.pool, services.store, services.clock.now
        self._budgets = services.budgets
        self._issued = services.pool.state.clients

    @property
    def edition(self) -> int:
        """A checksum of the issued clients, which is the same in processes that know the same ones."""
        return self._issued.edition

    async def holder(self, key: str) -> Caller | None:
        """Returns the issued client that has this key, or None.

        An unknown key is looked up again after a sync with the store, since another process may have just issued it. If
        the store is unreachable, an unknown key raises a 503.
        """
        if (client := self._issued.holder(key)) is None:
            if self._issued.former_holder(key):
                return None
            await self._store.flush()
            client = self._issued.holder(key)
        if client is None and self._store.is_unreachable:
            message = "This client key is not known here, and the store that may know it is unreachable."
            raise RotatorError(message, status=503, code="store_unavailable", retry_after=5)
        # A configured client overrides an issued one of the same name.
        return client.caller if client and client.caller.name not in self._pool.snapshot.callers else None

    def former_holder(self, key: str) -> str | None:
        """Returns the name of the revoked client that had this key, or None."""
        return self._issued.former_holder(key)

    async def find(self, query: Paging) -> Row:
        """Returns a page of the clients that match, with their quotas."""
        await self._store.flush()
        await self._budgets.catch_up()
        limits = [limit for name in query.page(self._names(query)) for limit in caller_limits(self._caller(name))]
        await self._store.read(limits)
        found = self._names(query)  # they may have changed meanwhile
        rows = [self._describe(name) async for name in in_turns(query.page(found)) if self._exists(name)]
        counts = {"total": len(self._names(Paging())), "matching": len(found)}
        return {"clients": rows, **counts, "complete": not self._store.is_unreachable}

    def as_variable(self, fields: dict[str, Any]) -> tuple[str, str, str]:
        """Returns a new key, and the name and value of a variable that would configure its client. Nothing is made."""
        name, policy = _new_client(fields)
        if not re.fullmatch(r"[a-z0-9]+(_[a-z0-9]+)*", name):
            raise BadRequestError("This name must fit a variable: use letters, digits and underscores.", param="name")
        if self._exists(name):
            raise _taken(name)
        key = _new_key()
        value = orjson.dumps({"key": key, **policy.model_dump(exclude_defaults=True)}).decode()
        return key, f"ROTATOR_CLIENTS__{name.upper()}", value

    async def create(self, fields: dict[str, Any]) -> Row:
        """Issues a client. The result holds its key, which is not stored and cannot be shown again."""
        name, policy = _new_client(fields)
        await self._catch_up()
        if len(self._issued.by_name) >= MAX_CLIENTS:
            raise BadRequestError(f"There are already {MAX_CLIENTS:,} clients. Revoke one first.", status=409)
        if self._exists(name) or not await self._lock_name(name) or self._exists(name):
            raise _taken(name)
        key = _new_key()
        self._issued.put(name, policy, hash_of(key), self._now(), secrets.token_hex(6), self._now())
        row = self._describe(name)
        await self._store.flush()
        return row | {"key": key, "notes": notes_on_reach(self._store)}

    async def change(self, name: str, fields: dict[str, Any]) -> Row:
        """Changes an issued client's policy. A field that is left out keeps its value, and null removes one."""
        await self._catch_up()
        client = self._editable(name)
        policy = _policy(client.policy.model_dump() | fields)
        self._issued.put(name, policy, client.key_hash, client.created, client.caller.serial, self._now())
        await self._store.flush()
        await self._budgets.catch_up()
        self._editable(name)  # it may have been revoked meanwhile
        return self._describe(name) | {"notes": notes_on_reach(self._store)}

    async def revoke(self, name: str) -> Row:
        """Revokes an issued client.

        A leaked key cannot wait, so this takes effect in this process even while the store is unreachable. It then
        raises a 503, to say that the revocation is not yet saved.
        """
        await self._store.flush()
        if not (self._store.is_unreachable and self._issued.was_revoked(name)):
            if not self._exists(name):
                await self._catch_up()
            self._editable(name)
            self._issued.revoke(name, self._now())
            await self._store.flush()
        if self._store.is_unreachable:
            message = (
                f"The state store is unreachable, so '{name}' is revoked only in this process, until it stops. "
                "The revocation is saved when the store is back. Check then that the client is gone."
            )
            raise RotatorError(message, status=503, code="store_unavailable", retry_after=5)
        return {"name": name, "revoked": True, "notes": notes_on_reach(self._store)}

    async def _catch_up(self) -> None:
        await self._store.flush()
        if self._store.is_unreachable:
            message = "The state store is unreachable, so clients cannot be edited safely. Try again when it is back."
            raise RotatorError(message, status=503, code="store_unavailable")

    async def _lock_name(self, name: str) -> bool:
        """Locks a new client's name. Returns True in only one of the replicas that try to create it at once."""
        return await self._store.lock(f"naming|{name}|{self._issued.version(name)}", self._now() + 60)

    def _exists(self, name: str) -> bool:
        return name in self._pool.snapshot.settings.clients or name in self._issued.by_name

    def _names(self, query: Paging) -> list[str]:
        return sorted(filter(query.finds, {*self._pool.snapshot.settings.clients, *self._issued.by_name}))

    def _caller(self, name: str) -> Caller:
        return self._pool.snapshot.callers.get(name) or self._issued.by_name[name].caller

    def _editable(self, name: str) -> IssuedClient:
        if name in self._pool.snapshot.settings.clients:
            message = f"'{name}' is set in rotator.toml or ROTATOR_CLIENTS. Change or remove it there."
            raise BadRequestError(message, status=409, code="client_is_configured")
        if name not in self._issued.by_name:
            raise BadRequestError("No such client.", status=404, code="no_such_client")
        return self._issued.by_name[name]

    def _describe(self, name: str) -> Row:
        policy: ClientPolicy
        origin: Row
        if configured := self._pool.snapshot.settings.clients.get(name):
            policy, origin = configured, {"source": "configuration", "created": None}
        else:
            issued = self._issued.by_name[name]
            policy, origin = issued.policy, {"source": "api", "created": issued.created}
        quotas = [quota(limit, self._pool.state.windows, self._now()) for limit in caller_limits(self._caller(name))]
        return {"name": name, **origin, **policy.model_dump(include=set(ClientPolicy.model_fields)), "quota": quotas}


def _new_key() -> str:
    return KEY_PREFIX + secrets.token_urlsafe(32)


def _new_client(fields: dict[str, Any]) -> tuple[str, ClientPolicy]:
    name = _validated(_Named, {"name": fields.get("name")}).name
    policy = _policy({field: value for field, value in fields.items() if field != "name"})
    if name in _RESERVED or not name.strip(".-"):
        raise BadRequestError(f"The name '{name}' is reserved.", param="name")
    return name, policy


def _policy(fields: dict[str, Any]) -> ClientPolicy:
    policy = _validated(ClientPolicy, {name: value for name, value in fields.items() if value is not None})
    if len(policy.models) > MAX_MODELS or any(len(glob) > MAX_MODEL_LENGTH for glob in policy.models):
        message = f"'models' may hold {MAX_MODELS} names or globs, of up to {MAX_MODEL_LENGTH} characters."
        raise BadRequestError(message, param="models")
    return policy


def _validated(shape: type[Shape], fields: dict[str, Any]) -> Shape:
    try:
        return shape.model_validate(fields)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        if error["type"] == "extra_forbidden":
            raise BadRequestError(f"A client has only these fields: {', '.join(shape.model_fields)}.") from None
        field, cause = str(error["loc"][0]), error["msg"].removeprefix("Value error, ")
        raise BadRequestError(f"'{field}' cannot be used: {cause}.", param=field) from None


def _taken(name: str) -> BadRequestError:
    return BadRequestError(f"There is already a client named '{name}'.", status=409, code="name_taken", param="name")
