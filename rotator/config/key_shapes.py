"""Tells a provider key from the words, names and ids around it, by its form alone."""

import re
from enum import IntEnum

from rotator.config.variables import PLACEHOLDER

MAX_KEY_LENGTH = 4096
MIN_KEY_LENGTH = 16  # for a key that a provider issues

# The prefixes that identify a key's provider. Some keys have no prefix, and PREFIX adds some that identify none here.
PROVIDER_BY_PREFIX = {
    "AIza": "gemini",
    "sk-ant-": "anthropic",
    "sk-or-": "openrouter",
    "sk-proj-": "openai",
    "sk-svcacct-": "openai",
    "gsk_": "groq",
    "xai-": "xai",
    "hf_": "huggingface",
    "csk-": "cerebras",
    "nvapi-": "nvidia",
    "jina_": "jina",
    "pa-": "voyage",
    "fw_": "fireworks",
    "tgp_": "together",
    "cpk_": "chutes",
}
PREFIX = re.compile("|".join([*PROVIDER_BY_PREFIX, r"sk-|AQ\.|pplx-|ABSK"]))
_CHARACTERS = re.compile(r"[\w.:/+=-]+", re.ASCII)
_ADDRESS = re.compile(
    r"://|^www\.|^[~.]+/|^/[a-z]+/[a-z]+/|@[\w-]+\.\w|^[\w.-]+\.(?:com|ai|io|net|org|dev|co)(?:[:/]|$)"
)
_MASK = re.compile(r"\*\*|\.\.\.|[…•●·∙]|^(?:[a-z0-9]{1,6}[-_]|AIza){0,3}(?:xxxx|XXXX)")
_EXAMPLE = re.compile(
    r"(?:^|[-_])(?:your|my[-_]?api|insert|paste|replace)(?:[-_]|api|key)|[-_]here$|^\$[{A-Z]|^%\w+%$|redacted"
    r"|^(?:changeme|todo|none|null|bearer)$",
    re.IGNORECASE,
)
_OTHER_ID = re.compile(r"org[-_]|proj_|\d{4}-\d\d-\d\d|(?=\w++$)(?i:\w*api_?key)|[A-Z][A-Z0-9]*(?:_[A-Z0-9]{1,16})+$")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_LONG_RUN = re.compile(r"[A-Za-z0-9]{28}")
_CHANGE_OF_CLASS = re.compile(r"[a-z](?=[A-Z])|[A-Za-z](?=\d)|\d(?=[A-Za-z])")


class Likeness(IntEnum):
    """How much a word looks like a key. Of the words on one line, only the likeliest are taken."""

    NONE = 0
    CHOSEN = 1  # it may be a key that a person chose for their own server, or just a label
    UUID = 2  # some providers' keys are UUIDs, but so are many account ids
    ISSUED = 3  # it has a provider's prefix, or looks random


def likeness(word: str) -> Likeness:
    """Returns how much a word looks like a key."""
    if why_not_a_key(word) or not _CHARACTERS.fullmatch(word) or _OTHER_ID.match(word):
        return Likeness.NONE
    if len(word) >= MIN_KEY_LENGTH:
        if _UUID.fullmatch(word):
            return Likeness.UUID
        if PREFIX.match(word) or _LONG_RUN.search(word) or len(_CHANGE_OF_CLASS.findall(word)) >= 6:
            return Likeness.ISSUED
    is_mixed = len(word) >= 10 and re.search(r"\d", word) and re.search("[A-Za-z]", word)
    return Likeness.CHOSEN if is_mixed else Likeness.NONE


def issuer(word: str) -> str | None:
    """Returns the provider that issued a key, if the prefix identifies one."""
    return next((provider for prefix, provider in PROVIDER_BY_PREFIX.items() if word.startswith(prefix)), None)


def why_not_a_key(word: str) -> str | None:
    """Returns why the word cannot be a key, even as the value of a key variable, or None if it can be one."""
    if len(word) > MAX_KEY_LENGTH:
        return f"more than {MAX_KEY_LENGTH:,} characters in a row"
    if _ADDRESS.search(word):
        return "an address, not a key"
    if _MASK.search(word) or _EXAMPLE.search(word) or PLACEHOLDER.fullmatch(word):
        return "a placeholder, or a key that is masked or cut short"
    if not re.fullmatch(r"[!-~]+", word):
        return "a character that no key has"
    return None
