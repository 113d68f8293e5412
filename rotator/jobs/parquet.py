"""Parquet, which needs an extra."""

from typing import Any

from rotator.errors import ConfigError

SUFFIXES = (".parquet", ".pq")
MAGIC = b"PAR1\x15"  # with the first byte of a page, since a text could begin with the letters


def load_pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ConfigError("Parquet needs an extra: pip install 'rotator-proxy[parquet]'.") from None
    return pyarrow
