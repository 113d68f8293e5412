"""Works out from a table's first lines where it begins, and what separates its cells."""

import csv
import logging
import re
from collections import Counter
from typing import Any, NamedTuple

from rotator.errors import ConfigError
from rotator.jobs.readers.records import Reading, matching

log = logging.getLogger("rotator")

SEPARATORS = ",;\t|"
NO_HEADER_ADVICE = "If it has no header, give --no-header, and --field with the column's number, counting from 1."
MAX_TITLE_LINES = 10
# Used for a table of one column. A spreadsheet that separates by semicolons does not quote its commas.
_NO_SEPARATOR = "\x1f"
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?[,;\t ]*\n?', re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")


class Layout(NamedTuple):
    """How a table is written."""

    start: int  # the number of lines above its first row
    separator: str
    is_spaced: bool  # whether a space follows each separator, as when it is typed by hand

    def dialect(self, reading: Reading) -> dict[str, Any]:
        """Returns the arguments for `csv.reader`."""
        quoting = csv.QUOTE_MINIMAL if reading.quotes else csv.QUOTE_NONE
        return {"delimiter": self.separator, "skipinitialspace": self.is_spaced, "quoting": quoting}


def find_layout(lines: list[str], name: str, reading: Reading) -> Layout | None:
    """Returns the table's layout, or None if it has no rows. Raises ConfigError if the lines are ambiguous."""
    declared, filled = _declared_and_filled(lines)
    if not filled:
        return None
    if reading.header is False:
        return _layout(lines, filled[0], declared or _common_separator(lines[filled[0] :], name, reading))
    start = _header_line(lines, filled, reading)
    layout = _layout(lines, start, declared or _header_separator(lines[start], reading.text_field))
    if reading.header is None and _could_be_data(_rows(lines[start:], layout.dialect(reading)), reading):
        raise ConfigError(
            f"{name}, line {start + 1}: this may be a row of data, and not a header. {NO_HEADER_ADVICE} "
            "If it is the header, give --header."
        )
    if start > filled[0]:
        log.warning(
            "%s: line %d is the header, and what is above it is left out. %s", name, start + 1, NO_HEADER_ADVICE
        )
    return layout


def begins_as_table(lines: list[str], reading: Reading) -> bool:
    """True if the lines declare a separator, or begin with a header that has the wanted column.

    The header may be under a title only if it has several columns.
    """
    declared, filled = _declared_and_filled(lines)
    if declared or not filled:
        return bool(declared)
    start = _header_line(lines, filled, reading)
    cells = _header_cells(lines[start], reading.text_field)
    return bool(matching(cells, reading.text_field)) and (start == filled[0] or len(cells) > 1)


def has_columns(lines: list[str], reading: Reading) -> bool:
    """True if some separator splits every row into the same number of cells, and more than one."""
    return any(_evenness(lines, separator, reading) == 1 for separator in SEPARATORS)


def _declared_and_filled(lines: list[str]) -> tuple[str | None, list[int]]:
    """Returns the separator that a line such as `sep=;` declares, and the indexes of the other lines with content."""
    filled = [index for index, line in enumerate(lines) if line.strip(SEPARATORS + ' "\n')]
    if filled and (found := _DECLARED_SEPARATOR.fullmatch(lines[filled[0]])):
        return found[1], filled[1:]
    return None, filled


def _layout(lines: list[str], start: int, separator: str) -> Layout:
    return Layout(start, separator, lines[start].count(f"{separator} ") == lines[start].count(separator) > 0)


def _header_line(lines: list[str], filled: list[int], reading: Reading) -> int:
    """Returns the index of the header: a line that names the wanted column and has at most a title above it.

    If there is no such line, it returns the first line with content.
    """
    field, found = reading.text_field, None
    for count, index in enumerate(filled[: MAX_TITLE_LINES + 1]):
        cells, separator = _header_cells(lines[index], field), _header_separator(lines[index], field)
        if not matching(cells, field):
            continue
        width = _count_filled(cells)
        is_set_apart = not count or filled[count - 1] < index - 1
        is_widest = all(_count_filled(_cells(lines[above], separator)) < max(width, 2) for above in filled[:count])
        if not (is_set_apart or is_widest or reading.header):
            continue
        if width > 1 and (found is None or _evenness(lines[index:], separator, reading)):
            return index
        # Keep looking: the name alone on its line may be a title, such as "Reviews" above "id,reviews".
        found = index if found is None else found
    return filled[0] if found is None else found


def _could_be_data(rows: list[list[str]], reading: Reading) -> bool:
    """True if the first row may hold the wanted name only by chance."""
    header = [cell.strip() for cell in rows[0]] if rows else []
    names = list(filter(None, header))
    if names == [str(number) for number in range(len(names))] and len(rows) > 1:
        return False  # as pandas writes columns that have no names
    for wanted in filter(None, (reading.text_field, reading.id_field)):
        if wanted.strip().isdecimal() and int(wanted) <= len(header):
            return bool(matching(header, wanted))
    found = matching(header, reading.text_field)
    if len(names) < 2 or not found:
        return False
    # Such as "1,text,Hello", where the second column says what kind of thing each row is.
    position = header.index(found[0])
    recurs = [row[position : position + 1] == found[:1] for row in rows[1:] if row != rows[0]]
    return bool(_NUMBER.fullmatch(names[0])) or 2 * sum(recurs) > len(recurs) > 1


def _header_separator(header: str, field: str) -> str:
    """Returns the separator that makes the wanted name a cell. In a tie, the one that gives most cells wins."""

    def merit(separator: str) -> tuple[bool, int]:
        cells = _cells(header, separator)
        return bool(matching(cells, field)), len(cells)

    return max(_NO_SEPARATOR + SEPARATORS, key=merit)


def _common_separator(lines: list[str], name: str, reading: Reading) -> str:
    """Returns the separator that splits the rows most evenly, for a table that has no header."""
    evenness = {separator: _evenness(lines, separator, reading) for separator in SEPARATORS}
    best = [separator for separator, share in evenness.items() if share == max(evenness.values()) > 0]
    if len(best) < 2 or "\t" in best:
        return "\t" if "\t" in best else next(iter(best), _NO_SEPARATOR)
    # Under the wrong separator, the quotes round a cell end up inside cells.
    quotes = {one: str(_rows(lines, {"delimiter": one, "skipinitialspace": True})).count('"') for one in best}
    best = [separator for separator in best if quotes[separator] == min(quotes.values())]
    if len(best) > 1:
        raise ConfigError(
            f"{name} may be separated by {' or '.join(map(repr, best))}. "
            f"Say which on a first line of its own, such as sep={best[0]}"
        )
    return best[0]


def _evenness(lines: list[str], separator: str, reading: Reading) -> float:
    """Returns the share of rows that have the commonest number of cells, or 0 unless most rows have several."""
    widths = [len(row) for row in _rows(lines, Layout(0, separator, True).dialect(reading))]
    several = Counter(width for width in widths if width > 1)
    return max(several.values()) / len(widths) if 2 * several.total() > len(widths) else 0


def _rows(lines: list[str], dialect: dict[str, Any]) -> list[list[str]]:
    """Returns the rows that are not blank, or none on a CSV error, which is reported later when that row is read."""
    try:
        return [row for row in csv.reader(lines, **dialect) if _count_filled(row)]
    except csv.Error:
        return []


def _header_cells(line: str, field: str) -> list[str]:
    return _cells(line, _header_separator(line, field))


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader(line.splitlines(), delimiter=separator, skipinitialspace=True), [])


def _count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
