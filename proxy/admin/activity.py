"""Recent traffic for the dashboard. Each process reports its own, and the reports are merged."""

import math
from collections import Counter, deque
from typing import Any

from proxy.telemetry.log import as_json
from rotator.hosting import AttemptRecord, Observer, Record

STEP = 10  # seconds in a point of a chart
POINTS = 90
RECENT = 50
_BINS_PER_DOUBLING = 4  # latency is kept as a histogram, since percentiles cannot be merged

Report = dict[str, Any]


class Activity(Observer):
    """This process's last few minutes."""

    def __init__(self) -> None:
        self._points: deque[list[Any]] = deque(maxlen=POINTS)  # time, requests, errors, latency bins
        self._recent: deque[Record] = deque(maxlen=RECENT)
        self._embeddings: Counter[str] = Counter()

    def attempt_ended(self, attempt: AttemptRecord) -> None:
        if attempt.route == "embeddings" and attempt.outcome == "ok":
            self._embeddings["calls"] += 1

    def request_ended(self, record: Record) -> None:
        start = int(record.ended) // STEP * STEP
        if not self._points or self._points[-1][0] != start:
            self._points.append([start, 0, 0, Counter()])
        point = self._points[-1]
        point[1] += 1
        if record.error:
            point[2] += 1
        elif record.status == 200:
            point[3][int(_BINS_PER_DOUBLING * math.log2(1 + 1000 * (record.first_output or record.seconds)))] += 1
        self._recent.append(record)
        if record.inputs and record.status == 200:
            totals = self._embeddings
            totals["requests"] += 1
            totals["inputs"] += record.inputs
            totals["cache_hits"] += record.cache_hits
            totals["calls_saved"] += not record.own_call

    def report(self) -> Report:
        return {
            "points": [[*point[:3], list(point[3].items())] for point in self._points],
            "recent": [as_json(record) for record in self._recent],
            "embeddings": dict(self._embeddings),
        }


def merge(reports: list[Report], now: float) -> Report:
    last = int(now) // STEP * STEP
    points: dict[int, list[Any]] = {
        start: [0, 0, Counter()] for start in range(last - (POINTS - 1) * STEP, last + 1, STEP)
    }
    embeddings = Counter(dict.fromkeys(("requests", "inputs", "calls", "calls_saved", "cache_hits"), 0))
    for report in reports:
        embeddings.update(report["embeddings"])
        for start, requests, errors, bins in report["points"]:
            if point := points.get(start):
                point[0] += requests
                point[1] += errors
                point[2].update(dict(bins))
    recent = sorted((entry for report in reports for entry in report["recent"]), key=lambda entry: entry["time"])
    return {
        "processes": len(reports),
        "waiting": sum(report["waiting"] for report in reports),
        "in_flight": sum(report["in_flight"] for report in reports),
        "series": [
            {
                "time": start,
                "requests": requests,
                "errors": errors,
                "p50_ms": _percentile(bins, 0.5),
                "p95_ms": _percentile(bins, 0.95),
            }
            for start, (requests, errors, bins) in points.items()
        ],
        "embeddings": dict(embeddings),
        "recent": recent[::-1][:RECENT],
    }


def merge_keys(keys: list[Report], others: list[Report]) -> list[Report]:
    """Cooldowns are shared already. Calls in flight and the quota last seen are each process's own."""
    by_label = {key["label"]: key for key in keys}
    for theirs in (key for report in others for key in report["keys"] if key["label"] in by_label):
        ours = by_label[theirs["label"]]
        ours["in_flight"] += theirs["in_flight"]
        models = {model["model"]: model for model in ours["models"]}
        for model in theirs["models"]:
            known = models.setdefault(model["model"], model | {"reason": None, "detail": None, "seconds_left": 0})
            quotas = sorted([*known["quota"], *model["quota"]], key=lambda quota: (quota["name"], -quota["left"]))
            known["quota"] = list({quota["name"]: quota for quota in quotas}.values())
        ours["models"] = [model for model in models.values() if model["reason"] or model["quota"]]
    return keys


def _percentile(bins: Counter[int], share: float) -> float | None:
    rank = share * bins.total()
    for position in sorted(bins):
        if (rank := rank - bins[position]) <= 0:
            return round(float(2 ** ((position + 0.5) / _BINS_PER_DOUBLING) - 1), 1)
    return None
