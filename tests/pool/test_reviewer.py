"""The background reviews of paced accounts. On the virtual clock."""

import asyncio

from rotator.clock import Clock
from rotator.pool.ratelimit.reviewer import Reviewer
from tests import clock
from tests.clock import virtual


@virtual
async def test_a_review_that_fails_stops_no_other_that_is_due():
    reviewer, reviewed = Reviewer(Clock(clock.now), wake=list), []

    async def failing():
        await asyncio.sleep(2)
        raise ArithmeticError

    async def sound():
        reviewed.append("sound")

    reviewer.schedule("first", clock.now() + 1, failing)
    reviewer.schedule("second", clock.now() + 2, sound)
    await asyncio.sleep(10)
    await reviewer.aclose()
    assert reviewed == ["sound"]
