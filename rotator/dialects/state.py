"""Finds what only its issuer can read in relayed requests and replies: stored responses and opaque state."""

import re

from rotator.dialects import opaque
from rotator.dialects.fields import as_dict, dicts_in
from rotator.dialects.form import Json
from rotator.dialects.requests import digest

MAX_REFERENCES = 16  # pieces of opaque state that are looked up; the newest tell which key to use
_SIGNATURE = re.compile(rb'(?:ignature|"data)": ?"([\w+/=\\-]{1,262144}+)"')


def reference(issued: str) -> str:
    """Returns the digest under which the issuer of an id or of opaque state is remembered.

    It is the same for both base64 alphabets, because Google's SDKs echo state in the URL-safe one.
    """
    return digest(issued.replace("+", "-").replace("/", "_"))


def stored(body: Json) -> list[str]:
    """Returns the ids of the stored response and items that a Responses request depends on."""
    items = (item.get("id") for item in reversed(dicts_in(body.get("input"))) if is_reference(item))
    return _texts([body.get("previous_response_id"), *items])


def maybe_stored(body: Json) -> list[str]:
    """Returns the other ids in a Responses request that a provider looks up: reasoning, conversations, containers."""
    items = [item for item in dicts_in(body.get("input")) if not item.get("encrypted_content")]
    reasoning = [item.get("id") for item in items if item.get("type") == "reasoning"]
    containers = [tool.get("container") for tool in dicts_in(body.get("tools"))]
    containers += [as_dict(tool.get("environment")).get("container_id") for tool in dicts_in(body.get("tools"))]
    conversation = body.get("conversation")
    return _texts([*reasoning, *containers, conversation, as_dict(conversation).get("id")])


def is_reference(item: Json) -> bool:
    """Returns whether an input item refers to a stored one. For OpenAI, an item that has only an id does too."""
    return item.get("type") == "item_reference" or not (item.get("type") or item.get("role"))


def opaque_in(body: Json) -> list[str]:
    """Returns the opaque state that providers issued in a request of any dialect, from the newest turn back."""
    found = []
    for turn in reversed(dicts_in(body.get("input") or body.get("messages") or body.get("contents"))):
        if turn.get("encrypted_content"):
            found.append(turn["encrypted_content"])
        elif turn.get("role") in ("assistant", "model"):
            for name in ("content", "parts", "reasoning_details", "thinking_blocks"):
                found += [_state_of(part) for part in dicts_in(turn.get(name))]
    return _first_texts(found)


def _state_of(part: Json) -> object:
    return part.get("signature") or part.get("data") or part.get("thoughtSignature") or part.get("thought_signature")


def _first_texts(found: list[object]) -> list[str]:
    return _texts(found)[:MAX_REFERENCES]


def _texts(found: list[object]) -> list[str]:
    """Returns the values that are non-empty strings, except for our own tokens."""
    return [text for text in found if isinstance(text, str) and text and not text.startswith(opaque.PREFIX)]


def issued_by_response(event: Json) -> list[str]:
    """Returns the ids and opaque state in a Responses reply or event that a later request may refer to."""
    response = as_dict(event.get("response")) or event
    is_stored = response.get("store") is not False
    found = [response.get("id") if is_stored else None, as_dict(response.get("conversation")).get("id")]
    for item in [*dicts_in(response.get("output")), as_dict(event.get("item"))]:
        found += [item.get("encrypted_content"), item.get("id") if is_stored else None, item.get("container_id")]
    return _texts(found)


def signatures_in(content: bytes) -> list[str]:
    """Returns the opaque state in a reply or a block of events, in any dialect but Responses."""
    if content.rfind(b'ignature"') < 0 and content.rfind(b'"data"') < 0:  # far quicker than the pattern
        return []
    return _first_texts([found.replace(b"\\/", b"/").decode() for found in _SIGNATURE.findall(content)])
