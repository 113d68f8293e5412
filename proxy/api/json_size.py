"""Estimates from its bytes how much memory a JSON body will take once parsed, and rejects one with too many parts.

The check must come before parsing, which cannot be interrupted: a few kilobytes of gzip can expand to millions of empty
objects.
"""

import re
from dataclasses import dataclass

from rotator import BadRequestError

MAX_CONTAINERS = 250_000
MAX_STRINGS = 1_000_000
MAX_VALUES = 5_000_000  # high enough for long lists of token ids

# Roughly what CPython spends on each, in bytes.
_CONTAINER, _STRING, _VALUE = 150, 50, 40
# One non-ASCII character can make CPython store its whole string at four bytes a character.
_WIDEST = 4
_WIDE_ESCAPE = re.compile(rb"\\u(?!00)")


@dataclass(slots=True)
class JsonSize:
    """Counts the parts of a JSON text as its pieces arrive."""

    size: int = 0
    containers: int = 0
    strings: int = 0
    values: int = 0
    wide: bool = False  # the text may hold a non-ASCII character
    _in_string: bool = False
    _escaping: bool = False  # the last piece ended with the backslash of an escape

    @classmethod
    def at_most(cls, content: bytes) -> "JsonSize":
        """Returns a quick count for a small body. It may be too high, since punctuation inside strings is counted."""
        containers = content.count(b"{") + content.count(b"[")
        return cls(len(content), containers, 0, content.count(b","), _is_wide(content))

    def add(self, piece: bytes) -> None:
        """Counts the next piece of the text. Raises BadRequestError if a count exceeds its limit."""
        self.size += len(piece)
        self.wide = self.wide or _is_wide(piece)
        unescaped = piece[1:] if self._escaping else piece
        if b"\\" in unescaped:
            unescaped = unescaped.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escaping = unescaped.endswith(b"\\")
        parts = unescaped.split(b'"')  # the parts are alternately inside and outside strings
        first_outside = 1 if self._in_string else 0
        outside = b"".join(parts[first_outside::2])
        quotes = len(parts) - 1
        self.strings += (quotes + first_outside) // 2
        self._in_string = (quotes + first_outside) % 2 == 1
        self.containers += outside.count(b"{") + outside.count(b"[")
        self.values += outside.count(b",")
        self._check()

    @property
    def parsed_size(self) -> int:
        """The estimated bytes of memory that the parsed body takes."""
        text = self.size * _WIDEST if self.wide else self.size
        return text + _CONTAINER * self.containers + _STRING * self.strings + _VALUE * self.values

    def _check(self) -> None:
        for counted, most, what in (
            (self.containers, MAX_CONTAINERS, "objects and lists"),
            (self.strings, MAX_STRINGS, "strings"),
            (self.values, MAX_VALUES, "values"),
        ):
            if counted > most:
                raise BadRequestError(f"The body has more than {most:,} {what}.", status=413, code="request_too_large")


def _is_wide(content: bytes) -> bool:
    return not content.isascii() or _WIDE_ESCAPE.search(content) is not None
