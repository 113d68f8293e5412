"""Remembers the rewrites that got a request accepted, so that later requests need no second call."""

from collections.abc import Iterable

from cachetools import FIFOCache

from rotator.clock import Clock
from rotator.dialects.rewrites import Rewrite
from rotator.routing.provider import Target

REMEMBERED = 3600  # seconds
MAX_TARGETS = 1024
MAX_PER_TARGET = 64  # pairs of an override and a client

Override = tuple[str, Rewrite]  # a route, and a rewrite that applies on it


class LearnedOverrides:
    """The rewrites that have been learned for each target.

    An override applies only to the client whose request caused it, and to all once a second client needs it too. So no
    client can have a field dropped from the requests of others. Using an override does not renew it: once it expires,
    the next request is sent without it.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._expiries: FIFOCache[tuple[str, str, str], dict[tuple[Override, str], float]] = FIFOCache(MAX_TARGETS)

    def recall(self, target: Target, client: str) -> set[Override]:
        """Returns the unexpired overrides that apply to this client's requests to the target."""
        known = self._expiries.get(_name(target))
        if not known:
            return set()
        now, overrides, seen = self._clock.now(), set(), set()
        for (override, reporter), expires in list(known.items()):  # copied, as this may run in another thread
            if expires > now:
                if reporter == client or override in seen:
                    overrides.add(override)
                seen.add(override)
        return overrides

    def learn(self, target: Target, client: str, overrides: Iterable[Override]) -> None:
        known = self._expiries.pop(_name(target), {})
        for override in overrides:
            known.pop((override, client), None)
            known[override, client] = self._clock.now() + REMEMBERED
        self._expiries[_name(target)] = dict(list(known.items())[-MAX_PER_TARGET:])


def _name(target: Target) -> tuple[str, str, str]:
    return target.provider.name, target.provider.base, target.model
