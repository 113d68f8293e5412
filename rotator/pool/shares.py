"""Shares a target's declared per-minute limits between the clients that use it.

Turns in the queue are not enough: a flood takes a whole minute's quota in its first second, and everyone
then waits for the minute to pass. So each client leaves room for what the others have lately asked for, up to
an equal share each.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf

from rotator.failures.demand import Demand, Room
from rotator.limits.window import Window

HEADROOM = 1.5  # enough for a client to catch up on the requests that had to wait
FADING = 0.8  # the weight that earlier calls keep each time another is added
DIVIDE_EVERY = 1.0  # seconds; dividing goes over every client, so it is not done for each request


@dataclass(slots=True)
class _Use:
    """One client's use of a limit in the last minute, by our estimates."""

    asked: Window = field(default_factory=Window)
    granted: Window = field(default_factory=Window)
    kept: float = 0.0  # the amount that other clients leave free for it
    # Decaying sums over its calls. The limit counts what a call really used, which may be several times its estimate.
    estimated: float = 1.0
    used: float = 1.0

    @property
    def factor(self) -> float:
        return self.used / self.estimated


class _Share:
    """Divides one limit between the clients."""

    def __init__(self, total: int) -> None:
        self._total, self._kept, self._divided_at = total, 0.0, -inf
        self._uses: defaultdict[str, _Use] = defaultdict(_Use)

    def ask(self, client: str, amount: int, now: float) -> None:
        self._uses[client].asked.add(int(now) + 61, amount)
        if now >= self._divided_at + DIVIDE_EVERY:
            self._divide(now)

    def grant(self, client: str, amount: int, now: float) -> None:
        self._uses[client].granted.add(int(now) + 61, amount)

    def settle(self, client: str, estimated: int, used: int) -> None:
        if use := self._uses.get(client):
            use.estimated, use.used = FADING * use.estimated + estimated, FADING * use.used + used

    def free_at(self, client: str, amount: int, now: float) -> float:
        own = self._uses.get(client)
        if own is None or self._kept <= own.kept:
            return now
        return own.granted.free_at(max(self._allowed(own), amount), amount, now)

    def left(self, client: str, now: float) -> float:
        own = self._uses.get(client)
        return max(self._allowed(own) - own.granted.used(now), 0) if own and self._kept > own.kept else inf

    def _allowed(self, own: _Use) -> int:
        return int((self._total - self._kept + own.kept) / own.factor)

    def _divide(self, now: float) -> None:
        for client in [client for client, use in self._uses.items() if not use.asked.used(now) + use.granted.used(now)]:
            del self._uses[client]
        for use in self._uses.values():
            use.kept = min(HEADROOM * use.asked.used(now) * use.factor, self._total / len(self._uses))
        self._kept, self._divided_at = sum(use.kept for use in self._uses.values()), now


class Shares:
    """Tracks each client's use of one target, and says when a client must wait to leave room for the others."""

    def __init__(self, totals: Mapping[str, int]) -> None:
        """`totals` holds the sums of rpm and tpm over all keys. It omits a limit that some key lacks."""
        self._shares = {name: _Share(total) for name, total in totals.items()}

    def ask(self, demand: Demand, now: float) -> None:
        """Records a request that has arrived, whether or not it will get a key."""
        for name, share in self._shares.items():
            share.ask(demand.client, _amount(name, demand), now)

    def grant(self, demand: Demand, now: float) -> None:
        """Records a call that got a key."""
        for name, share in self._shares.items():
            share.grant(demand.client, _amount(name, demand), now)

    def settle(self, demand: Demand, tokens: int) -> None:
        """Notes how many tokens a call has used."""
        if share := self._shares.get("tpm"):
            share.settle(demand.client, demand.tokens, tokens)

    def free_at(self, demand: Demand, now: float) -> float:
        """Returns when the client's share will have room for the call."""
        times = (share.free_at(demand.client, _amount(name, demand), now) for name, share in self._shares.items())
        return max(times, default=now)

    def room(self, granted: Demand, now: float) -> Room:
        """Returns the most that a call which has been granted could grow to."""
        most = {name: _amount(name, granted) + share.left(granted.client, now) for name, share in self._shares.items()}
        return Room(most.get("rpm", inf), most.get("tpm", inf))


def _amount(name: str, demand: Demand) -> int:
    return demand.tokens if name == "tpm" else demand.requests
