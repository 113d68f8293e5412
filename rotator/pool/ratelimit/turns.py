"""Lets replicas take turns where an account has little room, since they hear of each other's calls late."""

from math import inf

from rotator.pool.ratelimit.history import CallSample

TURN = 2.0  # seconds
MIN_DELAY_SECONDS, MAX_DELAY_SECONDS = 0.01, 0.5
SILENCE = 60.0  # after which a replica is taken to have gone


def turn_at(moment: float) -> int:
    return int(moment / TURN)


def better_claim(claim: CallSample | None, call: CallSample) -> CallSample:
    """Returns the first call of the latest turn."""
    return min(claim or call, call, key=lambda call: (-turn_at(call.sent), call.sent))


class Turns:
    """The replicas that use one target. The clock says who goes first, so all agree without a word.

    Each leaves those ahead of it time to be heard from, so one with nothing to send delays the others by a moment.
    """

    def __init__(self, replica: str) -> None:
        self._replica = replica
        self.peers: dict[str, float] = {}  # when each was last heard of
        self._delay = MIN_DELAY_SECONDS  # for news to arrive: it rises at once, and sinks slowly

    @property
    def round_trip(self) -> float:
        """For news to reach a peer, and for news of what it then does to come back."""
        return 2 * self._delay if self.peers else 0.0

    def heard_of(self, replica: str, happened: float, now: float) -> None:
        self.peers[replica] = now
        if (age := now - happened) < MAX_DELAY_SECONDS:  # or else it is told as history
            self._delay = max(1.25 * age, 0.97 * self._delay, MIN_DELAY_SECONDS)

    def give_way(self, opening: float, claim: CallSample | None) -> float:
        """Returns the seconds that this replica waits once a call could go. `claim` last took a turn."""
        if not self.peers or abs(opening) == inf:
            return 0.0
        turn, replicas = turn_at(opening), sorted([self._replica, *self.peers])
        first = turn % len(replicas)
        if claim and turn_at(claim.sent) == turn and (caller := claim.replica or self._replica) in replicas:
            first = replicas.index(caller)  # whoever has taken a turn keeps it
        return self.round_trip * ((replicas.index(self._replica) - first) % len(replicas))

    def forget_silent(self, now: float) -> None:
        self.peers = {peer: heard for peer, heard in self.peers.items() if heard > now - SILENCE}
