"""Remembering which key issued a response or sealed reasoning, since only its account can read them."""

from typing import Any

from rotator.dialects import requests, sse
from rotator.model.key import Key
from rotator.pool.state import State


class Issuer:
    """Notes what one call hands out, so that follow-ups find its key from any replica."""

    def __init__(self, state: State, key: Key) -> None:
        self._state, self._key = state, key.fingerprint

    def note(self, reply: dict[str, Any]) -> None:
        for reference in requests.issued(reply):
            if self._state.pins.get(reference) != self._key:
                self._state.pin(reference, self._key)
                self._state.journal.own(reference, self._key)

    def note_events(self, block: bytes) -> None:
        for event in sse.events(block):
            if b'"encrypted_content"' in event or b'"response"' in event:
                self.note(sse.parse(event))
