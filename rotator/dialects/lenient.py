"""Reading a provider's JSON, which is not always valid. An answer that has been paid for is not refused for that."""

import json
import sys
from typing import Any

import orjson

from rotator.dialects.fields import as_dict

# Python servers write these for a log probability. OpenAI's own word for "as good as impossible" is -9999.
_CONSTANTS = {"-Infinity": -9999.0, "Infinity": sys.float_info.max, "NaN": None}


def json_object(content: bytes) -> dict[str, Any]:
    """Empty if it is no JSON object."""
    return read(content)[0]


def read(content: bytes) -> tuple[dict[str, Any], bytes]:
    """A JSON object, and bytes for it that any client can parse: the same bytes, unless they needed mending."""
    try:
        return as_dict(orjson.loads(content)), content
    except orjson.JSONDecodeError:
        pass
    if not content[:64].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        return {}, content
    try:
        value = json.loads(content.decode("utf-8-sig", "replace"), parse_constant=_CONSTANTS.get, strict=False)
        # Half of a surrogate pair, left where a token limit cut an emoji, becomes U+FFFD.
        text = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return as_dict(orjson.loads(text)), text.encode()
    except (ValueError, RecursionError):
        return {}, content


def is_json(text: str) -> bool:
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return False
    return True
