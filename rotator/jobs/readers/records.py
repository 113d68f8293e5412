"""The record type that every reader yields, and the rules that the readers share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rotator.errors import ConfigError

MAX_TEXT_LENGTH = 16 << 20  # characters
MAX_BLANKS = 2**20  # at the end of a file; a spreadsheet has this many rows
BLANK = "it is blank, and every record needs a row. Remove it."


@dataclass(frozen=True, slots=True)
class Reading:
    """How the user has asked for the input to be read."""

    format: str | None = None  # if None, the file's name or content decides
    field: str | None = None
    id_field: str | None = None
    encoding: str = "utf-8"
    quotes: bool = True  # whether a quote in a table's cell has a meaning
    header: bool | None = None  # whether a table has one. If None, its first row must clearly be a header.

    @property
    def text_field(self) -> str:
        return self.field or "text"


class RawRecord(NamedTuple):
    """A record's text and id as the file has them, not yet checked."""

    place: str
    text: Any = None
    id: Any = None
    problem: str | None = None


def without_blank_end(records: Iterable[RawRecord]) -> Iterator[RawRecord]:
    """Drops blank records at the end of a file. Others are kept, since dropping one would shift later rows."""
    held: list[RawRecord] = []
    for record in records:
        held.append(record)
        if record.problem != BLANK or len(held) > MAX_BLANKS:
            yield from held
            held.clear()


def matching(names: Iterable[str], wanted: str) -> list[str]:
    """Returns the names equal to `wanted` or, if there are none, those that differ only in case or outer spaces."""
    names = list(names)
    exact = [name for name in names if name == wanted]
    return exact or [name for name in names if name.strip().casefold() == wanted.strip().casefold()]


def column(names: Sequence[str], wanted: str, flag: str, table: str) -> str:
    """Returns the one name that matches `wanted`, or raises ConfigError."""
    found = matching(names, wanted)
    if len(found) > 1:
        raise ConfigError(f"{table} has {len(found)} columns named {wanted!r}. Rename all but one.")
    if not found:
        raise ConfigError(f"{table} has no column {wanted!r}. Choose one of {shown(names)} with {flag}.")
    return found[0]


def shown(names: Iterable[str]) -> list[str]:
    """Returns the first few names, shortened for an error message."""
    return [name[:40] for name in list(names)[:20]]
