"""The files of `rotator embed`: the texts that it reads, and the array that it can resume writing."""

import hashlib
import io
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import orjson
from pydantic import BaseModel, ValidationError

from rotator import ConfigError, ProviderError

MAX_LINE = 16 << 20
HEADER = 128  # The size of a .npy header for any two-dimensional float32 array.


def read_texts(path: Path, field: str | None) -> Iterator[str]:
    """One text a line. No line is ever skipped, so row n of the output is line n + 1."""
    blank = 0
    with path.open("rb") as file:
        for number, raw in enumerate(iter(lambda: file.readline(MAX_LINE), b""), 1):
            try:
                text = _parse(raw, field)
            except ValueError as error:
                raise ConfigError(f"{path}, line {number}: {error}") from error
            if text is None:
                blank = blank or number
            elif blank:
                raise ConfigError(f"{path}, line {blank}: it is blank, and every line needs a row. Remove it.")
            else:
                yield text


def _parse(raw: bytes, field: str | None) -> str | None:
    if len(raw) == MAX_LINE:
        raise ValueError(f"it is longer than {MAX_LINE >> 20} MB.")
    try:
        line = raw.decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8. Save the file as UTF-8.") from None
    if "\0" in line:
        raise ValueError("it holds a NUL character. Remove it, or save the file as UTF-8 if it is not.")
    if "\r" in line:
        raise ValueError("it holds a lone CR. Remove it, or save the file with LF or CRLF line ends.")
    if not line.strip():
        return None
    if field is None:
        return line
    try:
        record = orjson.loads(line)
    except orjson.JSONDecodeError as error:
        raise ValueError(f"bad JSON at column {error.colno}: {error.msg}. Put one object on each line.") from None
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object. Put one object on each line.")
    if field not in record:
        raise ValueError(f"it has no field {field!r}. Choose one of {list(record)[:20]} with --field.")
    if not isinstance(text := record[field], str) or not text.strip():
        raise ValueError(f"field {field!r} is empty or not a string.")
    return text


class Progress(BaseModel):
    """The stored record of an unfinished output."""

    version: Literal[1] = 1
    job: dict[str, Any]
    rows: int = 0
    width: int = 0
    tokens: int = 0
    # Covers only the texts already embedded, so a later line that is rejected can be mended.
    sha256: str = hashlib.sha256().hexdigest()


class Output:
    """Rows go to OUT.partial, which has no header and so cannot be loaded, until all are there."""

    def __init__(self, path: Path, job: dict[str, Any], texts: Iterator[str]) -> None:
        """Pick up any earlier run, taking from `texts` those that it embedded."""
        self._path, self._partial, self._record = path, Path(f"{path}.partial"), Path(f"{path}.progress")
        self._hash = hashlib.sha256()
        self.progress = Progress(job=job)
        if path.exists():
            raise ConfigError(f"{path} already exists. Delete it, or choose another --out.")
        if not (self._partial.exists() and self._record.exists()):
            self._record.unlink(missing_ok=True)
            self._partial.write_bytes(bytes(HEADER))
        elif obstacle := self._resume(job, texts):
            raise ConfigError(f"Cannot resume: {obstacle}. To start again, delete {self._partial}.")

    def _resume(self, job: dict[str, Any], texts: Iterator[str]) -> str | None:
        try:
            self.progress = done = Progress.model_validate_json(self._record.read_bytes())
        except ValidationError:
            return f"{self._record} is damaged or from another version"
        if done.job != job:
            return f"the earlier run used {done.job}, not {job}"
        for text in islice(texts, done.rows):
            self._hash.update(orjson.dumps(text))
        if self._hash.hexdigest() != done.sha256:
            return f"the first {done.rows} lines of the input have changed"
        if self._partial.stat().st_size < (size := HEADER + done.rows * done.width * 4):
            return f"{self._partial} has lost rows"
        os.truncate(self._partial, size)  # A killed run may have written past its record.
        return None

    def append(self, texts: list[str], vectors: list[bytes], tokens: int) -> None:
        done = self.progress
        done.width = done.width or len(vectors[0]) // 4
        if any(len(vector) != done.width * 4 for vector in vectors):
            raise ProviderError(f"The model's vectors are no longer {done.width} wide.")
        # The rows reach the disk before the record that counts them.
        _write(self._partial, "ab", b"".join(vectors))
        for text in texts:
            self._hash.update(orjson.dumps(text))
        done.rows, done.tokens, done.sha256 = (
            done.rows + len(texts),
            done.tokens + tokens,
            self._hash.hexdigest(),
        )
        _write(draft := Path(f"{self._record}.new"), "wb", done.model_dump_json().encode())
        draft.replace(self._record)

    def finish(self) -> None:
        header, shape = io.BytesIO(), (self.progress.rows, self.progress.width)
        np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
        _write(self._partial, "r+b", header.getvalue())
        self._partial.replace(self._path)
        self._record.unlink()


def _write(path: Path, mode: str, data: bytes) -> None:
    with path.open(mode) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
