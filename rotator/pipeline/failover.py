"""Where a request goes after a failure: the next key, the next target, a pause, or back to its caller."""

from collections import Counter
from math import inf
from typing import Any

from rotator.errors import RotatorError
from rotator.failures import blame
from rotator.failures.classify import ClassifiedError
from rotator.failures.rules import ClientError, Kind
from rotator.pipeline import errors
from rotator.pipeline.attempt import Call
from rotator.pipeline.inquiry import Inquiry
from rotator.pipeline.trial import MISSES, Trial
from rotator.pool.demand import Unavailable
from rotator.pool.lease import Lease
from rotator.pool.pool import Pool
from rotator.pool.upstream import Candidate

APPEALS = 2  # keys whose rest one request may cut short
KEEPS_ITS_PLACE = 2  # refusals; after more it may be the request that draws them, so others go first


class Failover:
    """One request's way through its candidates. A request that is answered at once needs no trial."""

    def __init__(self, pool: Pool, call: Call[Any], candidates: list[Candidate], deadline: float) -> None:
        self._pool, self._call, self._first, self.deadline = pool, call, candidates[0], deadline
        self._open = list(candidates)
        self._trials: dict[Candidate, Trial] = {}
        self._errors: dict[Candidate, RotatorError] = {}  # what each target's failures come to
        self._last: ClassifiedError | None = None
        self._appeals_left = APPEALS

    def ordered(self, now: float) -> list[Candidate]:
        """The alias's order, but last come targets that are in an outage or have failed this request."""
        if len(self._open) == 1:
            return self._open

        def trouble(candidate: Candidate) -> tuple[int, bool]:
            trial = self._trials.get(candidate)
            setbacks = trial.setbacks if trial else 0
            return setbacks, candidate.upstream.outage.avoided(candidate.demand.client, now)

        return sorted(self._open, key=trouble)

    def next_repeat(self) -> float:
        """When a key that has failed may next be asked again; never, if none may."""
        return min((self._trials[one].repeat_at for one in self._open if one in self._trials), default=inf)

    def allow_repeats(self, due: float, now: float) -> None:
        for candidate in self._open:
            if (trial := self._trials.get(candidate)) and trial.repeat_at <= due:
                trial.allow_repeat(now)

    def last_resort(self, now: float) -> bool:
        """Open the keys that are held back only on suspicion. True if there are any."""
        if self._appeals_left and any(one.upstream.appeal(one.demand, now) for one in self._open):
            self._appeals_left -= 1
            return True
        opened = False
        for candidate in self._open:
            reasons = candidate.unavailable.reasons if candidate.unavailable else {}
            if not candidate.demand.last_resort and (reasons.get(Kind.HANGING) or reasons.get(Kind.BUSY)):
                candidate.demand.last_resort = opened = True
        return opened

    def refused(self, lease: Lease, verdict: ClassifiedError, now: float) -> None:
        """Raises the caller's error if nothing is left to try."""
        candidate, call, self._last = lease.candidate, self._call, verdict
        if candidate not in self._trials:
            inquiry = Inquiry(candidate, self._pool.state.cooldowns)
            self._trials[candidate] = Trial(candidate, inquiry, self.deadline)
        known_bad_key = candidate.upstream.health.is_suspect(lease.key.fingerprint) and candidate in self._errors
        if (verdict.kind in MISSES or not blame.blames_the_key(verdict)) and not known_bad_key:
            self._errors[candidate] = errors.from_verdict(verdict, candidate.target)
        if self._trials[candidate].refused(lease, verdict, now, divisible=call.divisible, suspected=call.suspected):
            if candidate.demand.refusals > KEEPS_ITS_PLACE and verdict.unit != "requests":
                self._pool.to_the_back([candidate])
            return
        # A fallback may call a history malformed that the first choice accepts.
        malformed = verdict.client_error is ClientError.MALFORMED and candidate is self._first
        if malformed or verdict.client_error is ClientError.POLICY:
            raise errors.from_verdict(verdict, candidate.target)
        self._open.remove(candidate)
        if not self._open:
            raise self._most_telling()

    def give_up(self, now: float) -> RotatorError:
        """The error for a request that no key can take in time."""
        refusal = errors.without_a_key({one.target: self._unavailable(one) for one in self._open}, now, self._last)
        if refusal.status == 429 or not self._errors:
            return refusal  # a key that could answer is only limited
        return self._most_telling()

    def conclude(self, winner: Lease | None) -> None:
        """Blame, now that it is known how the request ended."""
        for candidate, trial in self._trials.items():
            now = self._pool.state.now()
            if winner and candidate is winner.candidate:
                trial.answered(winner, now)
            else:
                trial.unanswered(now)

    def _unavailable(self, candidate: Candidate) -> Unavailable:
        # One that the pool never answered was still behind others in the queue.
        unavailable = candidate.unavailable or Unavailable(inf, Counter([Kind.BUSY]))
        trial = self._trials.get(candidate)
        said = Counter(trial.key_faults.values() if trial else ())
        return unavailable._replace(reasons=unavailable.reasons | said)

    def _most_telling(self) -> RotatorError:
        """A passing fault comes first, since sending the request again may then help."""
        errors = list(self._errors.values())
        return next((error for error in errors if error.status >= 500), errors[0])
