"""Reads files of plain lines, of JSON Lines, and of one JSON list."""

import io
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, cast

import orjson

from rotator.errors import ConfigError
from rotator.jobs.readers.lists import list_items
from rotator.jobs.readers.records import BLANK, MAX_TEXT_LENGTH, RawRecord, Reading, matching, shown
from rotator.jobs.readers.streams import encoding_problem, first_text


class Line(NamedTuple):
    """A line without its line ending, or an item of a JSON list."""

    place: str
    text: str
    problem: str | None


def read_lines(file: IO[str], encoding: str, max_length: int = MAX_TEXT_LENGTH) -> Iterator[Line]:
    for number, line in enumerate(iter(lambda: file.readline(max_length), ""), 1):
        if len(line) == max_length:
            while line and not line.endswith("\n"):
                line = file.readline(max_length)
            yield Line(f"line {number}", "", f"it is longer than {max_length >> 20} MB.")
        else:
            text = line.removeprefix("\ufeff").rstrip("\r\n")  # concatenated files have a BOM in each part
            yield Line(f"line {number}", text, encoding_problem(text, encoding) or _line_problem(text))


def read_json(file: io.TextIOWrapper, name: str, max_length: int = MAX_TEXT_LENGTH) -> Iterator[Line]:
    """Yields the text of each record of a JSON list or of JSON Lines. Blank lines are skipped."""
    file.reconfigure(newline=None)  # no JSON string holds a bare CR, so one ends a line
    if not first_text(cast(IO[bytes], file.buffer), file.encoding).lstrip().startswith("["):
        yield from (line for line in read_lines(file, file.encoding, max_length) if line.problem != BLANK)
        return
    number = 0
    try:
        for number, text in enumerate(list_items(file, max_length), 1):
            too_long = f"it is longer than {max_length >> 20} MB." if len(text) > max_length else None
            yield Line(f"item {number}", text, too_long or encoding_problem(text, file.encoding))
    except UnicodeError:
        raise  # `streams.decoded` turns it into a ConfigError
    except ValueError as error:
        advice = "It must be one JSON list, or have one object on each line."
        raise ConfigError(f"{name}, item {number + 1}: bad JSON ({error}). {advice}") from None


def json_object(line: Line) -> dict[str, Any]:
    """Parses the line as a JSON object, or raises a ValueError that says what is wrong with it."""
    if line.problem:
        raise ValueError(line.problem)
    try:
        record = orjson.loads(line.text)
    except orjson.JSONDecodeError as error:
        raise ValueError(f"bad JSON at column {error.colno}: {error.msg}. Put one object on each line.") from None
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object.")
    return record


def plain_records(file: IO[str], reading: Reading) -> Iterator[RawRecord]:
    for line in read_lines(file, reading.encoding):
        yield RawRecord(line.place, line.text, problem=line.problem)


def json_records(file: io.TextIOWrapper, name: str, reading: Reading) -> Iterator[RawRecord]:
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


def _line_problem(text: str) -> str | None:
    if "\r" in text:
        return "it holds a lone CR. Remove it, or save the file with LF or CRLF line ends."
    return None if text.strip() else BLANK
