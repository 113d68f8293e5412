"""One request's tries on one target: which keys are left, and whether one may be asked again."""

import random
from collections import Counter
from math import inf

from rotator.failures import blame
from rotator.failures.classify import ClassifiedError
from rotator.failures.rules import KEY_FAULTS, PROVIDER_FAULTS, Certainty, Kind
from rotator.pipeline.inquiry import Inquiry
from rotator.pool.lease import Lease
from rotator.pool.upstream import Candidate

MAX_KEYS = 16  # that may fail one request for no plain reason
FREE_CALLS = 2  # that draw on no budget
MAX_STALE = 3
FIRST_STAND_BACK, MAX_STAND_BACK_SECONDS = 0.25, 4.0  # seconds
# Seconds before each repeat on a key that has failed, and how many repeats each fault is worth.
BACKOFF = (0.0, 0.1, 0.4, 1.5, 4.0)
REPEATS = {Kind.DOWN: 5, Kind.UNREACHABLE: 3, Kind.STALE: 3, Kind.EMPTY: 2, Kind.TIMEOUT: 1, Kind.BLOCKED: 0}
MAY_BE_BILLED = (Kind.EMPTY, Kind.TIMEOUT)
# How many keys are asked before it is believed that none has what the request needs.
MISSES = {Kind.NO_MODEL: 3, Kind.FOREIGN: 8, Kind.UNAFFORDABLE: 8, Kind.TOO_BIG: 8}


