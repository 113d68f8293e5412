"""Recognises Parquet files, and imports pyarrow, which is an optional dependency."""

from typing import Any

from rotator.errors import ConfigError

SUFFIXES = (".parquet", ".pq")
MAGIC = b"PAR1\x15"  # includes the first byte of a page header, since a text file could begin with "PAR1"


def load_pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise ConfigError("Parquet needs an extra: pip install 'rotator-proxy[parquet]'.") from None
    return pyarrow
