"""Whether refusals are the mark of a limiter, or strays, or the doing of one request or client."""

import itertools
from collections.abc import Reversible

from rotator.pool.ratelimit.history import CallSample

STRETCH, DENSE = 12, 3  # so many calls in a row, of which so many were refused


def dense_refusals(calls: Reversible[CallSample], latest: CallSample) -> list[CallSample]:
    """The refusals in the stretch of calls that ends with `latest`, if they call for pacing; else none."""
    backwards = itertools.dropwhile(lambda call: call is not latest, reversed(calls))
    stretch = list(itertools.islice(backwards, STRETCH))
    refusals = [call for call in stretch if call.refused]
    if len(refusals) < DENSE:
        return []
    answered = [call for call in stretch if not call.refused and call.sent > refusals[-1].heard]
    clients = {call.client for call in refusals}
    if len(clients) == 1 and any(call.client not in clients for call in answered):
        return []
    if answered and sum(not call.repeat for call in refusals) < 2:
        return []
    return refusals