class Trial:
    """Moving to an untried key is free. Repeating on one that has failed waits, and draws on the client's budget."""

    def __init__(self, candidate: Candidate, inquiry: Inquiry, deadline: float) -> None:
        self.candidate, self.inquiry, self._deadline = candidate, inquiry, deadline
        self._demand, self._upstream = candidate.demand, candidate.upstream
        self.failures = 0  # calls that failed for a reason other than a plain fault of the key
        self.key_faults: dict[str, Kind] = {}  # what the keys said, whether or not they rest for it
        self._repeat_at = self._back_at = inf
        self._limits: Counter[str] = Counter()  # the 429s of each key
        self._ruled_out: frozenset[str] = frozenset()
        self._repeatable: frozenset[str] = frozenset()
        self._repeats = self._most_repeats = self._misses = self._stale = self._borrowed = 0
        self._last_key, self._failed_at = "", -inf

    def refused(self, lease: Lease, verdict: ClassifiedError, now: float, *, divisible: bool, suspected: bool) -> bool:
        """Whether the target is still worth trying."""
        kind, key = verdict.kind, lease.key.fingerprint
        self.inquiry.refused(lease, verdict, now)
        if kind is Kind.STALE and self._stale < MAX_STALE:
            self._stale += 1
            return True
        if kind in (Kind.RATE, Kind.QUOTA):
            self._limited(key, verdict, now)
            return True
        if kind in MISSES and not blame.is_unexplained(verdict):
            return self._missed(lease, kind)
        if kind in KEY_FAULTS and not blame.is_unexplained(verdict):
            self._rule_out(key)
            self.key_faults[key] = kind
            return True

        self.failures += 1
        if blame.is_unexplained(verdict) and self._enough(now, suspected):
            return False
        if kind in PROVIDER_FAULTS or kind is Kind.STALE:
            return self._provider_failed(lease, verdict, now, divisible, suspected)
        self._rule_out(key)
        self._demand.preferred = self._upstream.health.witness(
            lease.target.provider, self._demand.client, self._demand.excluded
        )
        return len(self._ruled_out) < len(lease.target.provider.keys) and not self._demand.required

    @property
    def setbacks(self) -> int:
        """How often it has been worth turning to another target: after each two keys, or if none is left."""
        tried = len(self._repeatable | self._ruled_out) if self.failures else 0
        out_of_keys = tried >= len(self.candidate.target.provider.keys)
        return tried // 2 + (self.failures if out_of_keys else 0)

    @property
    def repeat_at(self) -> float:
        """When a key that it has tried may next be asked again."""
        return min(self._repeat_at, self._back_at)

    def allow_repeat(self, now: float) -> None:
        """Its pause is over: open the keys that it has tried, if that can be afforded."""
        if self._back_at <= self._repeat_at:
            self._back_at = inf
            self._demand.excluded &= self._ruled_out | self._repeatable
            return
        outage, budget = self._upstream.outage, self._upstream.retries(self._demand.client)
        free = self.failures < FREE_CALLS or outage.ended_at > self._failed_at
        self._repeats, self._repeat_at = self._repeats + 1, inf
        if free or budget.take(now):
            self._borrowed += 0 if free else 1
            self._demand.excluded, self._demand.avoided = self._ruled_out, frozenset([self._last_key])
        elif outage.active:  # waiting for others to find that it is over costs no call
            self._plan_repeat(None, now)

    def answered(self, winner: Lease, now: float) -> None:
        self.inquiry.answered(winner, now)
        if self._borrowed:
            self._upstream.retries(self._demand.client).add(self._borrowed)  # they were no waste

    def unanswered(self, now: float) -> None:
        self.inquiry.unanswered(now)
        budget = self._upstream.retries(self._demand.client)
        if budget.scarce:
            budget.add(-max(self.failures - FREE_CALLS - self._borrowed, 0))

    def _rule_out(self, key: str) -> None:
        self._ruled_out |= {key}
        self._demand.excluded |= {key}

    def _limited(self, key: str, verdict: ClassifiedError, now: float) -> None:
        """A request that one key refuses again may be what draws the 429s, so it lets others try that key first."""
        self._demand.refusals += 1
        self._limits[key] += 1
        # Past the deadline no key is asked twice: with many keys and short waits, one would always be free.
        if now > self._deadline or verdict.certainty is not Certainty.CERTAIN:
            self._rule_out(key)
        elif self._limits[key] > 1:
            pause = min(FIRST_STAND_BACK * 2 ** min(self._limits[key] - 2, 8), MAX_STAND_BACK_SECONDS)
            self._demand.excluded |= {key}
            self._back_at = now + pause

    def _missed(self, lease: Lease, kind: Kind) -> bool:
        self._rule_out(lease.key.fingerprint)
        self._misses += 1
        if kind is Kind.NO_MODEL and self._upstream.served:
            return self._misses < MAX_KEYS  # it is known to exist
        return self._misses < min(MISSES[kind], len(lease.target.provider.keys)) and not self._demand.required

    def _enough(self, now: float, suspected: bool) -> bool:
        if self.inquiry.request_at_fault(suspected) or self.inquiry.witnesses >= MAX_KEYS:
            return True
        # Where a declared quota is small, even untried keys are denied to a client that has wasted its share.
        budget = self._upstream.retries(self._demand.client)
        return self.failures >= FREE_CALLS and budget.scarce and not budget.has_any(now)

    def _provider_failed(
        self, lease: Lease, verdict: ClassifiedError, now: float, divisible: bool, suspected: bool
    ) -> bool:
        kind, key, provider, demand = verdict.kind, lease.key.fingerprint, lease.target.provider, self._demand
        repeated = key in self._repeatable
        self._last_key, self._failed_at = key, now
        # An address that cannot be reached is the same for every key.
        self._repeatable |= set(provider.by_fingerprint) if kind is Kind.UNREACHABLE else {key}
        demand.excluded, demand.avoided = self._ruled_out | self._repeatable, frozenset()

        self._most_repeats = REPEATS[kind]
        if kind in MAY_BE_BILLED and self.failures > REPEATS[kind]:
            self._most_repeats = 0
        if divisible and blame.is_unexplained(verdict):
            if suspected:
                return False
            if not self._upstream.outage.active:
                self._most_repeats = min(self._most_repeats, 1 if self.failures < FREE_CALLS else 0)
        self._plan_repeat(verdict.wait, now)

        if kind is Kind.TIMEOUT and not verdict.replied:
            demand.preferred = self._upstream.health.witness(provider, demand.client, demand.excluded)
        elif self._repeat_at <= now and not repeated and self._spares_a_paid_key(lease):
            demand.excluded, demand.avoided = demand.excluded - {key}, frozenset([key])
        elif not self._upstream.health.answering(key, now):
            self._prefer_an_answering_key(lease, now)
        return True

    def _prefer_an_answering_key(self, lease: Lease, now: float) -> None:
        """Or two broken keys in a row would send the request to the next target, and neither would be found out."""
        provider, health = lease.target.provider, self._upstream.health
        witness = health.witness(provider, self._demand.client, self._demand.excluded)
        if (
            witness
            and health.answering(witness, now)
            and provider.by_fingerprint[witness].priority <= lease.key.priority
        ):
            self._demand.preferred = witness

    def _spares_a_paid_key(self, lease: Lease) -> bool:
        """One passing fault does not show that a free key cannot serve."""
        has_later_priority = lease.key.priority < max(lease.target.provider.tiers)
        first_repeat = self.failures == len(self._repeatable)
        return has_later_priority and first_repeat and not self._upstream.health.is_suspect(lease.key.fingerprint)

    def _plan_repeat(self, stated: float | None, now: float) -> None:
        self._repeat_at = inf
        if self._repeats < self._most_repeats:
            pause = stated or BACKOFF[self._repeats] * random.uniform(1, 1.25)
            if not pause or now + pause <= self._deadline:
                self._repeat_at = now + pause
