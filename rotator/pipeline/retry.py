"""The one attempt loop: lease a key, send, and on failure take the next key, the next target, wait, or give up."""

import asyncio
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import Generic, TypeVar

from rotator.errors import RotatorError
from rotator.failures.rules import CALLER_FAULTS, KEY_FAULTS, PROVIDER_FAULTS, Kind
from rotator.failures.verdicts import Failure, Verdict, judge
from rotator.model.record import Attempt, Record
from rotator.pipeline import refusals
from rotator.pipeline.deadlines import Deadlines
from rotator.pool.leases import Lease, Pool, Want
from rotator.store.base import Store

T = TypeVar("T")

# Seconds before each retry of a provider that failed, and how many retries each fault is worth.
BACKOFF = (0.0, 0.1, 0.4, 1.5, 4.0)
RETRIES = {Kind.DOWN: 5, Kind.UNREACHABLE: 3, Kind.EMPTY: 2, Kind.TIMEOUT: 1, Kind.BLOCKED: 0}
# How many keys are asked before it is believed that none has it.
MISSES = {Kind.NO_MODEL: 3, Kind.FOREIGN: 8, Kind.UNAFFORDABLE: 8}


class Work(ABC, Generic[T]):
    """What an attempt does. The loop decides with which key, and when."""

    route: str
    record: Record

    def prepare(self, lease: Lease) -> None:
        """Fix the call's size, now that it holds a key."""

    @abstractmethod
    async def send(self, lease: Lease) -> T:
        """One upstream request, which on success calls `lease.succeed`. Raises Failure."""

    @abstractmethod
    def sent(self) -> bytes:
        """The caller's part of the request."""

    def failed(self, verdict: Verdict | None) -> None:
        """An attempt failed or, with no verdict, was not made. Raising ends the loop."""


class Retrier:
    def __init__(self, pool: Pool, store: Store) -> None:
        self._pool, self._store, self._deadlines = pool, store, Deadlines()
        self.on_attempt: Callable[[Attempt], None] = lambda attempt: None

    async def run(self, work: Work[T], wants: list[Want], max_wait: float) -> tuple[T, Lease]:
        """The result, and the lease that the caller must release."""
        pool, record = self._pool, work.record
        now = pool.state.now()
        deadline, ticket, first = now + max_wait, next(pool.tickets), wants[0]
        wants = list(wants)
        error: RotatorError | None = None
        missed: RotatorError | None = None
        verdict: Verdict | None = None
        idle_since = now
        while wants:
            began = now
            ready = [want for want in wants if want.not_before <= now]
            if len(ready) > 1:
                ready = _healthiest_first(ready, now)
            lease = pool.take(ready, now)
            if lease is None:
                resume = min((want.not_before for want in wants if want not in ready), default=inf)
                lease = await pool.wait(ready, ticket, min(deadline, resume)) if ready else None
                if lease is None and resume < inf:
                    await asyncio.sleep(resume - pool.state.now())
                now = pool.state.now()
                record.waited += now - began
                if lease is None and resume < inf:
                    continue
                if lease is None:
                    refusal = refusals.without_a_key(wants, now, verdict)
                    if missed and all(want.outlook and want.outlook.at == inf for want in wants):
                        refusal = missed
                    raise refusal if error is None or (refusal.status == 429 and error.status >= 500) else error

            want = lease.want
            try:
                work.prepare(lease)
                confirmed = not lease.debits or await self._store.confirm(lease.debits)
            except BaseException:
                lease.cancel()
                raise
            if not confirmed:
                lease.cancel()
                work.failed(None)
                now = pool.state.now()
                continue

            attempt = Attempt(work.route, lease.provider.name, lease.key.label, want.target.model, now - idle_since)
            record.attempts.append(attempt)
            started = time.perf_counter()
            try:
                result = await self._send(work, lease)
                attempt.outcome, attempt.status = "ok", 200
                return result, lease
            except Failure as failure:
                now = idle_since = pool.state.now()
                verdict = self.judge(failure, lease, work)
                attempt.outcome, attempt.status = verdict.kind.value, 0 if failure.kind else failure.status
                lease.fail(verdict)
            except BaseException as problem:
                if isinstance(problem, Exception):
                    attempt.outcome = "error"
                lease.release()
                raise
            finally:
                attempt.seconds = time.perf_counter() - started
                self.on_attempt(attempt)

            work.failed(verdict)
            if verdict.kind in MISSES:
                missed = refusals.from_verdict(verdict, want.target)
            if not _try_again(want, lease, verdict, now, deadline):
                ended = refusals.from_verdict(verdict, want.target)
                # A fallback may refuse a history that the first choice accepts.
                if verdict.kind in CALLER_FAULTS and want is first:
                    raise ended
                error = ended if error is None or verdict.kind in CALLER_FAULTS else error
                wants.remove(want)
        assert error
        raise error

    def judge(self, failure: Failure, lease: Lease, work: Work[T]) -> Verdict:
        zone = lease.provider.profile.day_zone
        verdict = judge(failure, self._pool.state.now(), secret=lease.key.secret, day_zone=zone, sent=work.sent)
        served = lease.want.lane.served
        if verdict.kind is Kind.NO_MODEL and served and work.route not in served:
            return replace(verdict, kind=Kind.NO_ROUTE)  # the model exists, so other callers must keep it
        return verdict

    async def _send(self, work: Work[T], lease: Lease) -> T:
        seconds = self._pool.settings.first_output_timeout
        task = self._deadlines.start(seconds)
        try:
            return await work.send(lease)
        except asyncio.CancelledError:
            if not self._deadlines.struck(task):
                raise
            raise Failure.of(Kind.TIMEOUT, f"No output within {seconds:g} s (ROTATOR_FIRST_OUTPUT_TIMEOUT).") from None
        finally:
            self._deadlines.stop(task)


def _healthiest_first(wants: list[Want], now: float) -> list[Want]:
    """The alias's order, but with targets that failed this request or are in an outage last."""
    return sorted(wants, key=lambda want: (want.failures, want.lane.health.avoided(now)))


def _try_again(want: Want, lease: Lease, verdict: Verdict, now: float, deadline: float) -> bool:
    """Whether this target is still worth trying. Key faults use up no attempts."""
    kind, key = verdict.kind, lease.key.fingerprint
    if kind in PROVIDER_FAULTS:
        if want.failures >= RETRIES[kind]:
            return False
        pause = verdict.wait or BACKOFF[want.failures] * random.uniform(1, 1.25)
        want.failures, want.not_before, want.need.avoid = want.failures + 1, now + pause, key
        return (not pause or now + pause <= deadline) and want.lane.health.may_retry(now)
    if kind in MISSES:
        want.need.barred.add(key)
        want.misses += 1
        known_to_exist = kind is Kind.NO_MODEL and bool(want.lane.served)
        return known_to_exist or (want.misses < min(MISSES[kind], len(lease.provider.keys)) and not want.need.only)
    if now > deadline:
        want.need.barred.add(key)  # with many keys and short waits, one would always be free
    return kind in KEY_FAULTS
