"""Prometheus metrics. Every label takes its values from the code or the configuration, models aside."""

import asyncio
import os
from collections import Counter as Tally
from functools import lru_cache

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

from rotator.hosting import AttemptRecord, Observer, Operations, Record

MOST_MODELS = 200  # and only those that have answered
_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_STATES = ("ready", "cooling", "set_aside", "paused")


class Metrics(Observer):
    """Counts requests and attempts as they end, and reads the gauges when it is scraped."""

    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"rotator_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str, *labels: str, summed: bool = True) -> Gauge:
            return Gauge(
                f"rotator_{name}", text, labels, registry=registry, multiprocess_mode="livesum" if summed else "livemax"
            )

        seconds = Histogram(
            "rotator_request_seconds",
            "Time to the reply, or a stream's first output",
            ["route"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self._seconds = lru_cache(64)(seconds.labels)
        self._requests = counter("requests", "Requests", "route", "status", "client")
        self._attempts = counter("attempts", "Upstream calls", "provider", "outcome")
        self._tokens = counter("tokens", "Tokens used", "model", "client", "direction")
        self._waited = counter("wait_seconds", "Time spent waiting for a key")
        self._broken = counter("broken_streams", "Streams that ended with an error event")
        self._inputs = counter("embedding_inputs", "Inputs asked for", "source")
        self._keys = gauge("keys", "Keys", "provider", "state", summed=False)
        self._degraded = gauge("degraded", "1 while Redis is unavailable", summed=False)
        self._waiting = gauge("waiting", "Requests waiting for a key")
        self._in_flight = gauge("in_flight", "Upstream calls under way")
        self._tasks = gauge("tasks", "asyncio tasks")
        self._models: set[str] = set()
        self._providers: set[str] = set()
        # Counters take a lock for each step, so steps are added up here and handed over together.
        self._unsent: Tally[tuple[Counter, *tuple[str | int, ...]]] = Tally()

    def attempt_ended(self, attempt: AttemptRecord) -> None:
        self._unsent[self._attempts, attempt.provider, attempt.outcome] += 1

    def request_ended(self, record: Record) -> None:
        unsent, usage = self._unsent, record.usage
        unsent[self._requests, record.route, record.status, record.caller] += 1
        self._seconds(record.route).observe(record.first_output or record.seconds)
        if record.waited:
            self._waited.inc(record.waited)
        if record.status == 200 and record.attempts:
            model = f"{record.attempts[-1].provider}/{record.attempts[-1].model}"
            if model not in self._models and len(self._models) < MOST_MODELS:
                self._models.add(model)
            model = model if model in self._models else "other"
            unsent[self._tokens, model, record.caller, "input"] += usage.input
            unsent[self._tokens, model, record.caller, "output"] += usage.output
        if record.status == 200 and record.error:
            self._broken.inc()
        if record.inputs:
            unsent[self._inputs, "cache"] += record.cache_hits
            unsent[self._inputs, "provider"] += record.inputs - record.cache_hits

    async def keep_refreshing(self, operations: Operations) -> None:
        """With several workers, each writes its values to a shared folder, since any of them may be scraped."""
        while _has_workers():
            for second in range(10):
                await self._refresh(operations, keys=second == 0)  # counting a large pool's keys is slow
                await asyncio.sleep(1)

    async def _refresh(self, operations: Operations, *, keys: bool) -> None:
        for (counter, *labels), amount in self._unsent.items():
            counter.labels(*labels).inc(amount)
        self._unsent.clear()
        self._waiting.set(operations.waiting)
        self._in_flight.set(operations.in_flight)
        self._degraded.set(operations.store.degraded)
        self._tasks.set(len(asyncio.all_tasks()))
        if keys:
            states = await operations.key_states()
            self._providers.update(provider for provider, _ in states)
            for provider in self._providers:
                for state in _STATES:
                    self._keys.labels(provider, state).set(states[provider, state])

    async def render(self, operations: Operations) -> bytes:
        await self._refresh(operations, keys=True)
        registry = self._registry
        if _has_workers():
            registry = CollectorRegistry()
            multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return await asyncio.to_thread(generate_latest, registry)


def _has_workers() -> bool:
    return "PROMETHEUS_MULTIPROC_DIR" in os.environ
