"""A history as arrays, and the load that each of its calls would have met under many limiters at once.

Each `*_loads` method returns a matrix with a row for each limiter and a column for each judged call. Times are
uncertain, and doubt always goes one way: a refused call is given the highest load it can have met, and a taken one
the lowest. So the true limiter is not ruled out by jitter.
"""

from math import inf

import numpy as np
from numpy.typing import NDArray

from rotator.pool.ratelimit.history import CallHistory, CallSample

Floats = NDArray[np.float64]

MAX_JUDGED = 1000
MAX_RUNS = 24


class SampleArrays:
    """The calls of a history in one unit. The latest are judged; the earlier ones only add to the load."""

    def __init__(self, history: CallHistory, unit: str, said: str | None, now: float) -> None:
        """Only refusals that `said` the same thing had run out are judged."""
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
        """A bucket's level is what was spent since it was last empty, less what has drained since."""
        drain, spent = drains[:, None], self._spent(counts_refusals=False)
        lowest = np.minimum.accumulate(spent[:-1] - drain * self._times, axis=1)[:, np.maximum(self._judged - 1, 0)]
        loads: Floats = np.maximum(spent[self._judged] - drain * self._as_of - lowest, 0) + self.amounts
        return loads

    def spacing_loads(self, drains: Floats, jitter: float) -> Floats:
        """Of buckets with no burst, where any taken call may have arrived up to `jitter` late."""
        taken_at = np.concatenate([[-inf], np.where(self._refused, -inf, self._times)])
        gaps = self._sent + jitter * ~self.refused - np.maximum.accumulate(taken_at)[self._judged]
        loads: Floats = 1 + (gaps < 1 / drains[:, None]).astype(float)
        return loads

    def at_once_loads(self) -> Floats:
        begun = np.concatenate([[0], np.cumsum(~self._refused)])[self._judged]
        as_of = self._sent + self._lag * ~self.refused  # we see a call end late
        ended = np.searchsorted(np.sort(self._ends[~self._refused]), as_of, "right")
        loads: Floats = np.maximum(begun - ended, 0)[None, :] + 1.0
        return loads

    def usual_seconds(self, now: float) -> float:
        """How long a call lasts or, if none has ended, has lasted."""
        taken = ~self._refused
        ended = taken & (self._ends < inf)
        seconds = (self._ends - self._times)[ended] if ended.any() else now - self.origin - self._times[taken]
        return max(float(seconds[-50:].mean()), 0.001)

    def reopenings(self) -> list[float]:
        """When a call was taken after a refusal, the latest last."""
        return [self.origin + float(self.times[start]) for start in self.runs[1:] if not self.refused[start]]

    def rates_between_refusals(self) -> Floats:
        """A bucket is full at every refusal, so what it took between two, give or take a call, is what it drained."""
        *earlier, last = self._judged[self.runs[self.refused[self.runs]]]
        spent, rates = self._spent(counts_refusals=False), [np.empty(0)]
        for start in {*earlier[:1], *earlier[-4:-3], *earlier[-1:]}:
            doubt = np.linspace(-1, 1, 9) * max(self._amounts[start], self._amounts[last])
            rates.append((spent[last] - spent[start] + doubt) / max(self._times[last] - self._times[start], 0.001))
        return np.concatenate(rates)

    def _spent(self, *, counts_refusals: bool) -> Floats:
        """Before each call, and after the last."""
        return np.concatenate([[0], np.cumsum(self._amounts if counts_refusals else self._amounts * ~self._refused)])


def _arrival(call: CallSample) -> float:
    return call.heard if call.refused else call.departed
