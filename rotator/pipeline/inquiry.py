"""Blame: gathering one request's refusals on one target, and acting on how the request ends."""

from rotator.failures import blame
from rotator.failures.blame import Credit, Refusal
from rotator.failures.rules import KEY_FAULTS, LIMITS, Certainty, Kind
from rotator.failures.verdicts import Verdict
from rotator.pool.cooldowns import Cause
from rotator.pool.lease import Lease
from rotator.pool.state import State
from rotator.pool.upstream import Candidate


class Inquiry:
    """No key is held to account for an unexplained refusal until another key has answered the same request."""

    def __init__(self, state: State, candidate: Candidate, set_aside: float) -> None:
        self._state, self._set_aside = state, set_aside
        self._upstream, self._health, self._client = (
            candidate.upstream,
            candidate.upstream.health,
            candidate.demand.client,
        )
        self.unexplained: list[tuple[Lease, Refusal]] = []
        self._resting: list[tuple[Lease, Refusal]] = []  # on words that are only likely to be true

    def refused(self, lease: Lease, verdict: Verdict, now: float) -> None:
        key = lease.key.fingerprint
        refusal = Refusal(verdict, self._health.credit(key, lease.started))
        if blame.is_unexplained(verdict):
            self.unexplained.append((lease, refusal))
            if self._health.refused(key, now) == 1 and verdict.objection and self._upstream.served:
                self._upstream.rotation.give_next_turn(lease.key)  # the next request shows whether the key is sound
        elif blame.rests_at_once(verdict) and verdict.certainty is Certainty.LIKELY:
            if self._health.refused(key, now) > 1:  # it has said so before, with no answer since
                refusal = Refusal(verdict, Credit.DOUBTED)
            self._resting.append((lease, refusal))

    def request_at_fault(self, suspected: bool) -> bool:
        # A key that was asked twice is still one witness.
        by_key = {lease.key.fingerprint: refusal for lease, refusal in self.unexplained[:-1]}
        last, refusal = self.unexplained[-1]
        by_key.pop(last.key.fingerprint, None)
        return blame.request_at_fault([*by_key.values(), refusal], suspected)

    def answered(self, winner: Lease, now: float) -> None:
        """So the keys that refused were at fault."""
        for lease, _ in self._resting:
            self._state.cooldowns.confirm(lease.key, self._upstream.model, lease.doubt)
        for lease, (verdict, _) in self.unexplained:
            key = lease.key.fingerprint
            if key != winner.key.fingerprint and self._health.convict(key, self._client, lease.started, now):
                lease.rest(_cause(verdict, f"{lease.doubt}.{key}"), self._set_aside)

    def unanswered(self, now: float) -> None:
        """No key of this target answered, so undo what the request caused if the fault looks like its own."""
        resting = [(lease, refusal) for lease, refusal in self._resting if refusal.verdict.kind not in LIMITS]
        if resting and blame.refused_alike([refusal for _, refusal in resting]):
            lease, _ = resting[0]
            lease.undo(lease.doubt)
        if len({lease.key.fingerprint for lease, _ in self.unexplained}) > 1:
            for lease, _ in self.unexplained:
                self._health.vindicate(lease.key.fingerprint, now)


def _cause(verdict: Verdict, doubt: str) -> Cause:
    if verdict.kind in KEY_FAULTS:  # the first guess was right
        return Cause(verdict.kind, verdict.summary, None, doubt)
    how = f"with {verdict.status}" if verdict.replied else f"({verdict.kind.value})"
    return Cause(Kind.FAILING, f"It fails {how} where other keys answer.", None, doubt)
