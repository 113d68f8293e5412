"""Writes a job's output files. Each appears at its path only once it is complete."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson

from rotator.jobs.parquet import load_pyarrow
from rotator.jobs.rows import Finished

FLOAT = np.dtype("<f4")
ROW_GROUP_BYTES = 16 << 20
ROW_GROUP_ROWS = 32_768


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Opens a temporary file, which replaces `path` if the block ends without an error."""
    draft = Path(f"{path}.new")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # the ledger is deleted next
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json_lines(path: Path, values: Iterable[Any]) -> None:
    with atomic_file(path) as file:
        for value in values:
            file.write(orjson.dumps(value, option=orjson.OPT_APPEND_NEWLINE))


def write_npy(path: Path, rows: Iterable[Finished], count: int, width: int) -> None:
    """Writes a float32 array. A row without a vector is all NaN, so that no search mistakes it for a real one."""
    missing = np.full(width, np.nan, FLOAT).tobytes()
    with atomic_file(path) as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": FLOAT.str, "fortran_order": False, "shape": (count, width)}
        )
        for row in rows:
            file.write(row.result or missing)


def write_parquet(path: Path, rows: Iterable[Finished], width: int, id_type: str | None) -> None:
    """Writes the columns `id`, if `id_type` is given, and `embedding`, which is null in a row without a vector."""
    pyarrow = load_pyarrow()
    vector_type = pyarrow.list_(pyarrow.float32())
    schema = pyarrow.schema([("id", id_type), ("embedding", vector_type)] if id_type else [("embedding", vector_type)])
    group_size = min(ROW_GROUP_BYTES // (width * FLOAT.itemsize) + 1, ROW_GROUP_ROWS)
    pairs = ((row.id, row.result) for row in rows)
    with atomic_file(path) as file, pyarrow.parquet.ParquetWriter(file, schema, use_dictionary=False) as writer:
        while group := list(itertools.islice(pairs, group_size)):
            ids = [str(one) if id_type == "string" and one is not None else one for one, _ in group]
            vectors = [np.frombuffer(vector, FLOAT) if vector else None for _, vector in group]
            writer.write_table(pyarrow.Table.from_pydict({"id": ids, "embedding": vectors}, schema))
