"""Limits that nobody declared, learned from headers and refusals."""

import random
from collections import OrderedDict
from collections.abc import Mapping
from math import inf
from typing import Any

from rotator.failures.rules import Kind
from rotator.failures.verdicts import Verdict
from rotator.pool.demand import Demand, Room
from rotator.pool.journal import Fact, Journal
from rotator.pool.pacing.pace import Pace

MOST_PACERS = 1024


class Permit:
    """One call's place in its group's pace."""

    def __init__(self, pace: Pace, demand: Demand, now: float) -> None:
        self._pace, self._requests, self._tokens, self._started = pace, demand.requests, demand.tokens, now
        self._serial = pace.admit(demand.requests, demand.tokens, now)

    def room(self, now: float) -> Room:
        requests, tokens = [inf], [inf]
        for allowance in self._pace.allowances.values():
            fresh = now < allowance.seen + allowance.reset
            left = allowance.left + (self._tokens if allowance.tokens else self._requests)
            if (most := left if fresh else allowance.limit) > 0:
                (tokens if allowance.tokens else requests).append(most)
        return Room(min(requests), min(tokens))

    def resize(self, requests: int, tokens: int) -> None:
        self._pace.charge(requests - self._requests, tokens - self._tokens)
        self._requests, self._tokens = requests, tokens

    def answered(self, headers: Mapping[str, str], now: float) -> None:
        self._pace.answered(self._serial, headers, now)
        if self._started > self._pace.struck:
            self._pace.strikes = 0

    def refused(self, verdict: Verdict, now: float) -> float | None:
        """The seconds that the whole group rests, if it does."""
        pace = self._pace
        if verdict.kind is Kind.TOO_BIG:
            return None
        # Fifty calls that were refused together are one strike, not fifty.
        if self._started > pace.struck:
            pace.strikes, pace.struck = pace.strikes + 1, now
        doubling = 2.0 ** min(max(pace.strikes - 1, 0), 6)
        rest = doubling * random.uniform(1, 1.25) if verdict.wait is None else max(verdict.wait, 0.05 * doubling)
        pace.refused(now + rest, now)
        return rest

    def ended(self, tokens: int | None, now: float) -> None:
        self._pace.abandoned(self._serial)

    def cancel(self) -> None:
        """The call was never made. `ended` follows."""
        self.resize(0, 0)


class Pacer:
    """The paces of one target's quota groups."""

    def __init__(self) -> None:
        self.paces: dict[str, Pace] = {}

    def account(self, group: str) -> str:
        return group

    def blocking(self, group: str, requests: int, tokens: int, now: float) -> tuple[float, Kind | None]:
        pace = self.paces.get(group)
        return pace.blocking(requests, tokens, now) if pace else (now, None)

    def admit(self, group: str, demand: Demand, now: float) -> Permit:
        return Permit(self.paces.get(group) or self.paces.setdefault(group, Pace()), demand, now)

    def describe(self, group: str, now: float) -> dict[str, Any]:
        """Fields for a model's row in /admin/keys. `quota` is added to the declared limits."""
        allowances = self.paces[group].allowances if group in self.paces else {}
        return {
            "quota": [
                {"name": _short(header), "limit": seen.limit, "left": max(seen.left, 0), "learned": True}
                for header, seen in allowances.items()
                if now < seen.seen + seen.reset
            ]
        }


def _short(header: str) -> str:
    return header.partition("-ratelimit-")[2].replace("remaining-", "").replace("-remaining", "")


class Pacing:
    """Every target's pacer."""

    def __init__(self, journal: Journal) -> None:
        self._pacers: OrderedDict[tuple[str, str], Pacer] = OrderedDict()

    def of(self, provider: str, model: str) -> Pacer:
        if len(self._pacers) >= MOST_PACERS:
            self._pacers.popitem(last=False)
        return self._pacers.setdefault((provider, model), Pacer())

    def apply(self, fact: Fact, now: float) -> bool:
        return False

    def reset(self, group: str) -> None:
        for pacer in self._pacers.values():
            pacer.paces.pop(group, None)

    def sweep(self, now: float) -> None:
        return None
