"""Reads a folder in which each file is one text."""

import os
from collections.abc import Iterator
from pathlib import Path

from rotator.errors import ConfigError
from rotator.jobs.readers.records import MAX_TEXT_LENGTH, RawRecord, Reading
from rotator.jobs.readers.streams import encoding_problem, open_text

_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")


def folder_records(folder: Path, reading: Reading, out: Path) -> Iterator[RawRecord]:
    """Yields a record for each file, in order of path, which is also its id.

    Hidden files, the operating system's own and the job's output files are left out.
    """
    own_folder = out.resolve().parent
    for path in _files(folder):
        if f"{path.name}.".startswith(f"{out.name}.") and path.parent.resolve() == own_folder:
            continue
        name = os.fsencode(path.relative_to(folder).as_posix()).decode(errors="backslashreplace")
        try:
            text = _read(path, reading.encoding)
        except (ConfigError, ValueError) as error:
            yield RawRecord(name, id=name, problem=str(error))
        except OSError as error:
            yield RawRecord(name, id=name, problem=f"it cannot be read: {error.strerror}.")
        else:
            yield RawRecord(name, text, name)


def _files(folder: Path) -> Iterator[Path]:
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if name.startswith(".") or name.lower() in _CLUTTER:
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _files(path)
        else:
            yield path


def _read(path: Path, encoding: str) -> str:
    if not path.is_file():
        raise ValueError("it is not a file, or a link to one.")
    with open_text(path, encoding) as file:
        file.reconfigure(newline=None)
        text = file.read(MAX_TEXT_LENGTH).removeprefix("\ufeff")
        if file.read(1):
            raise ValueError(f"it is longer than {MAX_TEXT_LENGTH >> 20} MB.")
    if flaw := encoding_problem(text, encoding):
        raise ValueError(flaw)
    if not text.strip():
        raise ValueError("it is empty.")
    return text
