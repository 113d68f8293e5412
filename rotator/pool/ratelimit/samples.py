"""Converts a call history to arrays, and computes the load on each call under many candidate limiters at once.

Each `*_loads` method returns a matrix with a row for each limiter and a column for each judged call. Arrival times are
uncertain, so a refused call is given the highest load that it could have met, and a taken call the lowest. That way
jitter never rules out the true limiter.
"""

from math import inf

import numpy as np
from numpy.typing import NDArray

from rotator.pool.ratelimit.history import CallHistory, CallSample

Floats = NDArray[np.float64]

MAX_JUDGED = 1000
MAX_RUNS = 24


class SampleArrays:
    """A history's calls, measured in one unit. The latest are judged (scored); earlier ones only add to the load."""

    def __init__(self, history: CallHistory, unit: str, said: str | None, now: float) -> None:
        """`said` is the unit that the refusals named, if any. Refusals that named another are not judged."""
        # Of calls that were under way together, the refused one was most likely the last to arrive.
        calls = sorted(history.calls, key=_arrival)
        self.unit, self.origin, self.jitter, self._lag = unit, calls[0].sent, history.jitter, history.lag
        self._times = np.array([_arrival(call) for call in calls]) - self.origin
        self._ends = np.array([call.ended for call in calls]) - self.origin
        self._amounts = np.array([call.amount(unit) for call in calls], float)
        self._refused = np.array([call.refused for call in calls])

        known = [call.unit == said if call.refused else history.is_taken(call, now) for call in calls]
        judged = np.flatnonzero(known)[-MAX_JUDGED:]
        starts = np.flatnonzero(np.diff(self._refused[judged], prepend=~self._refused[judged[:1]]))[-MAX_RUNS:]
        self._judged = judged[starts[0] :] if len(starts) else judged
        self.runs = starts - starts[:1]  # where each run of taken calls, or of refused ones, begins
        self.refused = self._refused[self._judged]
        self.amounts, self.times = self._amounts[self._judged], self._times[self._judged]
        sent = np.array([calls[index].departed for index in self._judged]) - self.origin
        last_taken = np.maximum.accumulate(self._times * ~self._refused)[self._judged]
        self._as_of = np.where(self.refused, np.maximum(sent, last_taken), sent + history.jitter)
        self._sent = sent
        self.last_refusal = next((call for call in reversed(calls) if call.refused and call.unit == said), None)

    def window_loads(self, spans: Floats, edges: Floats | None, *, counts_refusals: bool) -> Floats:
        """Returns the loads under windows of these spans. They slide, unless `edges` gives each a fixed boundary."""
        span = spans[:, None]
        if edges is None:
            began = self._as_of - span
        else:
            began = self._as_of - (self._as_of - (edges[:, None] - self.origin)) % span
        spent = self._spent(counts_refusals=counts_refusals)
        first = np.minimum(np.searchsorted(self._times, began), self._judged)
        loads: Floats = spent[self._judged] - spent[first] + self.amounts
        return loads

    def bucket_loads(self, drains: Floats) -> Floats:
        """Returns the loads under buckets that drain at these rates.

        A bucket's level is what was spent since it was last empty, less what has drained since.
        """
        drain, spent = drains[:, None], self._spent(counts_refusals=False)
        lowest = np.minimum.accumulate(spent[:-1] - drain * self._times, axis=1)[:, np.maximum(self._judged - 1, 0)]
        loads: Floats = np.maximum(spent[self._judged] - drain * self._as_of - lowest, 0) + self.amounts
        return loads

    def spacing_loads(self, drains: Floats, jitter: float) -> Floats:
        """Returns the loads under buckets with no burst, if any taken call may have arrived up to `jitter` late."""
        taken_at = np.concatenate([[-inf], np.where(self._refused, -inf, self._times)])
        gaps = self._sent + jitter * ~self.refused - np.maximum.accumulate(taken_at)[self._judged]
        loads: Floats = 1 + (gaps < 1 / drains[:, None]).astype(float)
        return loads

    def concurrency_loads(self) -> Floats:
        """Returns the number of calls in flight at each call, itself included, as a single row."""
        begun = np.concatenate([[0], np.cumsum(~self._refused)])[self._judged]
        as_of = self._sent + self._lag * ~self.refused  # the provider sees a call end before we do
        ended = np.searchsorted(np.sort(self._ends[~self._refused]), as_of, "right")
        loads: Floats = np.maximum(begun - ended, 0)[None, :] + 1.0
        return loads

    def usual_seconds(self, now: float) -> float:
        """Returns the mean duration of recent taken calls or, if none has ended, their mean age."""
        taken = ~self._refused
        ended = taken & (self._ends < inf)
        seconds = (self._ends - self._times)[ended] if ended.any() else now - self.origin - self._times[taken]
        return max(float(seconds[-50:].mean()), 0.001)

    def reopenings(self) -> list[float]:
        """Returns the times at which a call was taken after a refusal, oldest first."""
        return [self.origin + float(self.times[start]) for start in self.runs[1:] if not self.refused[start]]

    def rates_between_refusals(self) -> Floats:
        """Returns candidate drain rates for a bucket, estimated from what was taken between refusals.

        A bucket is full at every refusal, so what it took between two of them is what it drained, give or take a call.
        """
        *earlier, last = self._judged[self.runs[self.refused[self.runs]]]
        spent, rates = self._spent(counts_refusals=False), [np.empty(0)]
        for start in {*earlier[:1], *earlier[-4:-3], *earlier[-1:]}:
            doubt = np.linspace(-1, 1, 9) * max(self._amounts[start], self._amounts[last])
            rates.append((spent[last] - spent[start] + doubt) / max(self._times[last] - self._times[start], 0.001))
        return np.concatenate(rates)

    def _spent(self, *, counts_refusals: bool) -> Floats:
        """Returns the running total of the amounts: one value before each call, and one after the last."""
        return np.concatenate([[0], np.cumsum(self._amounts if counts_refusals else self._amounts * ~self._refused)])


def _arrival(call: CallSample) -> float:
    return call.heard if call.refused else call.departed
