"""CSV and TSV, as spreadsheets save them."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

from rotator.errors import ConfigError
from rotator.jobs.readers.records import BLANK, LONGEST_TEXT, Entry, Reading, column, matching
from rotator.jobs.readers.streams import flaw_in

SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for a lone column, whose commas a spreadsheet that uses semicolons leaves bare
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?[,;\t ]*', re.IGNORECASE)


def table_entries(file: io.TextIOWrapper, name: str, reading: Reading) -> Iterator[Entry]:
    """The first row that is not blank names the columns."""
    file.reconfigure(newline=None)  # so that a cell of several lines is the same text on every system
    csv.field_size_limit(LONGEST_TEXT)
    lines = _lines(file, name)
    declared, above = None, 0
    for top in lines:
        if found := _DECLARED_SEPARATOR.fullmatch(top.rstrip("\n")):
            declared = found[1]
        elif top.strip(SEPARATORS + ' "\n'):
            break
        above += 1
    else:
        return
    if flaw := flaw_in(top, reading.encoding):
        raise ConfigError(f"{name}, line {above + 1}: {flaw}")

    dialect = _dialect(top, declared or _separator(top, reading.text_field), reading)
    rows = _numbered(itertools.chain([top], lines), dialect, above, name)
    place, header = next(rows)
    try:
        table = _Table(header, name, reading)
    except ConfigError as error:
        advice = f"The header is taken to be {place}: remove any title above it. With no header, give --format lines."
        raise ConfigError(f"{error} {advice}") from None
    for place, cells in rows:
        is_empty_line = len(cells) <= 1 and not "".join(cells).strip()
        if len(header) == 1 or not is_empty_line:  # under several columns, that is no record at all
            yield table.entry(place, cells)


def is_header(line: str, field: str) -> bool:
    """Whether a table that begins so has the column."""
    line = line.strip()
    return bool(_DECLARED_SEPARATOR.fullmatch(line) or matching(_cells(line, _separator(line, field)), field))


class _Table:
    """Finds a row's text and id, by the header."""

    def __init__(self, header: list[str], name: str, reading: Reading) -> None:
        self._width, self._encoding = len(header), reading.encoding
        self._text = header.index(column(header, reading.text_field, "--field", name))
        self._id = header.index(column(header, reading.id_field, "--id-field", name)) if reading.id_field else None

    def entry(self, place: str, cells: list[str]) -> Entry:
        if not "".join(cells).strip():
            return Entry(place, problem=BLANK)
        # Spreadsheets may leave out empty cells at the end, but a lone cell is a piece of a broken row.
        if "".join(cells[self._width :]).strip() or len(cells) == 1 < self._width:
            problem = f"the header has {self._width} cells, and this row {len(cells)}."
            return Entry(place, problem=f"{problem} Put quotes round a cell that holds a separator or a line break.")
        cells += [""] * (self._width - len(cells))
        text = cells[self._text]
        record_id = None if self._id is None else cells[self._id].strip()
        if flaw := flaw_in(text + (record_id or ""), self._encoding):
            return Entry(place, id=record_id, problem=flaw)
        return Entry(place, text, record_id)


def _lines(file: io.TextIOWrapper, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_TEXT), ""), 1):
        if len(line) == LONGEST_TEXT:
            raise ConfigError(f"{name}, line {number}: it is longer than {LONGEST_TEXT >> 20} MB.")
        yield line.removeprefix("\ufeff") if number == 1 else line


def _separator(header: str, field: str) -> str:
    """The one that sets the wanted column apart, and of several such, or of none, the one that finds most columns."""

    def merit(separator: str) -> tuple[bool, int]:
        cells = _cells(header, separator)
        return bool(matching(cells, field)), len(cells)

    return max(_NO_SEPARATOR + SEPARATORS, key=merit)


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader(line.splitlines(), delimiter=separator, skipinitialspace=True), [])


def _dialect(header: str, separator: str, reading: Reading) -> dict[str, Any]:
    return {
        "delimiter": separator,
        "skipinitialspace": header.count(f"{separator} ") == header.count(separator) > 0,  # typed by hand
        "quoting": csv.QUOTE_MINIMAL if reading.quotes else csv.QUOTE_NONE,
        "strict": True,
    }


def _numbered(lines: Iterator[str], dialect: dict[str, Any], above: int, name: str) -> Iterator[tuple[str, list[str]]]:
    """Each row, with the line on which it begins. After a stray quote, nobody can tell where the rows end."""
    reader, place = csv.reader(lines, **dialect), f"line {above + 1}"
    try:
        for cells in reader:
            yield place, cells
            place = f"line {above + reader.line_num + 1}"
    except csv.Error as error:
        advice = "Mend its quotes, or give --no-quotes if quotes in this file are plain text."
        raise ConfigError(f"{name}, {place}: the row cannot be read ({error}). {advice}") from None
