"""Remembers which calls were too large for a key's tokens-per-minute limit, so that an alias can skip the model."""

from math import inf
from typing import NamedTuple

from cachetools import FIFOCache

from rotator.failures.demand import Demand

REMEMBERED = 3600  # seconds, after which the key's tier may have changed
MAX_CEILINGS = 10_000


class _Ceiling(NamedTuple):
    """What one "request too large" error showed."""

    refused: int  # tokens of the prompt and the cap together
    stated: float  # the limit, if the error gave it
    until: float


class TokenCeilings:
    """The request sizes that one target has rejected as too large.

    Each applies only to the client that got the error, since a client can make a large request look small.
    """

    def __init__(self) -> None:
        self._ceilings: FIFOCache[tuple[str, str], _Ceiling] = FIFOCache(MAX_CEILINGS)  # by quota group and client

    def record(self, group: str, client: str, size: int, stated: int | None, now: float) -> None:
        self._ceilings[group, client] = _Ceiling(size, stated or inf, now + REMEMBERED)

    def forbid(self, group: str, demand: Demand, size: int, now: float) -> bool:
        """Returns whether a recent error shows that this call is too large for the quota group."""
        ceiling = self._ceilings.get((group, demand.client))
        return (
            ceiling is not None and now < ceiling.until and (size >= ceiling.refused or demand.tokens > ceiling.stated)
        )
