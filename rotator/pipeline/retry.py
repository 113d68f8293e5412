"""The one attempt loop. It does what the retry policy says, logs what happens, and decides nothing itself."""

import asyncio
import random
from typing import Any, TypeVar

from rotator.failures.attempt_log import AttemptLog, FailedCall, NoKey, Rewritten
from rotator.failures.attribution import Winner, attribute
from rotator.failures.classify import ClassifiedError
from rotator.failures.policy import Fail, RewriteRequest, Send, Wait, next_step
from rotator.failures.rules import Kind
from rotator.pipeline import errors
from rotator.pipeline.attempt import Attempt, Call, CallFailed, NotSent
from rotator.pipeline.services import Services
from rotator.pool.lease import Lease
from rotator.pool.pool import Pool
from rotator.pool.upstream import Candidate

T = TypeVar("T")

_CALLER_GAVE_UP = ClassifiedError(Kind.TIMEOUT, 504, "The caller stopped waiting.", replied=False)


async def retry(services: Services, call: Call[T], max_wait: float) -> tuple[T, Attempt[T]] | None:
    """Returns the answer and the attempt that won it, which the caller must close. None, if the call is withdrawn."""
    pool, now = services.pool, services.clock.now
    began = ready_at = at = now()
    log: AttemptLog[Candidate] = AttemptLog(next(pool.arrivals), began, deadline=began + max_wait)
    winner = None
    try:
        while not call.is_withdrawn:
            match step := next_step(log, call.candidates, at):
                case Send():
                    if lease := pool.take(step.options, at) or await _wait_for_key(pool, step, log):
                        attempt = Attempt(services, call, lease, waited=lease.started - ready_at)
                        if (answer := await _send(call, attempt, log)) is not None:
                            winner = lease
                            return answer, attempt
                        ready_at = now()
                case Wait(until):
                    await asyncio.sleep(until - at)
                case RewriteRequest(cause):
                    await call.rewrite()
                    log.events.append(Rewritten(cause.view.target))
                case Fail(cause):
                    raise errors.from_call(cause) if cause else errors.without_a_key(log, at)
            at = now()
        return None
    finally:
        if log.events:
            _charge(log, winner, now())


def _charge(log: AttemptLog[Candidate], answered: Lease | None, now: float) -> None:
    winner = Winner(answered.candidate.target, answered.key.fingerprint) if answered else None
    for charge in attribute(log, winner):
        charge.call.view.upstream.charge(charge, winner.key if winner else "", now)


async def _wait_for_key(pool: Pool, step: Send[Candidate], log: AttemptLog[Candidate]) -> Lease | None:
    found = await pool.wait(step.options, (step.queued_at, log.number), min(step.retry_at, log.deadline))
    if isinstance(found, Lease):
        return found
    log.events.append(NoKey(found, step.retry_at, was_last_resort=step.options[0].keys.last_resort))
    return None


async def _send(call: Call[T], attempt: Attempt[T], log: AttemptLog[Candidate]) -> T | None:
    """Makes one attempt. If it gives no answer, the call and the log are told why."""
    try:
        return await attempt.run()
    except NotSent:
        call.failed(None)
    except CallFailed as failed:
        has_rewrite = call.failed(failed.error)
        log.events.append(_as_failed(call, attempt, failed.error)._replace(has_rewrite=has_rewrite))
    except asyncio.CancelledError:
        if attempt.lease.has_hung:
            log.events.append(_as_failed(call, attempt, _CALLER_GAVE_UP))
        raise
    return None


def _as_failed(call: Call[Any], attempt: Attempt[Any], error: ClassifiedError) -> FailedCall[Candidate]:
    lease, key = attempt.lease, attempt.key.fingerprint
    return FailedCall(
        lease.candidate,
        key,
        error,
        lease.started,
        lease.finished,
        trust=lease.candidate.upstream.health.evidence.trust(key, lease.candidate.demand, error, lease.started),
        holds_key=lease.holds_key,
        was_probe=lease.is_probe,
        was_charged=key in lease.choice.charged,
        is_divisible=call.divisible,
        is_suspected=call.suspected,
        jitter=random.uniform(1, 1.25),
    )
