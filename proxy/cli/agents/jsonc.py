"""Reads JSON with comments and trailing commas, which the agents' settings files allow."""

import json
import re
from pathlib import Path
from typing import Any

_STRING = r'("(?:\\.|[^"\\])*")'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[\]}}])")


def read_jsonc(path: Path) -> Any:
    """Returns the file's value, or an empty object if the file is missing or empty. Raises OSError or ValueError."""
    text = path.read_text("utf-8-sig") if path.is_file() else ""
    return json.loads(_TRAILING_COMMA.sub(r"\1", _COMMENT.sub(r"\1", text)).strip() or "{}")
