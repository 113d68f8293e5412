"""What the bundled proxy needs beyond the public names. It changes along with the proxy."""

from rotator.config.load import config_files, load_settings
from rotator.dialects import sse
from rotator.dialects.replies import ANTHROPIC, DIALECTS, OPENAI
from rotator.model.record import Attempt, Record
from rotator.model.request import VIA_HEADER, Request, Upload
from rotator.pipeline.stream import Stream
from rotator.store.base import USAGE_DAYS

__all__ = [
    "ANTHROPIC",
    "DIALECTS",
    "OPENAI",
    "USAGE_DAYS",
    "VIA_HEADER",
    "Attempt",
    "Record",
    "Request",
    "Stream",
    "Upload",
    "config_files",
    "load_settings",
    "sse",
]
