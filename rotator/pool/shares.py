"""Sharing a target's declared per-minute limits between the clients that use it.

Turns in the queue are not enough: a flood takes a whole minute's quota in its first second, and everyone
then waits for the minute to pass. So each client leaves room for what the others have lately asked for, up to
an equal share each.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rotator.limits.windows import Window
from rotator.pool.demand import Demand

HEADROOM = 1.5  # enough for a client to catch up on the requests that had to wait


@dataclass(slots=True)
class _Use:
    """One client's last minute, in one unit."""

    asked: Window = field(default_factory=Window)
    granted: Window = field(default_factory=Window)


class Shares:
    """Each client's use of one target."""

    def __init__(self, totals: Mapping[str, int]) -> None:
        """`totals` has rpm and tpm over all keys, where every key has them."""
        self.totals = totals
        self._uses: dict[str, dict[str, _Use]] = {name: {} for name in totals}

    def ask(self, demand: Demand, now: float) -> None:
        for name, uses in self._uses.items():
            uses.setdefault(demand.client, _Use()).asked.add(int(now) + 61, _amount(name, demand))
            for client in [client for client, use in uses.items() if use.asked.used(now) + use.granted.used(now) == 0]:
                del uses[client]

    def grant(self, demand: Demand, now: float) -> None:
        for name, uses in self._uses.items():
            uses.setdefault(demand.client, _Use()).granted.add(int(now) + 61, _amount(name, demand))

    def free_at(self, demand: Demand, now: float) -> float:
        latest = now
        for name, uses in self._uses.items():
            if len(uses) < 2 or not (own := uses.get(demand.client)):
                continue
            total, amount = self.totals[name], _amount(name, demand)
            asked = [use.asked.used(now) for use in uses.values() if use is not own]
            kept = sum(min(HEADROOM * theirs, total / len(uses)) for theirs in asked)
            latest = max(latest, own.granted.free_at(max(int(total - kept), amount), amount, now))
        return latest


def _amount(name: str, demand: Demand) -> int:
    return demand.tokens if name == "tpm" else demand.requests
