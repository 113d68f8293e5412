"""Files of plain lines, and of JSON records: one on each line, or all in one list."""

import io
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, cast

import orjson

from rotator.errors import ConfigError
from rotator.jobs.readers.lists import list_items
from rotator.jobs.readers.records import BLANK, MAX_TEXT_LENGTH, RawRecord, Reading, matching, shown
from rotator.jobs.readers.streams import first_text, flaw_in


class Line(NamedTuple):
    """A line without its end, or an item of a JSON list."""

    place: str
    text: str
    problem: str | None


def read_lines(file: IO[str], encoding: str, longest: int = MAX_TEXT_LENGTH) -> Iterator[Line]:
    for number, line in enumerate(iter(lambda: file.readline(longest), ""), 1):
        if len(line) == longest:
            while line and not line.endswith("\n"):
                line = file.readline(longest)
            yield Line(f"line {number}", "", f"it is longer than {longest >> 20} MB.")
        else:
            text = line.removeprefix("\ufeff").rstrip("\r\n")  # files that were joined have a mark in each part
            yield Line(f"line {number}", text, flaw_in(text, encoding) or _misshapen(text))


def read_json(file: io.TextIOWrapper, name: str, longest: int = MAX_TEXT_LENGTH) -> Iterator[Line]:
    """Yields the text of each record of a JSON list or of JSON Lines, in which a blank line is no record."""
    file.reconfigure(newline=None)  # no JSON string holds a bare CR, so one ends a line
    if not first_text(cast(IO[bytes], file.buffer), file.encoding).lstrip().startswith("["):
        yield from (line for line in read_lines(file, file.encoding, longest) if line.problem != BLANK)
        return
    number = 0
    try:
        for number, text in enumerate(list_items(file, longest), 1):
            too_long = f"it is longer than {longest >> 20} MB." if len(text) > longest else None
            yield Line(f"item {number}", text, too_long or flaw_in(text, file.encoding))
    except UnicodeError:
        raise  # whoever opened the file explains it
    except ValueError as error:
        advice = "It must be one JSON list, or have one object on each line."
        raise ConfigError(f"{name}, item {number + 1}: bad JSON ({error}). {advice}") from None


def json_object(line: Line) -> dict[str, Any]:
    """Raises ValueError, which says what is wrong with the line."""
    if line.problem:
        raise ValueError(line.problem)
    try:
        record = orjson.loads(line.text)
    except orjson.JSONDecodeError as error:
        raise ValueError(f"bad JSON at column {error.colno}: {error.msg}. Put one object on each line.") from None
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object.")
    return record


def plain_entries(file: IO[str], reading: Reading) -> Iterator[RawRecord]:
    for line in read_lines(file, reading.encoding):
        yield RawRecord(line.place, line.text, problem=line.problem)


def json_entries(file: io.TextIOWrapper, name: str, reading: Reading) -> Iterator[RawRecord]:
    for line in read_json(file, name):
        record_id = None
        try:
            if line.text.startswith('"') and not (line.problem or reading.field or reading.id_field):
                yield RawRecord(line.place, orjson.loads(line.text))  # a list of strings has no fields
                continue
            record = json_object(line)
            if reading.id_field:
                record_id = _field(record, reading.id_field, "--id-field")
            yield RawRecord(line.place, _field(record, reading.text_field, "--field"), record_id)
        except ValueError as error:
            yield RawRecord(line.place, id=record_id, problem=str(error))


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
