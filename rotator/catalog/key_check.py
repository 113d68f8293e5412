"""Asks a provider whether a key works, with a call that costs nothing."""

import asyncio
import time
from typing import NamedTuple

from rotator.dialects.fields import as_dict
from rotator.dialects.lenient import json_object
from rotator.failures.classify import Failure, classify
from rotator.failures.rules import Kind
from rotator.model.key import Key
from rotator.routing.provider import Provider
from rotator.transports.http import HttpTransport

TIMEOUT = 15  # seconds
FINDINGS = {Kind.BAD_KEY: "rejected", Kind.NO_CREDIT: "out of credit", Kind.RATE: "limited", Kind.QUOTA: "spent"}


class KeyCheckResult(NamedTuple):
    """The result of checking a key."""

    name: str  # "works", "cannot be told", or one of FINDINGS
    reason: str = ""
    status: int | None = None  # of the provider's error
    kind: Kind | None = None  # the kind of failure, if there was one


async def check_key(http: HttpTransport, provider: Provider, key: Key) -> KeyCheckResult:
    """Makes the provider's free call with the key, and returns the result.

    "works" means only that this call succeeded.
    """
    route = provider.profile.key_check
    if route and route != "models" and provider.base != provider.profile.base:
        route = "models" if route in provider.profile.paths else route
    if not route or not provider.base:
        return KeyCheckResult("cannot be told", "This provider has no free check.")
    try:
        async with asyncio.timeout(TIMEOUT):
            answer = json_object(await http.get(provider, key, route, {}))
    except TimeoutError:
        return KeyCheckResult("cannot be told", "No answer in time.", kind=Kind.UNREACHABLE)
    except Failure as failure:
        error = classify(failure, time.time(), secrets=key.secrets)
        return KeyCheckResult(FINDINGS.get(error.kind, "cannot be told"), error.message, error.status, error.kind)
    if answer.get("api_key_blocked") or answer.get("api_key_disabled"):
        return KeyCheckResult("rejected", "The key is blocked or disabled.", kind=Kind.BAD_KEY)
    if answer.get("team_blocked") or as_dict(answer.get("data")).get("limit_remaining") == 0:
        return KeyCheckResult("out of credit", "Its spending limit is reached.", kind=Kind.NO_CREDIT)
    return KeyCheckResult("works")
