"""Lets replicas take turns on an account with little room, since each hears of the others' calls only after a delay."""

from math import inf

from rotator.pool.ratelimit.history import CallSample

TURN = 2.0  # seconds
MIN_DELAY_SECONDS, MAX_DELAY_SECONDS = 0.01, 0.5
PEER_TIMEOUT_SECONDS = 60.0  # a replica that is silent for this long is assumed to have gone


def turn_at(moment: float) -> int:
    return int(moment / TURN)


def better_claim(claim: CallSample | None, call: CallSample) -> CallSample:
    """Returns whichever call holds the turn: the one in the later turn or, within one turn, the one sent first."""
    return min(claim or call, call, key=lambda call: (-turn_at(call.sent), call.sent))


class Turns:
    """Orders the replicas that use one target. The order comes from the clock, so they agree on it without messages.

    Each replica waits one round trip for each replica ahead of it. So a replica with nothing to send delays the others
    only briefly.
    """

    def __init__(self, replica: str) -> None:
        self._replica = replica
        self.peers: dict[str, float] = {}  # when each was last heard of
        self._delay = MIN_DELAY_SECONDS  # how long a message takes to arrive; it rises at once and decays slowly

    @property
    def round_trip(self) -> float:
        """The seconds for a message to reach a peer, and for the peer's next message to come back."""
        return 2 * self._delay if self.peers else 0.0

    def heard_of(self, replica: str, happened: float, now: float) -> None:
        self.peers[replica] = now
        # An older event is replayed history, and says nothing of the delay.
        if (age := now - happened) < MAX_DELAY_SECONDS:
            self._delay = max(1.25 * age, 0.97 * self._delay, MIN_DELAY_SECONDS)

    def give_way(self, opening: float, claim: CallSample | None) -> float:
        """Returns the seconds that this replica must wait after `opening`, the time at which a call could go.

        `claim` is the call that claimed the latest turn.
        """
        if not self.peers or abs(opening) == inf:
            return 0.0
        turn, replicas = turn_at(opening), sorted([self._replica, *self.peers])
        first = turn % len(replicas)
        if claim and turn_at(claim.sent) == turn and (caller := claim.replica or self._replica) in replicas:
            first = replicas.index(caller)  # whoever has taken a turn keeps it
        return self.round_trip * ((replicas.index(self._replica) - first) % len(replicas))

    def forget_silent(self, now: float) -> None:
        self.peers = {peer: heard for peer, heard in self.peers.items() if heard > now - PEER_TIMEOUT_SECONDS}
