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
    now = clock.now()
    pool.enter(candidates, now)
    failover, winner = Failover(pool, call, candidates, now + max_wait), None
    try:
        while True:
            granted, waited = await lease(pool, failover)
            call.record.waited += waited
            attempt = Attempt(services, call, granted, waited)
            try:
                answer, winner = await attempt.run(), granted
                return answer, attempt
            except NotSent:
                call.failed(None)
            except Refused as refused:
                call.failed(refused.verdict)
                failover.refused(granted, refused.verdict, clock.now())
    finally:
        failover.conclude(winner)


async def lease(pool: Pool, failover: Failover) -> tuple[Lease, float]:
    """The next key to try, and the seconds waited for it. Raises the caller's error if none comes in time.

    An untried key that is free comes first; then one that frees before a repeat is due; then a repeat; and
    last a key that is held back only on suspicion.
    """
    began = now = pool.state.now()
    while True:
        candidates = failover.ordered(now)
        if granted := pool.take(candidates, now):
            return granted, now - began
        repeat_at = failover.next_repeat()
        if repeat_at > now and (granted := await pool.wait(candidates, min(failover.deadline, repeat_at))):
            return granted, pool.state.now() - began
        if repeat_at < inf:
            await asyncio.sleep(repeat_at - pool.state.now())
            failover.allow_repeats(repeat_at, pool.state.now())
        elif not failover.last_resort(pool.state.now()):
            raise failover.give_up(pool.state.now())
        now = pool.state.now()
