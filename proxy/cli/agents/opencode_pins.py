"""Finds the user's OpenCode agents that are pinned to a model, since each must be overridden by name.

A plugin could override them all, but OpenCode would then wait for npm at start-up: over a minute, when offline.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from proxy.cli.agents.jsonc import read_jsonc

_FILES = ("config.json", "opencode.json", "opencode.jsonc")
_FRONT_MATTER = re.compile(r"---\s*\n(.*?)\n---", re.DOTALL)


def pinned_agents() -> list[str]:
    """Returns the names of the agents that set a model. Unreadable files are skipped, for OpenCode to report."""
    above = [Path.cwd(), *Path.cwd().parents]
    folders = [Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "opencode"]
    folders += [folder / ".opencode" for folder in (*above, Path.home())] + _named_by("OPENCODE_CONFIG_DIR")
    files = [folder / name for folder in folders for name in _FILES] + _named_by("OPENCODE_CONFIG")
    files += [folder / name for folder in above for name in _FILES[1:]]
    names: list[str] = []
    for path in files:
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
            names += [name for name, section in read_jsonc(path).get("agent", {}).items() if "model" in section]
    for folder in folders:
        names += [*_in_markdown(folder / "agent"), *_in_markdown(folder / "agents")]
    return names


def _in_markdown(folder: Path) -> Iterator[str]:
    with contextlib.suppress(OSError):
        for path in folder.rglob("*.md"):
            head = _FRONT_MATTER.match(path.read_text("utf-8-sig", errors="replace"))
            fields = dict(re.findall(r"^(model|name):(.*)", head[1], re.MULTILINE)) if head else {}
            if "model" in fields:
                yield fields.get("name", "").strip(" \"'") or path.relative_to(folder).with_suffix("").as_posix()


def _named_by(variable: str) -> list[Path]:
    return [Path(os.environ[variable])] if os.environ.get(variable) else []
