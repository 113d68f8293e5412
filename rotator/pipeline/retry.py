"""The one attempt loop: lease a key and send, until a call is answered or `Failover` gives up."""

import asyncio
from math import inf
from typing import TypeVar

from rotator.pipeline.attempt import Attempt, Call, NotSent, Refused
from rotator.pipeline.failover import Failover
from rotator.pipeline.services import Services
from rotator.pool.lease import Lease
from rotator.pool.pool import Pool
from rotator.pool.upstream import Candidate

T = TypeVar("T")


async def retry(
    services: Services, call: Call[T], candidates: list[Candidate], max_wait: float
) -> tuple[T, Attempt[T]]:
    """The answer, and the attempt that won it, which the caller must close."""
    pool, clock = services.pool, services.clock
    failover = Failover(candidates, next(pool.tickets), clock.now() + max_wait)
    while True:
        granted, waited = await lease(pool, failover)
        call.record.waited += waited
        attempt = Attempt(services, call, granted, waited)
        try:
            return await attempt.run(), attempt
        except NotSent:
            call.failed(None)
        except Refused as refused:
            call.failed(refused.verdict)
            failover.refused(granted, refused.verdict, clock.now())


async def lease(pool: Pool, failover: Failover) -> tuple[Lease, float]:
    """The next key to try, and the seconds waited for it. Raises the caller's error if none comes in time."""
    began = now = pool.state.now()
    while True:
        ready = failover.ready(now)
        if granted := pool.take(ready, now):
            return granted, now - began
        resume_at = failover.resume_at(now)
        if ready and (granted := await pool.wait(ready, failover.ticket, min(failover.deadline, resume_at))):
            return granted, pool.state.now() - began
        if resume_at == inf:
            raise failover.give_up(pool.state.now())
        await asyncio.sleep(resume_at - pool.state.now())
        now = pool.state.now()
