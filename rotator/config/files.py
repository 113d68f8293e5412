"""Reading key files and rotator.toml. No error here quotes a file, since any line may hold a key."""

import io
import tomllib
from pathlib import Path
from typing import Any

from dotenv import dotenv_values
from dotenv.parser import parse_stream

from rotator.errors import ConfigError


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None


def read_variables(path: Path, notices: list[str]) -> dict[str, str]:
    text = _text(path)
    seen = set()
    for line in parse_stream(io.StringIO(text)):
        source = line.original.string
        number = line.original.line + source[: len(source) - len(source.lstrip())].count("\n")
        if line.error or (line.key and (line.value is None or not line.key.isprintable())):
            raise ConfigError(f"{path}, line {number}: expected NAME=value, with any quotes closed.")
        if line.key and line.value:
            if line.key.upper() in seen:
                notices.append(f"{path}, line {number}: this name was set above, and only the last value counts.")
            seen.add(line.key.upper())
    # Interpolation takes time by the square of the lines, and the admin API writes a line for each key.
    values = dotenv_values(stream=io.StringIO(text), interpolate="${" in text)
    return {name: value for name, value in values.items() if value}


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply.") from None
