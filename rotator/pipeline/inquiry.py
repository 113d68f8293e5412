"""Blame: gathering one request's refusals on one target, and acting on how the request ends."""

from rotator.failures import blame
from rotator.failures.blame import Refusal
from rotator.failures.classify import ClassifiedError
from rotator.failures.rules import KEY_FAULTS, LIMITS, Certainty, Kind
from rotator.pool.cooldowns import Cause, Cooldowns
from rotator.pool.lease import Lease
from rotator.pool.ratelimit.sizes import SMALL
from rotator.pool.upstream import Candidate


class Inquiry:
    """No key is held to account for an uncertain refusal until another key has answered the same request."""

    def __init__(self, candidate: Candidate, cooldowns: Cooldowns) -> None:
        self._upstream, self._health, self._cooldowns = candidate.upstream, candidate.upstream.health, cooldowns
        self._client = candidate.demand.client
        self._unexplained: dict[str, tuple[Lease, Refusal]] = {}  # each key's last, the newest last
        self._likely: list[tuple[Lease, ClassifiedError]] = []  # whose words point to the key, but not for certain

    @property
    def witnesses(self) -> int:
        """How many keys have refused for no plain reason."""
        return len(self._unexplained)

    def refused(self, lease: Lease, verdict: ClassifiedError, now: float) -> None:
        key = lease.key.fingerprint
        if blame.is_unexplained(verdict) or _is_small_yet_too_big(lease, verdict):
            self._unexplained.pop(key, None)
            self._unexplained[key] = lease, Refusal(verdict, self._health.credit(key, lease.started))
            first = self._health.refused(key, self._client, now) == 1
            if first and verdict.client_error and self._upstream.served:
                self._upstream.rotation.give_next_turn(lease.key)  # the next request shows whether the key is sound
        elif blame.blames_the_key(verdict) and verdict.certainty is Certainty.LIKELY:
            self._likely.append((lease, verdict))

    def request_at_fault(self, suspected: bool) -> bool:
        return blame.request_at_fault([refusal for _, refusal in self._unexplained.values()], suspected)

    def answered(self, winner: Lease, now: float) -> None:
        """So the keys that refused were at fault."""
        for lease, verdict in self._likely:
            self._cooldowns.confirm(lease.key, self._upstream.model, lease.doubt)
            if verdict.kind not in LIMITS and not self._health.answered_after(lease.key.fingerprint, lease.started):
                lease.rest(Cause.of(verdict))
        for key, (lease, refusal) in self._unexplained.items():
            if key != winner.key.fingerprint and self._health.convict(key, self._client, lease.started, now):
                lease.rest(_cause(refusal.verdict)._replace(doubt=f"{lease.doubt}.{key}"))

    def unanswered(self, now: float) -> None:
        """If several keys refused, that says nothing against any one of them."""
        for key, (lease, refusal) in self._unexplained.items():
            if self.witnesses > 1:
                self._health.vindicate(key, now)
            if refusal.verdict.kind in KEY_FAULTS and self._health.only_refuses(key, now):
                lease.note_fault(Cause.of(refusal.verdict))  # it does not rest, but must not be called ready


def _is_small_yet_too_big(lease: Lease, verdict: ClassifiedError) -> bool:
    """No hold on size is so low, and the key may have no token quota at all."""
    return verdict.kind is Kind.TOO_BIG and lease.candidate.demand.tokens <= SMALL


def _cause(verdict: ClassifiedError) -> Cause:
    if verdict.kind in KEY_FAULTS:  # the first guess was right
        return Cause.of(verdict)
    how = f"with {verdict.status}" if verdict.replied else f"({verdict.kind.value})"
    return Cause(Kind.FAILING, f"It fails {how} where other keys answer.", None)
