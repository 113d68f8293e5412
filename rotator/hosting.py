"""What the bundled proxy needs beyond the public names. It changes along with the proxy."""

from rotator.calls import VIA_HEADER, Call, Upload
from rotator.config.load import config_files, load_settings
from rotator.events import Attempt, Record
from rotator.store.base import USAGE_DAYS
from rotator.stream import Stream
from rotator.wire import sse
from rotator.wire.dialects import ANTHROPIC, DIALECTS, OPENAI

__all__ = [
    "ANTHROPIC",
    "DIALECTS",
    "OPENAI",
    "USAGE_DAYS",
    "VIA_HEADER",
    "Attempt",
    "Call",
    "Record",
    "Stream",
    "Upload",
    "config_files",
    "load_settings",
    "sse",
]
