"""Packs opaque state (thinking signatures, thought signatures, encrypted reasoning) for a client to carry.

A provider needs such state back on the next turn, and any other provider refuses it. Nothing is stored here:
the state and its issuer's name are packed into a token, which goes wherever the client's dialect has a field
that clients echo. The last resort is a tool call's id, which every client echoes. Any replica can therefore read it.

A token is `rotator1` followed by the base64 of a JSON list of states. It is itself valid, unpadded base64,
because Gemini's SDKs decode a signature and encode it again, in either alphabet.
"""

import base64
from dataclasses import dataclass

import orjson

PREFIX = "rotator1"
_ID_MARK = f"__{PREFIX}"
# Ids from version 0.1 carry a thought signature in base64. Ids from litellm carry one unencoded.
_OLD_ID_MARK = "__sig__"
LITELLM_ID_MARK = "__thought__"
# Gemini takes this in place of a signature, on a call that it did not make.
NO_SIGNATURE = "skip_thought_signature_validator"


@dataclass(frozen=True, slots=True)
class OpaqueState:
    """One piece of opaque state."""

    dialect: str  # the dialect whose format `data` is in
    data: str = ""  # empty for plain-text reasoning, in which case the state only records the issuer
    issuer: str = ""  # a provider's name; empty if the state reached the client as relayed bytes
    label: str = ""  # what the dialect needs to put it back: an item's id, a field's name, a kind of part
    text: str = ""  # the reasoning text, if the issuer needs it back verbatim

    @property
    def holds_state(self) -> bool:
        return bool(self.data or self.text)


def pack(states: list[OpaqueState], *, url_safe: bool = True) -> str:
    """Returns a token that holds the states."""
    content = orjson.dumps(
        [
            [opaque_state.dialect, opaque_state.data, opaque_state.issuer, opaque_state.label, opaque_state.text]
            for opaque_state in states
        ]
    )
    content += b" " * (-len(content) % 3)
    encode = base64.urlsafe_b64encode if url_safe else base64.b64encode
    return PREFIX + encode(content).decode()


def unpack(token: str) -> list[OpaqueState]:
    """Returns the states in a token. A damaged token gives none, and the conversation goes on without them."""
    try:
        rows = orjson.loads(base64.urlsafe_b64decode(token.removeprefix(PREFIX)))
        return [OpaqueState(*map(str, row)) for row in rows]
    except (ValueError, TypeError):
        return []


def read(state: str, dialect: str, *, label: str = "", text: str = "") -> list[OpaqueState]:
    """Returns the states in a field that holds either one of our tokens or a provider's own state."""
    if state.startswith(PREFIX):
        return unpack(state)
    return [OpaqueState(dialect, state, label=label, text=text)] if state else []


def join_id(call_id: str, states: list[OpaqueState]) -> str:
    """Returns a tool call's id with the states appended as a token."""
    return f"{call_id}__{pack(states)}" if states else call_id


def plain_id(call_id: str) -> str:
    """Returns a tool call's id without any state that was appended to it."""
    if "__" in call_id:
        for mark in (_ID_MARK, _OLD_ID_MARK, LITELLM_ID_MARK):
            call_id = call_id.partition(mark)[0]
    return call_id


def split_id(call_id: str) -> tuple[str, list[OpaqueState]]:
    """Returns a tool call's id as its provider made it, and the states that it carries."""
    plain = plain_id(call_id)
    carried = call_id[len(plain) :]
    if carried.startswith(_ID_MARK):
        return plain, unpack(carried.removeprefix("__"))
    if carried.startswith(_OLD_ID_MARK):
        try:
            signature = base64.urlsafe_b64decode(carried.removeprefix(_OLD_ID_MARK) + "==").decode()
        except ValueError:
            signature = ""
    else:
        signature = carried.removeprefix(LITELLM_ID_MARK)
    return plain, [OpaqueState("gemini", signature, label="call")] if signature else []
