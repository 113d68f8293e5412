"""Finding, in relayed requests and replies, what only its issuer can read: stored responses and opaque state."""

import re

from rotator.dialects import seals
from rotator.dialects.fields import as_dict, dicts_in
from rotator.dialects.form import Json
from rotator.dialects.requests import digest

MOST_REFERENCES = 16
_SIGNATURE = re.compile(rb'(?:ignature|"data)": ?"([\w+/=\\-]{1,262144}+)"')


def reference(issued: str) -> str:
    """The name under which its issuer is remembered. Google's SDKs echo base64 in the other alphabet."""
    return digest(issued.replace("+", "-").replace("/", "_"))


def stored(body: Json) -> list[str]:
    """What a Responses request needs its provider to have kept."""
    items = (item.get("id") for item in reversed(dicts_in(body.get("input"))) if item.get("type") == "item_reference")
    return _newest([body.get("previous_response_id"), *items])


def sealed(body: Json) -> list[str]:
    """The opaque state in a request of any dialect, as a provider issued it. The newest comes first."""
    found = []
    for turn in reversed(dicts_in(body.get("input") or body.get("messages") or body.get("contents"))):
        if turn.get("encrypted_content"):
            found.append(turn["encrypted_content"])
        elif turn.get("role") in ("assistant", "model"):
            for name in ("content", "parts", "reasoning_details", "thinking_blocks"):
                found += [_state_of(part) for part in dicts_in(turn.get(name))]
    return _newest(found)


def _state_of(part: Json) -> object:
    return part.get("signature") or part.get("data") or part.get("thoughtSignature") or part.get("thought_signature")


def _newest(found: list[object]) -> list[str]:
    own = [text for text in found if isinstance(text, str) and text and not text.startswith(seals.PREFIX)]
    return own[:MOST_REFERENCES]


def issued_by_response(event: Json) -> list[str]:
    """What a Responses reply or event hands out that a later request may refer to."""
    response = as_dict(event.get("response")) or event
    found = [response.get("id")] if response.get("store") is not False else []
    for item in [*dicts_in(response.get("output")), as_dict(event.get("item"))]:
        found += [item.get("encrypted_content"), item.get("id") if item.get("type") == "reasoning" else None]
    return _newest(found)


def signatures_in(content: bytes) -> list[str]:
    """The opaque state in a reply or in events of the other dialects."""
    if content.rfind(b'ignature"') < 0 and content.rfind(b'"data"') < 0:  # far quicker than the pattern
        return []
    return _newest([found.replace(b"\\/", b"/").decode() for found in _SIGNATURE.findall(content)])
