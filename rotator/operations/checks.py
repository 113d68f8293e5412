"""Checks keys with requests that cost nothing.

A key is reported to work only if its provider rejects a made-up key, and real calls have shown no problem with it.
"""

import asyncio
import math
import random
import re
import string
from dataclasses import replace
from datetime import timedelta

from rotator.catalog.key_check import FINDINGS, KeyCheckResult, check_key
from rotator.failures.rules import Kind
from rotator.model.key import Key
from rotator.pool.status import Row
from rotator.routing.provider import Provider
from rotator.transports.http import HttpTransport

MAX_CHECKS_AT_ONCE = 64
MIN_MADE_UP_LENGTH = 24  # so that it cannot be a real key by chance

_PREFIX = re.compile(r"AIza|(?:[a-z][a-z0-9]{0,5}[-_]){0,3}")
_CLASSES = (string.digits, "abcdef", string.ascii_lowercase, string.ascii_uppercase)
_USED_UP = (Kind.NO_CREDIT, Kind.QUOTA)


async def ask_providers(http: HttpTransport, entries: list[tuple[Provider, Key]]) -> list[KeyCheckResult]:
    """Asks each key's provider whether the key is valid, and returns the findings in order.

    Many servers list their models to anyone, so a provider that accepts a key is also sent a made-up one as a control.
    """
    turns = asyncio.Semaphore(MAX_CHECKS_AT_ONCE)

    async def ask(provider: Provider, key: Key) -> KeyCheckResult:
        async with turns:
            return await check_key(http, provider, key)

    findings = await asyncio.gather(*(ask(*entry) for entry in entries))
    accepted = {
        provider: key for (provider, key), found in zip(entries, findings, strict=True) if found.name == "works"
    }
    controls = await asyncio.gather(*(ask(provider, _made_up(key)) for provider, key in accepted.items()))
    confirmed = dict(zip(accepted, map(_finding_from_control, controls), strict=True))
    return [
        confirmed[provider] if found.name == "works" else found
        for (provider, _), found in zip(entries, findings, strict=True)
    ]


def with_known_state(found: KeyCheckResult, state: Row) -> KeyCheckResult:
    """Returns the finding, corrected by what real calls have shown. `state` is the key's row in the admin API."""
    if found.name not in ("works", "cannot be told"):
        return found
    # A free check shows that a key exists, which disproves an old rejection and nothing else.
    kinds = (*_USED_UP, Kind.RATE) if found.name == "works" else (*_USED_UP, Kind.BAD_KEY)
    parts = [part for kind in kinds for part in (state, *state["models"]) if part["reason"] == kind]
    if not parts:
        return found
    part = parts[0]
    if part is not state and state["state"] == "ready":  # it serves some other model
        return KeyCheckResult(found.name, f"{found.reason} {_describe(part)}".strip())
    return KeyCheckResult(FINDINGS[Kind(part["reason"])], _describe(part))


def _finding_from_control(control: KeyCheckResult) -> KeyCheckResult:
    """Returns the finding for the keys that a provider accepted, from its answer to a made-up one."""
    if control.name == "rejected" or control.status in (401, 403):
        return KeyCheckResult("works")
    if control.name == "works":
        return KeyCheckResult("cannot be told", "The server is up, but it answers this check for a made-up key too.")
    return KeyCheckResult(
        "cannot be told", f"The server did not say whether it rejects a made-up key. {control.reason}"
    )


def _made_up(key: Key) -> Key:
    """Returns a random key of the same form, so that a server that checks only a key's form accepts it too."""
    prefix = found[0][: len(key.secret) // 3] if (found := _PREFIX.match(key.secret)) else ""
    rest = key.secret[len(prefix) :].ljust(MIN_MADE_UP_LENGTH, "z")
    drawn = (random.choice(next((group for group in _CLASSES if char in group), char)) for char in rest)
    return replace(key, secret=prefix + "".join(drawn))


def _describe(part: Row) -> str:
    word = "spent" if part["reason"] in _USED_UP else FINDINGS[Kind(part["reason"])]
    model = f" for {part['model']}" if "model" in part else ""
    left = (
        f", and is tried again in {timedelta(seconds=math.ceil(part['seconds_left']))}" if part["seconds_left"] else ""
    )
    return f"It is known to be {word}{model}{left}. {part['detail'] or ''}".strip()
