"""Recent traffic for the dashboard. Each process reports its own, and the reports are merged."""

import math
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from proxy.telemetry.log import as_json
from rotator.hosting import AttemptRecord, Observer, Record

STEP = 10  # seconds in a point of a chart
POINTS = 90
RECENT = 50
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
        """As reports carry it between processes."""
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

    def add(self, other: "Point") -> None:
        self.requests += other.requests
        self.errors += other.errors
        self.latencies.update(other.latencies)


class Activity(Observer):
    """This process's last minutes of traffic, and its last few requests."""

    def __init__(self) -> None:
        self._points: deque[Point] = deque(maxlen=POINTS)
        self._recent: deque[Record] = deque(maxlen=RECENT)
        self._embeddings: Counter[str] = Counter()
        self._began = time.time()

    def attempt_ended(self, attempt: AttemptRecord) -> None:
        if attempt.route == "embeddings" and attempt.outcome == "ok":
            self._embeddings["calls"] += 1

    def request_ended(self, record: Record) -> None:
        start = int(record.ended) // STEP * STEP
        if not self._points or self._points[-1].start != start:
            self._points.append(Point(start))
        point = self._points[-1]
        point.requests += 1
        if record.error:
            point.errors += 1
        elif record.status == 200:
            milliseconds = 1000 * (record.first_output or record.seconds)
            point.latencies[int(_BINS_PER_DOUBLING * math.log2(1 + milliseconds))] += 1
        self._recent.append(record)
        if record.inputs and record.status == 200:
            totals = self._embeddings
            totals["requests"] += 1
            totals["inputs"] += record.inputs
            totals["cache_hits"] += record.cache_hits
            if not record.own_call:
                totals["calls_saved"] += 1

    def report(self) -> Report:
        return {
            "began": self._began,
            "points": [point.as_row() for point in self._points],
            "recent": [as_json(record) for record in self._recent],
            "embeddings": dict(self._embeddings),
        }


def merge(reports: list[Report], now: float) -> Report:
    last = int(now) // STEP * STEP
    points = {start: Point(start) for start in range(last - (POINTS - 1) * STEP, last + 1, STEP)}
    embeddings = Counter(dict.fromkeys(("requests", "inputs", "calls", "calls_saved", "cache_hits"), 0))
    for report in reports:
        embeddings.update(report["embeddings"])
        for theirs in map(Point.from_row, report["points"]):
            if theirs.start in points:
                points[theirs.start].add(theirs)
    recent = sorted((entry for report in reports for entry in report["recent"]), key=lambda entry: entry["time"])
    whole = Point(min(points))
    for point in points.values():
        whole.add(point)
    began = min(report.get("began", 0) for report in reports)
    return {
        "processes": len(reports),
        "waiting": sum(report["waiting"] for report in reports),
        "in_flight": sum(report["in_flight"] for report in reports),
        "series": [point.figures() for point in points.values()],
        "period": whole.figures() | {"time": max(whole.start, began)},  # a process that stopped took its figures along
        "embeddings": dict(embeddings),
        "recent": recent[::-1][:RECENT],
    }


def _percentile(bins: Counter[int], share: float) -> float | None:
    rank = share * bins.total()
    for position in sorted(bins):
        if (rank := rank - bins[position]) <= 0:
            return round(float(2 ** ((position + 0.5) / _BINS_PER_DOUBLING) - 1), 1)
    return None
