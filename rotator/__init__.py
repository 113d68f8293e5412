"""Sends chat and embedding requests through a rotating pool of API keys. These names are the whole public API."""

from rotator.config.settings import Settings
from rotator.dialects.deltas import assemble_stream
from rotator.errors import (
    BadRequestError,
    ConfigError,
    ModelNotFoundError,
    NoUsableKeyError,
    ProviderError,
    RateLimitError,
    RotatorError,
    StreamError,
)
from rotator.library.batcher import EmbeddingBatcher
from rotator.library.client import RotatingClient

__all__ = [
    "BadRequestError",
    "ConfigError",
    "EmbeddingBatcher",
    "ModelNotFoundError",
    "NoUsableKeyError",
    "ProviderError",
    "RateLimitError",
    "RotatingClient",
    "RotatorError",
    "Settings",
    "StreamError",
    "assemble_stream",
]
