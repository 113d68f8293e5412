"""Keeps the Prometheus metrics.

The number of series is bounded: a label's values come from the code or the configuration, or are capped here.
"""

import asyncio
import os
from collections import Counter as Tally
from collections import defaultdict
from operator import attrgetter
from typing import Literal

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

from rotator.hosting import Ended, Observer, Operations, Record
from rotator.pool.status import STATES
from rotator.usage.totals import COST_UNITS, OTHER, Names, Totals

MAX_MODELS = 200  # values of the model label; a model gets one only once it has answered
MAX_CLIENTS = 1000
_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_Mode = Literal["livesum", "livemax", "mostrecent"]  # how a gauge's values from several workers are combined
_labels_of = attrgetter("route", "status", "caller")


class Metrics(Observer):
    """Counts requests and attempts that have ended, and reads the gauges when it is scraped."""

    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"rotator_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str, *labels: str, mode: _Mode = "livesum") -> Gauge:
            return Gauge(f"rotator_{name}", text, labels, registry=registry, multiprocess_mode=mode)

        self._seconds = Histogram(
            "rotator_request_seconds",
            "Time to the reply, or a stream's first output",
            ["route"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self._requests = counter("requests", "Requests", "route", "status", "client")
        self._attempts = counter("attempts", "Upstream calls", "provider", "outcome")
        self._extra_calls = counter("extra_calls", "Hedges, continuations and repeats", "purpose", "outcome")
        self._tokens = counter("tokens", "Tokens used", "model", "client", "direction")
        self._cost = counter("cost_dollars", "Cost of the calls whose price is known", "model", "client")
        self._unpriced = counter("unpriced_requests", "Requests whose price is not known", "model", "client")
        self._estimated = counter("estimated_requests", "Requests whose tokens are an estimate", "model", "client")
        self._waited = counter("wait_seconds", "Time spent waiting for a key")
        self._broken = counter("broken_streams", "Streams that ended with an error event")
        self._inputs = counter("embedding_inputs", "Inputs asked for", "source")
        self._keys = gauge("keys", "Keys", "provider", "state", mode="mostrecent")
        self._degraded = gauge("degraded", "1 while the store is unavailable", mode="livemax")
        self._waiting = gauge("waiting", "Requests waiting for a key")
        self._in_flight = gauge("in_flight", "Upstream calls under way")
        self._tasks = gauge("tasks", "asyncio tasks")
        self._models, self._clients = Names(MAX_MODELS), Names(MAX_CLIENTS)
        self._providers: set[str] = set()

    def observe(self, ended: Ended) -> None:
        for (_, provider, outcome, purpose), count in ended.attempts.items():
            self._attempts.labels(provider, outcome).inc(count)
            if purpose:
                self._extra_calls.labels(purpose, outcome).inc(count)
        for (route, status, client), count in Tally(map(_labels_of, ended.records)).items():
            self._requests.labels(route, status, self._clients[client]).inc(count)
        self._count_times(ended.records)
        self._count_inputs([record for record in ended.records if record.inputs])
        self._broken.inc(sum([record.status == 200 for record in ended.records if record.error]))
        used: defaultdict[tuple[str, str], list[Totals]] = defaultdict(list)
        for row, totals in ended.usage.items():
            if totals.requests or totals.input or totals.cost:
                used[row.model, row.client_name].append(totals)
        for (model, client), rows in used.items():
            self._count_usage(model, client, Totals.sum(rows))

    def _count_times(self, records: list[Record]) -> None:
        by_route: defaultdict[str, list[float]] = defaultdict(list)
        for record in records:
            by_route[record.route].append(record.first_output or record.seconds)
        for route, seconds in by_route.items():
            histogram = self._seconds.labels(route)
            for value in seconds:
                histogram.observe(value)
        self._waited.inc(sum([record.waited for record in records]))

    def _count_inputs(self, records: list[Record]) -> None:
        if records:
            hits = sum([record.cache_hits for record in records])
            self._inputs.labels("cache").inc(hits)
            self._inputs.labels("provider").inc(sum([record.inputs for record in records]) - hits)

    def _count_usage(self, model: str, client: str, totals: Totals) -> None:
        labels = (
            self._models[model] if totals.requests or totals.output else self._models.get(model, OTHER),
            self._clients[client],
        )
        self._tokens.labels(*labels, "input").inc(totals.input)
        self._tokens.labels(*labels, "output").inc(totals.output)
        # No series is created for a zero amount, so that an unknown cost is not mistaken for "free".
        for counter, amount in (
            (self._cost, totals.cost / COST_UNITS),
            (self._unpriced, totals.unpriced),
            (self._estimated, totals.estimated),
        ):
            if amount:
                counter.labels(*labels).inc(amount)

    async def keep_refreshing(self, operations: Operations) -> None:
        """Updates this worker's gauges every second, if there are several workers.

        Any worker may be the one that is scraped, and it reads the others' values from a shared folder.
        """
        while _has_workers():
            self._read_own_gauges(operations)
            await asyncio.sleep(1)

    def _read_own_gauges(self, operations: Operations) -> None:
        self._waiting.set(operations.waiting)
        self._in_flight.set(operations.in_flight)
        self._degraded.set(operations.store.degraded)
        self._tasks.set(len(asyncio.all_tasks()))

    async def _count_keys(self, operations: Operations) -> None:
        states = await operations.key_states()
        self._providers.update(provider for provider, _ in states)
        for provider in self._providers:
            for state in STATES:
                self._keys.labels(provider, state).set(states[provider, state])

    async def render(self, operations: Operations) -> bytes:
        """Returns the metrics of all workers, in Prometheus's text format."""
        await self._count_keys(operations)
        self._read_own_gauges(operations)
        registry = self._registry
        if _has_workers():
            registry = CollectorRegistry()
            multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return await asyncio.to_thread(generate_latest, registry)


def _has_workers() -> bool:
    return "PROMETHEUS_MULTIPROC_DIR" in os.environ
