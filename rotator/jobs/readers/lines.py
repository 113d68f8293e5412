"""Files with one record on each line: plain text, and JSON Lines."""

from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import orjson

from rotator.jobs.readers.records import BLANK, LONGEST_TEXT, Entry, Reading, matching, shown
from rotator.jobs.readers.streams import flaw_in


class Line(NamedTuple):
    """A line without its end."""

    place: str
    text: str
    problem: str | None


def read_lines(file: IO[str], encoding: str, longest: int = LONGEST_TEXT) -> Iterator[Line]:
    for number, line in enumerate(iter(lambda: file.readline(longest), ""), 1):
        if len(line) == longest:
            while line and not line.endswith("\n"):
                line = file.readline(longest)
            yield Line(f"line {number}", "", f"it is longer than {longest >> 20} MB.")
        else:
            text = line.removeprefix("\ufeff").rstrip("\r\n")  # files that were joined have a mark in each part
            yield Line(f"line {number}", text, flaw_in(text, encoding) or _misshapen(text))


def json_object(line: Line) -> dict[str, Any]:
    """Raises ValueError, which says what is wrong with the line."""
    if line.problem:
        raise ValueError(line.problem)
    try:
        record = orjson.loads(line.text)
    except orjson.JSONDecodeError as error:
        raise ValueError(f"bad JSON at column {error.colno}: {error.msg}. Put one object on each line.") from None
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object. Put one object on each line.")
    return record


def plain_entries(file: IO[str], reading: Reading) -> Iterator[Entry]:
    for line in read_lines(file, reading.encoding):
        yield Entry(line.place, line.text, problem=line.problem)


def json_entries(file: IO[str], reading: Reading) -> Iterator[Entry]:
    for line in read_lines(file, reading.encoding):
        record_id = None
        try:
            record = json_object(line)
            if reading.id_field:
                record_id = _field(record, reading.id_field, "--id-field")
            yield Entry(line.place, _field(record, reading.text_field, "--field"), record_id)
        except ValueError as error:
            yield Entry(line.place, id=record_id, problem=str(error))


def _field(record: dict[str, Any], name: str, flag: str) -> Any:
    if name in record:
        return record[name]
    found = matching(record, name)
    if len(found) != 1:
        raise ValueError(f"it has no field {name!r}. Choose one of {shown(record)} with {flag}.")
    return record[found[0]]


def _misshapen(text: str) -> str | None:
    if "\r" in text:
        return "it holds a lone CR. Remove it, or save the file with LF or CRLF line ends."
    return None if text.strip() else BLANK
