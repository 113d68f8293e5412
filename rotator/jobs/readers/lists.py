"""Reads a JSON list an item at a time, so that its length takes no memory."""

import json
from collections.abc import Iterator
from typing import IO

# The compiled backend turns half a surrogate pair into "?", which would embed another text.
from ijson.backends import python as ijson
from ijson.common import JSONError

CHUNK = 1 << 16  # characters


def list_items(file: IO[str], longest: int) -> Iterator[str]:
    """Yields the JSON text of each item. Raises ValueError where the file stops being a list."""
    source = _Source(file, longest)
    try:
        for item in ijson.items(source, "item", use_float=True, buf_size=CHUNK):
            source.since_item = 0
            yield json.dumps(item)
    except JSONError as error:
        raise ValueError(str(error)[:100]) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


class _Source:
    """The file as UTF-8, for as long as no item passes the limit."""

    def __init__(self, file: IO[str], longest: int) -> None:
        self._file, self._longest, self.since_item = file, longest, 0
        self._is_at_start = True

    def read(self, size: int) -> bytes:
        if self.since_item > self._longest:
            raise ValueError(f"it is longer than {self._longest >> 20} MB")
        text = self._file.read(size)
        if text and self._is_at_start:
            text, self._is_at_start = text.removeprefix("\ufeff"), False
        self.since_item += len(text)
        return text.encode()
