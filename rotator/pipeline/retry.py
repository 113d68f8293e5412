"""The retry loop. It does what the retry policy says, logs what happens, and decides nothing itself."""

import asyncio
from typing import TypeVar

from rotator.failures.attempt_log import AttemptLog, NoKey, Rewritten
from rotator.failures.attribution import Winner, attribute
from rotator.failures.policy import Fail, RewriteRequest, Send, Wait, next_step
from rotator.pipeline import errors
from rotator.pipeline.attempt import Attempt, Call
from rotator.pipeline.race import Race
from rotator.pipeline.services import Services
from rotator.pool.lease import Lease
from rotator.pool.pool import Pool
from rotator.pool.upstream import Candidate

T = TypeVar("T")


async def retry(
    services: Services, call: Call[T], max_wait: float, cut_by: frozenset[str] = frozenset()
) -> tuple[T, Attempt[T]] | None:
    """Sends the call until it gives output, and returns the answer and its attempt, which the caller must close.

    Returns None if the call is withdrawn. `cut_by` holds the keys that have already broken off this answer.
    """
    pool, now = services.pool, services.clock.now
    began = ready_at = at = now()
    log: AttemptLog[Candidate] = AttemptLog(next(pool.arrivals), began, began + max_wait, cut_by)
    winner = None
    try:
        while not call.is_withdrawn:
            match step := next_step(log, call.candidates, at):
                case Send():
                    if not (lease := pool.take(step.options, at)) and not await call.add_targets(lacks_key=True):
                        lease = await _wait_for_key(pool, step, log)
                    if lease:
                        attempt = Attempt(services, call, lease, lease.started - ready_at, call.purpose)
                        if won := await Race(services, call, log, attempt).run():
                            winner = won[1].lease
                            return won
                        await call.add_targets(lacks_key=False)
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
    """Attributes the request's failures to keys and targets, now that its outcome is known."""
    winner = Winner(answered.candidate.target, answered.key.fingerprint) if answered else None
    for charge in attribute(log, winner):
        charge.call.view.upstream.charge(charge, winner.key if winner else "", now)


async def _wait_for_key(pool: Pool, step: Send[Candidate], log: AttemptLog[Candidate]) -> Lease | None:
    """Queues for a key. If none becomes free in time, it logs why and returns None."""
    found = await pool.wait(step.options, (step.queued_at, log.number), min(step.retry_at, log.deadline))
    if isinstance(found, Lease):
        return found
    log.events.append(NoKey(found, step.retry_at, was_last_resort=step.options[0].keys.last_resort))
    return None
