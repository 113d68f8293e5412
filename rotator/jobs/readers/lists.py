"""Reads a JSON list one item at a time, so that memory use does not grow with its length."""

import json
from collections.abc import Iterator
from typing import IO

# The pure Python backend is used because the compiled one turns a lone surrogate into "?", which changes the text.
from ijson.backends import python as ijson
from ijson.common import JSONError

CHUNK = 1 << 16  # characters


def list_items(file: IO[str], max_length: int) -> Iterator[str]:
    """Yields the JSON text of each item. Raises ValueError where the file stops being a list."""
    source = _Source(file, max_length)
    try:
        for item in ijson.items(source, "item", use_float=True, buf_size=CHUNK):
            source.since_item = 0
            yield json.dumps(item)
    except JSONError as error:
        raise ValueError(str(error)[:100]) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


class _Source:
    """Gives ijson the file as UTF-8 bytes, and raises ValueError once an item is longer than the limit."""

    def __init__(self, file: IO[str], max_length: int) -> None:
        self._file, self._max_length, self.since_item = file, max_length, 0
        self._is_at_start = True

    def read(self, size: int) -> bytes:
        if self.since_item > self._max_length:
            raise ValueError(f"it is longer than {self._max_length >> 20} MB")
        text = self._file.read(size)
        if text and self._is_at_start:
            text, self._is_at_start = text.removeprefix("\ufeff"), False
        self.since_item += len(text)
        return text.encode()
