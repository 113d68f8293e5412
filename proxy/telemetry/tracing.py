"""Sets up tracing if the standard OTEL_* variables ask for it. Otherwise OpenTelemetry is not even imported."""

import logging
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from proxy.telemetry.spans import Spans

log = logging.getLogger("rotator")


def open_spans() -> "Spans | None":
    """Returns the Spans that the variables configure, or None if tracing is off or cannot be set up.

    A faulty set-up only logs a warning, since requests matter more than their traces.
    """
    if not (exporters := _exporters()):
        return None
    try:
        from proxy.telemetry.spans import Spans

        return Spans(exporters)
    except ImportError:
        log.warning("OTEL_* variables are set, but no spans are sent. Install the extra: rotator-proxy[otel].")
    except (LookupError, ValueError) as error:
        log.warning("No spans are sent, since the OTEL_* variables cannot be used: %s", error)
    return None


def _exporters() -> list[str]:
    """Returns the entry-point names of the exporters that the variables ask for."""
    if _variable("SDK_DISABLED") == "true":
        return []
    has_endpoint = _variable("EXPORTER_OTLP_TRACES_ENDPOINT") or _variable("EXPORTER_OTLP_ENDPOINT")
    names = _variable("TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    protocol = _variable("EXPORTER_OTLP_TRACES_PROTOCOL") or _variable("EXPORTER_OTLP_PROTOCOL") or "http/protobuf"
    otlp = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}.get(protocol, f"otlp over {protocol}")
    return [otlp if name == "otlp" else name for name in names.replace(",", " ").split() if name != "none"]


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()
