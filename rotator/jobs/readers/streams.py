"""Opens an input, which is a file or a pipe and may be compressed with gzip."""

import contextlib
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from rotator.errors import ConfigError

STANDARD_INPUT = Path("-")

_GZIP = b"\x1f\x8b"
_UNDECODED = re.compile("[\udc80-\udcff]")


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    with contextlib.ExitStack() as stack:
        file = cast(IO[bytes], sys.stdin.buffer) if path == STANDARD_INPUT else stack.enter_context(path.open("rb"))
        if peek(file).startswith(_GZIP):
            file = cast(IO[bytes], stack.enter_context(gzip.GzipFile(fileobj=file)))
        try:
            yield file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ConfigError(f"{name_of(path)} is a gzip file that is cut short or damaged: {error}.") from None


@contextlib.contextmanager
def open_text(path: Path, encoding: str) -> Iterator[io.TextIOWrapper]:
    with open_bytes(path) as content, decoded(content, name_of(path), encoding) as file:
        yield file


@contextlib.contextmanager
def decoded(content: IO[bytes], name: str, encoding: str) -> Iterator[io.TextIOWrapper]:
    """Wraps the bytes as text, and leaves line endings unchanged.

    Bytes that do not decode are kept as surrogates, so that `encoding_problem` can report the record that has them.
    """
    try:
        with io.TextIOWrapper(content, encoding, errors="surrogateescape", newline="\n") as file:
            yield file
    except UnicodeError:
        raise ConfigError(f"{name} is not {encoding.upper()}. Check --encoding.") from None


def peek(file: IO[bytes]) -> bytes:
    """Returns the first bytes without consuming them."""
    return cast(io.BufferedReader, file).peek(io.DEFAULT_BUFFER_SIZE)


def first_text(file: IO[bytes], encoding: str) -> str:
    """Returns the start of a file as text, without consuming it."""
    return peek(file).decode(encoding, errors="replace").removeprefix("\ufeff")


def encoding_problem(text: str, encoding: str) -> str | None:
    """Returns a message if the text has undecodable bytes or a NUL, which suggest the wrong encoding."""
    if not text.isascii() and _UNDECODED.search(text):
        return f"it is not {encoding.upper()}. Save the file as UTF-8, or name its encoding with --encoding."
    if "\0" in text:
        return "it holds a NUL character. Remove it, or save the file as UTF-8 if it is not."
    return None
