"""Keeping keys out of what is shown and stored."""

import re

# A shorter key is a placeholder such as "ollama", and a model may well say that word.
SHORTEST_SECRET = 16

_ACCOUNT_IDS = re.compile(
    r"\borg[-_][A-Za-z0-9]{16,}|\bproj_[A-Za-z0-9]{16,}|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"
    r"|\b[\w-]{2,24}\*{3,200}[\w-]{2,8}|(?<=[?&]key=)[\w%-]+|\bAIza[\w-]{30,}|\b(?:sk-|gsk_|xai-|hf_)[\w-]{20,}"
)


def redact(text: str, secret: str) -> str:
    """`text` without the key, other things that look like keys, or account ids."""
    if len(secret) >= 4:
        text = text.replace(secret, "[redacted]")
    return _ACCOUNT_IDS.sub("[redacted]", text)


def scrub(body: bytes, secret: str) -> bytes:
    """A successful reply without the key. Anything else in it is the caller's, and stays."""
    return body.replace(secret.encode(), b"[redacted]") if len(secret) >= SHORTEST_SECRET else body
