"""Remembering which key issued a response or opaque state, since only its account or provider can read them."""

import asyncio

from rotator.dialects import sse, state
from rotator.dialects.lenient import json_object
from rotator.model.key import Key
from rotator.model.request import RESPONSES
from rotator.pipeline.context import Context
from rotator.pool.state import State


def is_shared(context: Context, dialect: str) -> bool:
    """Whether several providers speak it, so that state relayed from one could reach another."""
    speakers = 0
    for provider in context.snapshot.remote:  # a generator would cost a call for each
        speakers += dialect in provider.dialects
    return speakers > 1


class Issuer:
    """Notes what one call hands out, so that follow-ups find its key from any replica."""

    def __init__(self, pool_state: State, key: Key, route: str) -> None:
        self._state, self._key, self._route = pool_state, key.fingerprint, route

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
            if self._state.pins.get(reference) != self._key:
                self._state.pin(reference, self._key)
                self._state.journal.own(reference, self._key)


class Issuers:
    """Who issued the things that one request refers to."""

    def __init__(self, context: Context) -> None:
        self._store, self._state = context.services.store, context.services.pool.state
        self._providers = context.snapshot.remote

    async def key_of(self, referred: list[str]) -> str | None:
        """The fingerprint of the key that issued one of these."""
        return await self._store.owner([state.reference(text) for text in referred]) if referred else None

    async def fetch(self, referred: list[str]) -> None:
        """Ask the store about what this process has not seen issued. What nobody has is not asked about again."""
        unseen = [reference for reference in map(state.reference, referred) if reference not in self._state.pins]
        owners = await asyncio.gather(*(self._store.owner([reference]) for reference in unseen))
        for reference, owner in zip(unseen, owners, strict=True):
            self._state.pin(reference, owner or "")

    def provider_of(self, referred: str) -> str | None:
        return self.provider_with(self._state.pins.get(state.reference(referred)))

    def provider_with(self, fingerprint: str | None) -> str | None:
        return next((provider.name for provider in self._providers if fingerprint in provider.by_fingerprint), None)
