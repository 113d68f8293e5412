"""Reads CSV and TSV files, as spreadsheets save them."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rotator.errors import ConfigError
from rotator.jobs.readers.layout import NO_HEADER_ADVICE, find_layout
from rotator.jobs.readers.records import BLANK, MAX_TEXT_LENGTH, RawRecord, Reading, column
from rotator.jobs.readers.streams import encoding_problem

MAX_SAMPLE_LINES = 200  # from which the layout is worked out


def table_records(file: io.TextIOWrapper, name: str, reading: Reading) -> Iterator[RawRecord]:
    """Yields a table's records. Columns are chosen by name or, if there is no header, by number."""
    file.reconfigure(newline=None)  # so that a cell of several lines is the same text on every system
    csv.field_size_limit(MAX_TEXT_LENGTH)
    lines = _lines(file, name)
    sample = list(itertools.islice(lines, MAX_SAMPLE_LINES))
    layout = find_layout(sample, name, reading)
    if layout is None:
        if any(map(str.strip, lines)):
            raise ConfigError(f"{name} begins with {MAX_SAMPLE_LINES} blank lines. Remove them.")
        return
    if reading.header is not False and (flaw := encoding_problem(sample[layout.start], reading.encoding)):
        raise ConfigError(f"{name}, line {layout.start + 1}: {flaw}")

    rows = _numbered(itertools.chain(sample[layout.start :], lines), layout.dialect(reading), layout.start, name)
    if reading.header is False:
        first = list(itertools.islice(rows, MAX_SAMPLE_LINES))
        table, rows = _by_number([cells for _, cells in first], name, reading), itertools.chain(first, rows)
    else:
        table = _by_name(next(rows)[1], name, reading)
    for place, cells in rows:
        is_empty_line = len(cells) <= 1 and not "".join(cells).strip()
        if table.width == 1 or not is_empty_line:  # in a table of several columns, an empty line is skipped
            yield table.record(place, cells)


class _Table:
    """Finds a row's text and id."""

    def __init__(self, width: int, text: int, record_id: int | None, encoding: str) -> None:
        self.width, self._text, self._id, self._encoding = width, text, record_id, encoding

    def record(self, place: str, cells: list[str]) -> RawRecord:
        if not "".join(cells).strip():
            return RawRecord(place, problem=BLANK)
        # Spreadsheets may leave out empty cells at the end, but a lone cell is a piece of a broken row.
        if "".join(cells[self.width :]).strip() or len(cells) == 1 < self.width:
            problem = f"the table has {self.width} cells, and this row {len(cells)}."
            return RawRecord(
                place, problem=f"{problem} Put quotes round a cell that holds a separator or a line break."
            )
        cells += [""] * (self.width - len(cells))
        text = cells[self._text]
        record_id = None if self._id is None else cells[self._id].strip()
        if flaw := encoding_problem(text + (record_id or ""), self._encoding):
            return RawRecord(place, id=record_id, problem=flaw)
        return RawRecord(place, text, record_id)


def _by_name(header: list[str], name: str, reading: Reading) -> _Table:
    try:
        text = header.index(column(header, reading.text_field, "--field", name))
        record_id = header.index(column(header, reading.id_field, "--id-field", name)) if reading.id_field else None
    except ConfigError as error:
        raise ConfigError(f"{error} {NO_HEADER_ADVICE}") from None
    return _Table(len(header), text, record_id, reading.encoding)


def _by_number(rows: list[list[str]], name: str, reading: Reading) -> _Table:
    """Returns the reader for a table with no header. Its width is the commonest number of cells in `rows`."""
    [(width, _)] = Counter(len(cells) for cells in rows if "".join(cells).strip()).most_common(1)

    def position(number: str, flag: str) -> int:
        if not (number.strip().isdecimal() and 1 <= int(number) <= width):
            raise ConfigError(f"With --no-header, give {flag} the number of a column of {name}, from 1 to {width}.")
        return int(number) - 1

    text = position(reading.field or ("1" if width == 1 else ""), "--field")
    record_id = position(reading.id_field, "--id-field") if reading.id_field else None
    return _Table(width, text, record_id, reading.encoding)


def _lines(file: io.TextIOWrapper, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_TEXT_LENGTH), ""), 1):
        if len(line) == MAX_TEXT_LENGTH:
            raise ConfigError(f"{name}, line {number}: it is longer than {MAX_TEXT_LENGTH >> 20} MB.")
        yield line.removeprefix("\ufeff") if number == 1 else line


def _numbered(lines: Iterator[str], dialect: dict[str, Any], above: int, name: str) -> Iterator[tuple[str, list[str]]]:
    """Yields each row with the line on which it begins.

    A stray quote raises ConfigError for the whole file, since the rows after it cannot be told apart.
    """
    reader, place = csv.reader(lines, strict=True, **dialect), f"line {above + 1}"
    try:
        for cells in reader:
            yield place, cells
            place = f"line {above + reader.line_num + 1}"
    except csv.Error as error:
        advice = "Mend its quotes, or give --no-quotes if quotes in this file are plain text."
        raise ConfigError(f"{name}, {place}: the row cannot be read ({error}). {advice}") from None
