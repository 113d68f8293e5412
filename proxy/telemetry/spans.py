"""Makes OpenTelemetry spans in the GenAI conventions. They come from a request's record, so they hold no prompt."""

import asyncio
import threading
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import propagate
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context

from rotator.hosting import AttemptRecord, Record
from rotator.model.record import NO_FAILURE
from rotator.usage.segments import MAX_ATTEMPTS

MAX_FLUSH_SECONDS = 3.0  # how long shutdown waits for the last export

# The conventions' names for our routes and providers, where they differ from ours.
_OPERATIONS = {
    "chat/completions": "chat",
    "messages": "chat",
    "responses": "chat",
    "completions": "text_completion",
    "generateContent": "generate_content",
}
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex_ai": "gcp.vertex_ai",
    "xai": "x_ai",
}


class Spans:
    """Makes a server span for each request, with a child client span for each attempt. A thread exports them."""

    def __init__(self, exporters: list[str]) -> None:
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "rotator-proxy"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for exporter in [_exporter(name) for name in exporters]:
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("rotator")

    def add(self, record: Record, headers: Mapping[str, str]) -> None:
        """Makes the spans of a finished request. They join the caller's trace, if the headers name one."""
        operation, began = _OPERATIONS.get(record.route, record.route), record.ended - record.seconds
        span = self._start(operation, record.model, propagate.extract(headers), SpanKind.SERVER, began)
        if span.is_recording():
            _describe(span, _of_request(record), record.safe_error)
            for attempt in record.attempts[-MAX_ATTEMPTS:]:
                self._add_attempt(operation, attempt, record, set_span_in_context(span))
        span.end(_nanoseconds(record.ended))

    async def aclose(self) -> None:
        """Exports the remaining spans. The wait is limited, so that a hung collector cannot block the exit."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        await asyncio.to_thread(closing.join, MAX_FLUSH_SECONDS)

    def _add_attempt(self, operation: str, attempt: AttemptRecord, record: Record, parent: Context) -> None:
        span = self._start(operation, attempt.model, parent, SpanKind.CLIENT, attempt.began)
        failure = None if attempt.outcome in NO_FAILURE else attempt.outcome
        _describe(span, _of_attempt(attempt) | _of_usage(attempt), failure, attempt.reason)
        # A shared embedding call may still be running after this request's caller has left.
        span.end(_nanoseconds(attempt.ended or record.ended))

    def _start(self, operation: str, model: str, parent: Context, kind: SpanKind, began: float) -> Span:
        attributes = {"gen_ai.operation.name": operation, "gen_ai.request.model": model} if model else {}
        name = f"{operation} {model}".strip()
        return self._tracer.start_span(name, parent, kind, attributes, start_time=_nanoseconds(began))


def _exporter(name: str) -> SpanExporter:
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry.load()()
        return exporter
    raise LookupError(f"no exporter named '{name}' is installed. The extra has OTLP over http/protobuf.")


def _describe(span: Span, attributes: dict[str, Any], error: str | None, reason: str | None = None) -> None:
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})
    if error:
        span.set_attribute("error.type", error)
        span.set_status(StatusCode.ERROR, reason)


def _of_request(record: Record) -> dict[str, Any]:
    provider, _, model = record.target.partition("/")
    return {
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider) or None,
        "gen_ai.response.model": model or None,
        "gen_ai.response.time_to_first_chunk": record.first_output,
        "http.response.status_code": record.status,
        "rotator.request.id": record.id,
        "rotator.client": record.caller,
        "rotator.wait_seconds": record.waited,
        "rotator.cost": record.cost,
    }


def _of_attempt(attempt: AttemptRecord) -> dict[str, Any]:
    return {
        "gen_ai.provider.name": _PROVIDERS.get(attempt.provider, attempt.provider),
        "http.response.status_code": attempt.status or None,
        "rotator.key": attempt.key,
        "rotator.outcome": attempt.outcome,
        "rotator.purpose": attempt.purpose or None,
        "rotator.provider_code": attempt.code,
    }


def _of_usage(attempt: AttemptRecord) -> dict[str, Any]:
    """Returns a call's usage. It is on no other span, so that adding up a trace counts it once."""
    if not attempt.usage.total:
        return {}
    return {
        "gen_ai.usage.input_tokens": attempt.usage.input,
        "gen_ai.usage.output_tokens": attempt.usage.output,
        "gen_ai.usage.cache_read.input_tokens": attempt.usage.cached,
        "gen_ai.usage.cache_write.input_tokens": attempt.usage.cache_written,
        "rotator.usage.estimated": attempt.estimated,
    }


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
