"""Reads key files and rotator.toml. No error here quotes a file, since any line may hold a key."""

import io
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from dotenv import dotenv_values

from rotator.errors import ConfigError

FROM_ENVIRONMENT = "\0"  # in an untrusted file, replaces each value that ${NAME} would read from the environment

# A blank line, a comment or an assignment. dotenv skips any other line, and only logs a warning.
_STATEMENT = re.compile(
    r"""
    [^\S\n]*+
    (?: (?:export[^\S\n]++)? (?P<name>[^=\#\s]++) [^\S\n]*+ = [^\S\n]*+
        (?P<value> '(?:\\[\s\S]|[^'\\])*+' | "(?:\\[\s\S]|[^"\\])*+" | (?!['"]).*+ )
    )?
    [^\S\n]*+ (?:\#.*+)? (?:\n|\Z)
    """,
    re.VERBOSE,
)


def read_variables(path: Path, notices: list[str], *, trusted: bool = True) -> dict[str, str]:
    """Returns the variables that a key file sets.

    Unless the file is `trusted`, a ${NAME} that refers to the environment expands to FROM_ENVIRONMENT.
    """
    text = _text(path)
    notices += _check_statements(text, path)
    # Interpolate only if needed: it is quadratic in the number of lines, and the admin API writes a line per key.
    interpolate = "${" in text
    values = dotenv_values(stream=io.StringIO(text), interpolate=interpolate and trusted)
    if interpolate and not trusted:
        # dotenv prefers an earlier line of the file to the environment, so prepend a line that masks each variable.
        masks = "".join(f"'{name}'={FROM_ENVIRONMENT}\n" for name in os.environ if "'" not in name)
        masked = dotenv_values(stream=io.StringIO(masks + text))
        values = {name: masked[name] for name in values}
    return {name: value for name, value in values.items() if value}


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply.") from None


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None


def _check_statements(text: str, path: Path) -> list[str]:
    """Returns a notice for each name that is set more than once. Raises ConfigError for a line that dotenv skips."""
    notices, seen, position, number = [], set(), 0, 1
    while position < len(text):
        statement = _STATEMENT.match(text, position)
        if not statement or not (statement["name"] or "").isprintable():
            raise ConfigError(f"{path}, line {number}: expected NAME=value, with any quotes closed.")
        if (statement["value"] or "").strip("'\"")[:1] not in ("", "#"):
            if statement["name"].upper() in seen:
                notices.append(f"{path}, line {number}: this name was set above, and only the last value counts.")
            seen.add(statement["name"].upper())
        position, number = statement.end(), number + statement[0].count("\n")
    return notices
