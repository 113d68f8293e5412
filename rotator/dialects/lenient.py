"""Parses a provider's JSON even if it is slightly invalid, so that an answer that was paid for is not lost."""

import json
import sys
from typing import Any

import orjson

from rotator.dialects.fields import as_dict

# Python servers write these as log probabilities. OpenAI uses -9999 for a token that is all but impossible.
_CONSTANTS = {"-Infinity": -9999.0, "Infinity": sys.float_info.max, "NaN": None}


def json_object(content: bytes) -> dict[str, Any]:
    """Returns the parsed object, or an empty one if the content is not a JSON object."""
    return read(content)[0]


def read(content: bytes) -> tuple[dict[str, Any], bytes]:
    """Returns the parsed object, and its bytes as valid JSON. They are the same bytes unless they needed repair."""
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
