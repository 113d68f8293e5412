"""Edits a user's file under a lock and replaces it atomically. The functions here do blocking I/O."""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import SoftFileLock, Timeout

from rotator.errors import ConfigError

LOCK_WAIT = 5  # seconds


def read_text(path: Path) -> str:
    """Returns the file's text with its line endings unchanged, or "" if it does not exist."""
    try:
        return path.read_bytes().decode()
    except FileNotFoundError:
        return ""
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None


@contextlib.contextmanager
def locked(path: Path) -> Iterator[Path]:
    """Locks the file and yields its resolved path. Writing to that path leaves a symbolic link to the file intact."""
    real = path.resolve()
    lock = real.with_name(f".{real.name}.lock")
    try:
        real.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A soft lock leaves no file behind in the user's folder.
        with SoftFileLock(lock, timeout=LOCK_WAIT):
            yield real
    except Timeout:
        raise ConfigError(f"Another process is editing {path}. Try again or, if none is, delete {lock}.") from None
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None


def replace_text(path: Path, text: str) -> None:
    """Replaces the file atomically, so that no reader sees it half written. Its owner and mode are preserved."""
    old = path.stat() if path.exists() else None
    if old and not os.access(path, os.W_OK):
        raise ConfigError(f"Cannot write {path}: it is read-only.")
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")  # readable by its owner alone
    try:
        with open(descriptor, "wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(descriptor)
        if old:
            if hasattr(os, "chown"):
                os.chown(draft, old.st_uid, old.st_gid)
            os.chmod(draft, stat.S_IMODE(old.st_mode))
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
