"""Where a request goes after a failure: the next key, the next target, a pause, or back to its caller."""

import random
from dataclasses import dataclass
from math import inf

from rotator.errors import RotatorError
from rotator.failures.rules import CALLER_FAULTS, KEY_FAULTS, PROVIDER_FAULTS, Kind
from rotator.failures.verdicts import Verdict
from rotator.pipeline import refusals
from rotator.pool.lease import Lease
from rotator.pool.upstream import Candidate

# Seconds before each retry of a provider that failed, and how many retries each fault is worth.
BACKOFF = (0.0, 0.1, 0.4, 1.5, 4.0)
RETRIES = {Kind.DOWN: 5, Kind.UNREACHABLE: 3, Kind.EMPTY: 2, Kind.TIMEOUT: 1, Kind.BLOCKED: 0}
# How many keys are asked before it is believed that none has it.
MISSES = {Kind.NO_MODEL: 3, Kind.FOREIGN: 8, Kind.UNAFFORDABLE: 8}


@dataclass(slots=True)
class _Progress:
    """How a request has fared on one target."""

    not_before: float = 0.0
    failures: int = 0
    misses: int = 0


class Failover:
    """One request's way through its candidates."""

    def __init__(self, candidates: list[Candidate], ticket: int, deadline: float) -> None:
        self.ticket, self.deadline = ticket, deadline
        self._first = candidates[0]
        self._open = {candidate: _Progress() for candidate in candidates}
        self._last: Verdict | None = None
        self._ended: RotatorError | None = None  # why a target was given up
        self._missed: RotatorError | None = None

    def ready(self, now: float) -> list[Candidate]:
        """The alias's order, but with targets that failed this request or are in an outage last."""
        ready = [candidate for candidate, progress in self._open.items() if progress.not_before <= now]
        if len(ready) > 1:
            ready.sort(key=lambda candidate: (self._open[candidate].failures, candidate.upstream.health.avoided(now)))
        return ready

    def resume_at(self, now: float) -> float:
        """When the next pause ends; never, if there is none."""
        return min((progress.not_before for progress in self._open.values() if progress.not_before > now), default=inf)

    def refused(self, lease: Lease, verdict: Verdict, now: float) -> None:
        """Raises the caller's error if nothing is left to try."""
        candidate, self._last = lease.candidate, verdict
        if verdict.kind in MISSES:
            self._missed = refusals.from_verdict(verdict, candidate.target)
        if self._worth_another_try(lease, verdict, now):
            return
        error = refusals.from_verdict(verdict, candidate.target)
        # A fallback may refuse a history that the first choice accepts.
        if verdict.kind in CALLER_FAULTS and candidate is self._first:
            raise error
        if self._ended is None or verdict.kind in CALLER_FAULTS:
            self._ended = error
        del self._open[candidate]
        if not self._open:
            raise self._ended

    def give_up(self, now: float) -> RotatorError:
        """The error for a request that no key can take in time."""
        refusal = refusals.without_a_key(list(self._open), now, self._last)
        if self._missed and refusal.status != 429:
            refusal = self._missed
        if self._ended is None or (refusal.status == 429 and self._ended.status >= 500):
            return refusal
        return self._ended

    def _worth_another_try(self, lease: Lease, verdict: Verdict, now: float) -> bool:
        """Key faults use up no attempts."""
        kind, key, candidate = verdict.kind, lease.key.fingerprint, lease.candidate
        progress, demand = self._open[candidate], candidate.demand
        if kind in PROVIDER_FAULTS:
            if progress.failures >= RETRIES[kind]:
                return False
            pause = verdict.wait or BACKOFF[progress.failures] * random.uniform(1, 1.25)
            progress.failures += 1
            progress.not_before, demand.avoided = now + pause, {key}
            return (not pause or now + pause <= self.deadline) and candidate.upstream.health.may_retry(now)
        if kind in MISSES:
            demand.excluded.add(key)
            progress.misses += 1
            known_to_exist = kind is Kind.NO_MODEL and bool(candidate.upstream.served)
            most = min(MISSES[kind], len(lease.target.provider.keys))
            return known_to_exist or (progress.misses < most and not demand.required)
        if now > self.deadline:
            demand.excluded.add(key)  # with many keys and short waits, one would always be free
        return kind in KEY_FAULTS
