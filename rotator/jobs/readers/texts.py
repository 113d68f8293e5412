"""Chooses the reader for an input, and checks the texts and ids that it yields."""

import io
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from rotator.errors import ConfigError
from rotator.jobs import parquet
from rotator.jobs.readers.columns import parquet_records
from rotator.jobs.readers.folders import folder_records
from rotator.jobs.readers.layout import NO_HEADER_ADVICE, begins_as_table, has_columns
from rotator.jobs.readers.lines import json_records, plain_records
from rotator.jobs.readers.records import MAX_TEXT_LENGTH, RawRecord, Reading, without_blank_end
from rotator.jobs.readers.streams import STANDARD_INPUT, decoded, first_text, name_of, open_bytes, peek
from rotator.jobs.readers.tables import table_records
from rotator.jobs.rows import Id, Row

log = logging.getLogger("rotator")

FORMATS = ("lines", "jsonl", "csv", "tsv", "parquet")

_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "tsv", ".tab": "tsv"}
_BY_SUFFIX |= dict.fromkeys(parquet.SUFFIXES, "parquet")
_UNREADABLE = dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "is a workbook. Save the sheet as CSV.")
_UNREADABLE |= dict.fromkeys((".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".7z"), "is an archive. Unpack it.")
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"|\s*\[\s*"')


def read_texts(path: Path, reading: Reading, model: str, out: Path) -> Iterator[Row]:
    """Yields one row for each record. Raises ConfigError if the input as a whole cannot be read."""
    for record in without_blank_end(_records(path, reading, out)):
        record_id = _plain_id(record.id)
        if problem := record.problem or _problem(record.text, record_id, reading):
            yield Row(record.place, record_id, problem=problem)
        else:
            yield Row(record.place, record_id, model, record.text.encode())


def refuse_table_as_lines(path: Path, reading: Reading) -> None:
    """Raises ConfigError if `--format lines` would embed the raw rows of a table of several columns."""
    if reading.format == "lines" and _BY_SUFFIX.get(_suffix(path)) in ("csv", "tsv") and path.is_file():
        with open_bytes(path) as content:
            lines = _first_lines(content, reading)
        if has_columns(lines, reading):
            raise ConfigError(
                f"{path} has several columns, so leave out --format lines. {NO_HEADER_ADVICE} "
                "To embed its whole lines, give it a name that ends in .txt."
            )


def is_folder(path: Path) -> bool:
    return path != STANDARD_INPUT and path.is_dir()


def is_pipe(path: Path) -> bool:
    return path == STANDARD_INPUT or path.is_fifo()


def _records(path: Path, reading: Reading, out: Path) -> Iterator[RawRecord]:
    name, suffix = name_of(path), _suffix(path)
    if is_folder(path):
        if reading.format or reading.field:
            raise ConfigError(f"{name} is a folder, whose files are each one text. --format and --field do not apply.")
        yield from folder_records(path, reading, out)
        return
    if suffix in _UNREADABLE and not reading.format:
        raise ConfigError(f"{name} {_UNREADABLE[suffix]}")
    with open_bytes(path) as content:
        kind = reading.format or _BY_SUFFIX.get(suffix) or _format_by_content(content, path, reading)
        if reading.header is False and kind in ("jsonl", "parquet"):
            raise ConfigError(f"{name} is read as {kind}, and --no-header is only for CSV and TSV.")
        if kind == "parquet":
            yield from parquet_records(content, name, reading)
        else:
            with decoded(content, name, reading.encoding) as file:
                yield from _text_records(file, name, kind, reading)


def _text_records(file: io.TextIOWrapper, name: str, kind: str, reading: Reading) -> Iterator[RawRecord]:
    if kind == "jsonl":
        return json_records(file, name, reading)
    if kind in ("csv", "tsv"):
        return table_records(file, name, reading)
    if reading.field or reading.id_field:
        raise ConfigError(f"{name} is read as one text a line, so it has no fields. Say what it is with --format.")
    return plain_records(file, reading)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _first_lines(content: IO[bytes], reading: Reading) -> list[str]:
    """Returns the whole lines at the start of the input, or all that there is of the first."""
    lines = io.StringIO(first_text(content, reading.encoding), newline=None).readlines()
    return [line for line in lines if line.endswith("\n")] or lines


def _format_by_content(content: IO[bytes], path: Path, reading: Reading) -> str:
    """Guesses the format of an input whose name does not give it.

    Otherwise a table or JSON would be read as plain lines, and embedded with its syntax.
    """
    if peek(content).startswith(parquet.MAGIC):
        return "parquet"
    lines = _first_lines(content, reading)
    seems = "jsonl" if _JSON.match("".join(lines)) else "csv" if begins_as_table(lines, reading) else "lines"
    if reading.field or reading.id_field or reading.header is not None:
        return "jsonl" if seems == "jsonl" else "csv"
    if seems == "lines" or is_pipe(path):
        return seems
    # Only warn: any line is a valid text, and a file, unlike a pipe, could have had a suffix for its format.
    log.warning("%r is read as one text a line, but may be %s. If so, give --format %s.", path.name, seems, seems)
    return "lines"


def _problem(text: Any, record_id: Id, reading: Reading) -> str | None:
    if not isinstance(text, str) or not text.strip():
        return f"field {reading.text_field!r} is empty or not a string."
    if len(text) > MAX_TEXT_LENGTH:
        return f"it is longer than {MAX_TEXT_LENGTH >> 20} MB."
    if reading.id_field and record_id is None:
        return f"field {reading.id_field!r} holds no id."
    return None


def _plain_id(value: Any) -> Id:
    """Returns the value as an id: an integer if it is one of 64 bits, None if it cannot be an id, or else text."""
    if value is None or value == "" or isinstance(value, list | dict):
        return None
    if type(value) is int and -(2**63) <= value < 2**63:
        return value
    if isinstance(value, bytes):
        return value.hex()
    return str(value).encode(errors="replace").decode()
