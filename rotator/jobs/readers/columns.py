"""Reads records from Parquet files."""

import contextlib
import io
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO

from rotator.errors import ConfigError
from rotator.jobs.parquet import load_pyarrow
from rotator.jobs.readers.records import RawRecord, Reading, column

ROWS_AT_ONCE = 1024


def parquet_records(file: IO[bytes], name: str, reading: Reading) -> Iterator[RawRecord]:
    pyarrow = load_pyarrow()
    try:
        with _seekable(file) as source:
            table = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            names = table.schema_arrow.names
            text = column(names, reading.text_field, "--field", name)
            id_column = column(names, reading.id_field, "--id-field", name) if reading.id_field else None
            blocks = table.iter_batches(ROWS_AT_ONCE, columns=list({text, id_column or text}))
            for number, record in enumerate(itertools.chain.from_iterable(block.to_pylist() for block in blocks), 1):
                yield RawRecord(f"row {number}", record[text], record.get(id_column))
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise ConfigError(f"{name} cannot be read as Parquet: {error}") from None


@contextlib.contextmanager
def _seekable(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """Yields the file, or a temporary copy if it is a pipe or compressed, since Parquet's index is at the end."""
    if isinstance(file, io.BufferedReader) and file.seekable():
        yield file
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        yield copy
