"""Recent traffic for the dashboard. Each process reports its own, and the reports are merged."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from rotator.hosting import Ended, Observer, Record

STEP = 10  # seconds in a point of a chart
POINTS = 90  # in a chart
_BINS_PER_DOUBLING = 4  # latency is kept as a histogram, since percentiles cannot be merged

Report = dict[str, Any]


@dataclass(slots=True)
class Point:
    """The requests that ended in one step of a chart."""

    start: int
    requests: int = 0
    errors: int = 0
    latencies: Counter[int] = field(default_factory=Counter)  # by bin

    def as_row(self) -> list[Any]:
        """Returns the compact form in which reports carry a point between processes."""
        return [self.start, self.requests, self.errors, list(self.latencies.items())]

    @classmethod
    def from_row(cls, row: list[Any]) -> "Point":
        start, requests, errors, latencies = row
        return cls(start, requests, errors, Counter(dict(latencies)))

    def figures(self) -> Report:
        return {
            "time": self.start,
            "requests": self.requests,
            "errors": self.errors,
            "p50_ms": _percentile(self.latencies, 0.5),
            "p95_ms": _percentile(self.latencies, 0.95),
        }

    def count(self, records: list[Record]) -> None:
        """Adds finished requests to this point.

        Latency covers only requests that a model answered. Errors and model lists are quick, and would skew it.
        """
        self.requests += len(records)
        succeeded = [record for record in records if not record.error]
        self.errors += len(records) - len(succeeded)
        times = [record.first_output or record.seconds for record in succeeded if record.target]
        self.latencies.update([int(_BINS_PER_DOUBLING * math.log2(1 + 1000 * seconds)) for seconds in times])

    def add(self, other: "Point") -> None:
        self.requests += other.requests
        self.errors += other.errors
        self.latencies.update(other.latencies)


class Activity(Observer):
    """An observer that keeps this process's last 15 minutes of traffic, and its embedding totals."""

    def __init__(self) -> None:
        self._points: deque[Point] = deque(maxlen=POINTS)
        self._embeddings: Counter[str] = Counter()

    def observe(self, ended: Ended) -> None:
        for start, records in groupby(ended.records, lambda record: record.ended // STEP * STEP):
            if not self._points or self._points[-1].start != start:
                self._points.append(Point(int(start)))
            self._points[-1].count(list(records))
        self._count_embeddings(ended)

    def _count_embeddings(self, ended: Ended) -> None:
        totals = self._embeddings
        for (route, _, outcome, _), count in ended.attempts.items():
            if route == "embeddings" and outcome == "ok":
                totals["calls"] += count
        if answered := [record for record in ended.records if record.inputs and record.status == 200]:
            totals["requests"] += len(answered)
            totals["inputs"] += sum([record.inputs for record in answered])
            totals["cache_hits"] += sum([record.cache_hits for record in answered])
            totals["calls_saved"] += sum([not record.own_call for record in answered])

    def report(self) -> Report:
        return {
            "points": [point.as_row() for point in self._points],
            "embeddings": dict(self._embeddings),
        }


def merge(reports: list[Report], ended: Sequence[Report], now: float) -> Report:
    """Combines the processes' reports into the dashboard's figures. Those in `ended` count only in the charts."""
    last = int(now) // STEP * STEP
    points = {start: Point(start) for start in range(last - (POINTS - 1) * STEP, last + 1, STEP)}
    embeddings = Counter(dict.fromkeys(("requests", "inputs", "calls", "calls_saved", "cache_hits"), 0))
    for report in reports:
        embeddings.update(report["embeddings"])
    for report in [*reports, *ended]:
        for theirs in map(Point.from_row, report["points"]):
            if theirs.start in points:
                points[theirs.start].add(theirs)
    whole = Point(min(points))
    for point in points.values():
        whole.add(point)
    return {
        "processes": len(reports),
        "waiting": sum(report["waiting"] for report in reports),
        "in_flight": sum(report["in_flight"] for report in reports),
        "series": [point.figures() for point in points.values()],
        "period": whole.figures(),
        "embeddings": dict(embeddings),
    }


def _percentile(bins: Counter[int], share: float) -> float | None:
    rank = share * bins.total()
    for position in sorted(bins):
        if (rank := rank - bins[position]) <= 0:
            return round(float(2 ** ((position + 0.5) / _BINS_PER_DOUBLING) - 1), 1)
    return None
