"""Exports the internals that the bundled proxy needs beyond the public API. They may change with the proxy."""

from rotator.config.load import config_files, key_files, load_settings
from rotator.dialects import sse
from rotator.dialects.apis import BY_NAME as DIALECTS
from rotator.dialects.apis import INSPECTORS
from rotator.dialects.gemini.embedding import embedding_request as gemini_embedding_request
from rotator.model.record import AttemptRecord, Record
from rotator.model.request import VIA_HEADER, Reply, Request, Upload
from rotator.operations import Operations
from rotator.pipeline.context import Context
from rotator.pipeline.observers import Ended, Observer
from rotator.pipeline.serve import serve
from rotator.pipeline.services import Services
from rotator.pipeline.stages import StageBarrier, next_stage
from rotator.pipeline.stream import Stream
from rotator.store.base import USAGE_DAYS
from rotator.tasks import Supervisor

__all__ = [
    "DIALECTS",
    "INSPECTORS",
    "USAGE_DAYS",
    "VIA_HEADER",
    "AttemptRecord",
    "Context",
    "Ended",
    "Observer",
    "Operations",
    "Record",
    "Reply",
    "Request",
    "Services",
    "StageBarrier",
    "Stream",
    "Supervisor",
    "Upload",
    "config_files",
    "gemini_embedding_request",
    "key_files",
    "load_settings",
    "next_stage",
    "serve",
    "sse",
]
