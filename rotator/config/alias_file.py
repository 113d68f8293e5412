"""Sets and removes aliases in a rotator.toml, preserving its comments. The functions here do blocking I/O."""

import re
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import Array

from rotator.config.editing import locked, read_text, replace_text
from rotator.errors import ConfigError

_TOKEN = re.compile(r"""(?P<entry>"(?:\\.|[^"\\])*"|'[^']*')|\#(?P<comment>[^\r\n]*)|\n""")


def file_with(name: str, files: list[Path]) -> Path | None:
    """Returns the first of the files that has the alias."""
    return next((path for path in files if name in _aliases_in(_parsed(path))), None)


def set_alias(path: Path, name: str, targets: list[str] | None) -> None:
    """Sets the alias to these targets, or removes it if `targets` is None."""
    with locked(path) as real:
        document = _parsed(real)
        aliases = _aliases_in(document)
        if targets is None:
            del aliases[name]
        else:
            aliases[name] = _array(targets, aliases.get(name))
        replace_text(real, tomlkit.dumps(document))


def _parsed(path: Path) -> Any:
    try:
        return tomlkit.parse(read_text(path).removeprefix("\ufeff"))
    except TOMLKitError:
        raise ConfigError(f"{path} is not valid TOML.") from None


def _aliases_in(document: Any) -> Any:
    """Returns the table of aliases, whose heading may be in any letter case. It adds an empty one if there is none."""
    headings = [name for name in document if name.lower() == "aliases"]
    return document.setdefault(headings[-1] if headings else "aliases", tomlkit.table())


def _array(targets: list[str], old: object) -> Array:
    """Returns the targets as a TOML array, laid out like the `old` one. Each comment moves with its target."""
    above, beside = _comments(old) if isinstance(old, Array) else ({}, {})
    array = tomlkit.array()
    if not (above or beside or (isinstance(old, Array) and "\n" in old.as_string())):
        array.extend(targets)
        return array
    for target in targets:
        for comment in above.pop(target, []):
            array.add_line(comment=comment)
        array.add_line(target, comment=beside.get(target))
    for comment in (comment for comments in above.values() for comment in comments):
        array.add_line(comment=comment)
    array.add_line(indent="")
    return array


def _comments(array: Array) -> tuple[dict[str, list[str]], dict[str, str]]:
    """Returns two maps by target: the comment lines above it, and the comment at the end of its line.

    Comment lines after the last target are in the first map, under "".
    """
    above: dict[str, list[str]] = {}
    beside: dict[str, str] = {}
    targets, on_this_line, waiting = iter(array.unwrap()), None, list[str]()
    for token in _TOKEN.finditer(array.as_string()):
        if token["entry"]:
            on_this_line = next(targets, "")
            above.setdefault(on_this_line, []).extend(waiting)
            waiting = []
        elif token["comment"] is None:
            on_this_line = None
        elif on_this_line:
            beside[on_this_line] = token["comment"].strip()
        else:
            waiting.append(token["comment"].strip())
    return {name: comments for name, comments in (above | {"": waiting}).items() if comments}, beside
