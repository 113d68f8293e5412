"""Records which key issued each response or piece of opaque reasoning state, and to which client.

Only that key's account can read it back, and only that client is allowed to.
"""

from typing import NamedTuple, Self

from rotator.dialects import sse, state
from rotator.dialects.fields import as_dict
from rotator.dialects.form import Json
from rotator.dialects.lenient import json_object
from rotator.errors import BadRequestError, RotatorError
from rotator.model.caller import DEFAULT_CALLER
from rotator.model.key import Key
from rotator.model.request import RESPONSES
from rotator.pipeline.context import Context

MAX_REFERENCES = 4096  # references to stored state in one request


class Owner(NamedTuple):
    """The key that issued something, and the client that it was issued to."""

    key: str  # a fingerprint
    client: str  # an identity; empty in records that version 0.2 wrote

    @classmethod
    def parse(cls, text: str) -> Self:
        key, _, client = text.partition("|")
        return cls(key, client)

    def __str__(self) -> str:
        return f"{self.key}|{self.client}"


_NOBODY = Owner("", "#")  # no client has this identity


def is_shared(context: Context, dialect: str) -> bool:
    """Returns whether several providers use the dialect, so that state relayed from one could reach another."""
    speakers = 0
    for provider in context.snapshot.remote:  # a plain loop is faster than `sum` over a generator
        speakers += dialect in provider.dialects
    return speakers > 1


class Issuer:
    """Records the ids and opaque state in one call's reply, so that a follow-up on any replica can find its key."""

    def __init__(self, context: Context, key: Key, route: str) -> None:
        self._state, self._route = context.services.pool.state, route
        self._owner = str(Owner(key.fingerprint, context.caller.identity))

    def note_reply(self, content: bytes) -> None:
        is_response = self._route == RESPONSES
        self._note(state.issued_by_response(json_object(content)) if is_response else state.signatures_in(content))

    def note_events(self, block: bytes) -> None:
        if self._route == RESPONSES:
            for event in sse.events(block):
                if b'"encrypted_content"' in event or b'"response"' in event:
                    self._note(state.issued_by_response(sse.parse(event)))
        else:
            self._note(state.signatures_in(block))

    def _note(self, issued: list[str]) -> None:
        for reference in map(state.reference, issued):
            if self._state.pins.get(reference) != self._owner:
                self._state.pins[reference] = self._owner
                self._state.journal.own(reference, self._owner)


class Issuers:
    """Looks up which key and client own the responses and opaque state that one request refers to."""

    def __init__(self, context: Context) -> None:
        self._store, self._state = context.services.store, context.services.pool.state
        self._providers, self._client = context.snapshot.remote, context.caller.identity

    async def check_access(self, body: Json) -> None:
        """Raises if a Responses request names another client's stored state, exactly as if that did not exist.

        An id with no record may be anyone's, so only the holder of the proxy key may ask the provider about it.
        """
        needed, others = state.stored(body), state.maybe_stored(body)
        if len(needed) + len(others) > MAX_REFERENCES:
            raise BadRequestError(f"A request may refer to {MAX_REFERENCES:,} stored items at most.", param="input")
        owners = await self._owners(needed + others)
        unknown = self._client != DEFAULT_CALLER.identity and any(text not in owners for text in needed)
        if unknown and self._store.is_unreachable:
            message = "The state store is unreachable, so the response that this request refers to cannot be found."
            raise RotatorError(message, status=503, code="store_unavailable", retry_after=5)
        if unknown or any(owner.client not in ("", self._client) for owner in owners.values()):
            message = "The request refers to a stored response or item that was not found. Send the whole history."
            field = "previous_response_id" if body.get("previous_response_id") else "input"
            raise BadRequestError(message, code="previous_response_not_found", param=field)

    def disown(self, created: Json) -> None:
        """Makes the id in a `response.created` event unusable, since its provider stored only part of the answer."""
        if isinstance(response_id := as_dict(created.get("response")).get("id"), str):
            reference, owner = state.reference(response_id), str(_NOBODY)
            self._state.pins[reference] = owner
            self._state.journal.own(reference, owner)

    async def key_of(self, referred: list[str]) -> str | None:
        """Returns the fingerprint of the key that issued the first of these with a known issuer."""
        if seen := next(filter(None, map(self._key_seen, referred)), None):
            return seen
        return next((owner.key for owner in (await self._owners(referred)).values()), None)

    async def fetch(self, referred: list[str]) -> None:
        """Loads from the store the owners that this process does not know. A miss is remembered too."""
        unseen = [reference for reference in map(state.reference, referred) if reference not in self._state.pins]
        owners = await self._store.owners(unseen)
        for reference in unseen:
            self._state.pins[reference] = owners.get(reference, "")

    def provider_of(self, referred: str) -> str | None:
        """Returns the name of the provider that issued this, if this process knows. It does not ask the store."""
        return self.provider_with(self._key_seen(referred))

    def provider_with(self, fingerprint: str | None) -> str | None:
        """Returns the name of the provider that has this key."""
        return next((provider.name for provider in self._providers if fingerprint in provider.by_fingerprint), None)

    def _key_seen(self, referred: str) -> str:
        return Owner.parse(self._state.pins.get(state.reference(referred), "")).key

    async def _owners(self, referred: list[str]) -> dict[str, Owner]:
        references = {text: state.reference(text) for text in referred}
        found = await self._store.owners(list(references.values()))
        return {text: Owner.parse(found[name]) for text, name in references.items() if name in found}
