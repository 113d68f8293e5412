"""Converts an unfinished job of the first release into a ledger.

That release left an array in OUT.partial, and its length in OUT.progress.
"""

import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
import orjson
from pydantic import BaseModel, ValidationError

from rotator.jobs.ledger import Ledger, cannot_resume
from rotator.jobs.rows import Row, Spent, digest_of

HEADER = 128  # bytes before the first vector


class ProgressFile(BaseModel):
    """The contents of OUT.progress."""

    version: Literal[1]
    job: dict[str, Any]
    rows: int
    width: int
    tokens: int
    sha256: str  # of the texts whose vectors were saved


def upgrade(out: Path, parameters: dict[str, Any], rows: Iterable[Row] | None) -> None:
    """Converts the first release's files for `out`, if any, into a ledger. They are left alone if that fails.

    `rows` is None if the input is a pipe, which cannot be read once for the conversion and again for the job.
    """
    partial, record = Path(f"{out}.partial"), Path(f"{out}.progress")
    if _is_array(partial):
        if not record.exists():
            partial.unlink()  # it had not yet saved a row
        elif rows is None:
            raise cannot_resume("the earlier run read a file, not a pipe", partial)
        else:
            _convert(partial, _read(record, partial, parameters), parameters, rows)
    record.unlink(missing_ok=True)


def _is_array(partial: Path) -> bool:
    if not partial.exists():
        return False
    with partial.open("rb") as file:
        start = file.read(HEADER)
    # The first release left the header as zeros until the array was complete.
    return not start.strip(b"\0") or start.startswith(np.lib.format.MAGIC_PREFIX)


def _read(record: Path, partial: Path, parameters: dict[str, Any]) -> ProgressFile:
    try:
        done = ProgressFile.model_validate_json(record.read_bytes())
    except ValidationError:
        raise cannot_resume(f"{record} is damaged or from another version", partial) from None
    if done.job != {name: value for name, value in parameters.items() if name != "target"}:  # `target` was not recorded
        raise cannot_resume(f"the earlier run used {done.job}, not {parameters}", partial)
    if partial.stat().st_size < HEADER + done.rows * done.width * 4:
        raise cannot_resume(f"{partial} has lost rows", partial)
    return done


def _convert(partial: Path, done: ProgressFile, parameters: dict[str, Any], rows: Iterable[Row]) -> None:
    draft = Path(f"{partial}.new")
    draft.unlink(missing_ok=True)
    try:
        with contextlib.closing(Ledger(draft, parameters)) as ledger, partial.open("rb") as array:
            ledger.save(_results(array, done, rows, partial), Spent(done.tokens, unpriced=done.tokens))
        draft.replace(partial)
    finally:
        draft.unlink(missing_ok=True)


def _results(array: IO[bytes], done: ProgressFile, rows: Iterable[Row], partial: Path) -> Iterator[tuple[bytes, bytes]]:
    texts = hashlib.sha256()
    array.seek(HEADER)
    for row in itertools.islice(rows, done.rows):
        texts.update(orjson.dumps(row.payload.decode()))
        yield digest_of(row.payload), array.read(done.width * 4)
    if texts.hexdigest() != done.sha256:
        advice = "if it is a CSV or TSV file, which the earlier run took for one text a line, give --format lines"
        raise cannot_resume(f"the first {done.rows} lines of the input have changed ({advice})", partial)
