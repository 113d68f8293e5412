"""A JSON list, read an item at a time so that its length takes no memory."""

import json
import re
from collections.abc import Iterator
from typing import IO

INITIAL_READ = 1 << 16  # characters

_SPACE = re.compile(r"[\s\ufeff]*")


def list_items(file: IO[str], longest: int) -> Iterator[str]:
    """Yields the JSON text of each item. Raises ValueError where the file stops being a list."""
    text = _Text(file, longest)
    text.take("[")
    while text.next_character() != "]":
        yield text.take_value()
        if text.next_character() != "]":
            text.take(",")
    text.take("]")
    if text.next_character():
        raise ValueError("more follows the end of the list")


class _Text:
    """The part of a file that has been read and not yet taken."""

    def __init__(self, file: IO[str], longest: int) -> None:
        self._file, self._longest = file, longest
        self._text, self._position = "", 0
        self._decoder = json.JSONDecoder()

    def next_character(self) -> str:
        """Passes over white space, and returns what follows it, which is nothing at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._position)
            self._position = space.end() if space else self._position
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def take(self, character: str) -> None:
        if (found := self.next_character()) != character:
            raise ValueError(f"expected {character!r}" if found else "the list is cut short")
        self._position += 1

    def take_value(self) -> str:
        while True:
            try:
                _, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                if len(self._text) - self._position > self._longest:
                    raise ValueError(f"{error.msg}, or it is longer than {self._longest >> 20} MB") from None
                if not self._read_more():
                    raise ValueError(error.msg) from None
            except RecursionError:
                raise ValueError("it is nested too deeply") from None
            else:
                if end < len(self._text) or not self._read_more():  # a number may go on
                    value, self._position = self._text[self._position : end], end
                    return value

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long item is parsed only a few times. False at the end of the file."""
        more = self._file.read(max(INITIAL_READ, len(self._text) - self._position))
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)
