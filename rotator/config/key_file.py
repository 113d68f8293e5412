"""Finds, adds and removes the provider keys in a key file. No error here quotes a key.

An edit leaves every other byte as it was. The functions here do blocking I/O, so call them from a thread.
"""

import contextlib
import io
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from dotenv import dotenv_values

from rotator.config.editing import locked, read_text, replace_text
from rotator.config.values import split_list
from rotator.config.variables import normalised, provider_of_key
from rotator.errors import ConfigError
from rotator.model.key import fingerprint
from rotator.providers.bundled import litellm_providers
from rotator.providers.profiles import PROFILES, canonical

_BOM = "\ufeff"
_PLAIN = re.compile(r"[\w.:/+=@-]+")  # needs no quoting for dotenv, for a shell or in a list of keys
_NEWLINE = re.compile(r"\r\n|\r|\n")
# Matches an assignment, whose quoted value may span several lines, or else any single line.
_STATEMENT = re.compile(
    r"""(?P<start> [^\S\r\n]*+ (?:export[^\S\r\n]++)? '?(?P<name>[^=\#\s']++)'? [^\S\r\n]*+ = [^\S\r\n]*+ )
        (?: '(?:\\.|[^'\\])*+' | "(?:\\.|[^"\\])*+" | (?:[^\S\r\n]*+ (?!(?<=\s)\#) \S++)*+ )
        (?P<gap>[^\S\r\n]*+) (?P<comment>\#[^\r\n]*+)? (?P<end>\r\n|\r|\n|\Z)
      | [^\r\n]*+ (?:\r\n|\r|\n|\Z)""",
    re.VERBOSE | re.DOTALL,
)


class KeyLocation(NamedTuple):
    """Where a key is in a file."""

    variable: str
    line: int
    position: int | None  # counted from 1, if the variable lists several keys


class _Entry(NamedTuple):
    """One setting, comment or blank line of a file."""

    statement: re.Match[str]
    line: int
    variable: str
    provider: str | None  # if the variable holds keys
    keys: list[str]
    indirect: bool  # its value refers to another variable


def parse_provider(given: object, configured: Collection[str] = ()) -> str:
    """Returns the canonical name of a provider that is known or `configured`.

    Raises ConfigError for any other provider, and for a name that cannot be part of a variable's name.
    """
    name = canonical(given.strip()) if isinstance(given, str) else ""
    fits_a_variable = re.fullmatch(r"(?!proxy$|rotator(_|$))[a-z0-9_]+", name) and "_api_key" not in name
    if not (name in configured or (name != "local" and (name in PROFILES or name in litellm_providers()))):
        raise ConfigError("No such provider is known. Add a server of your own, or set <PROVIDER>_API_BASE, first.")
    if not fits_a_variable:
        raise ConfigError(f"No variable can name the provider '{name}'. Put its keys in rotator.toml.")
    return name


def find_keys(path: Path) -> dict[str, KeyLocation]:
    """Returns the location of each key in effect in a file, by fingerprint. A missing file has no keys."""
    places: dict[str, KeyLocation] = {}
    for entry in _in_force(_entries(read_text(path))):
        for position, key in _numbered(entry.keys):
            places.setdefault(fingerprint(entry.provider or "", key), KeyLocation(entry.variable, entry.line, position))
    return places


def find_variables(variables: Mapping[str, str]) -> dict[str, tuple[str, int | None]]:
    """Returns the variable that holds each key and the key's position in it, by fingerprint."""
    return {
        fingerprint(provider, key): (name, position)
        for name, value in variables.items()
        if (provider := _provider_of(name))
        for position, key in _numbered(_listed(value))
    }


def file_for_new_keys(key_files: list[Path], otherwise: Path) -> Path:
    """Returns the file to add keys to: the last of `key_files` that is in use, or else `otherwise`.

    `key_files` is in order of rising precedence. Choosing a file that is in use keeps a user's keys together.
    """
    for path in reversed(key_files):
        with contextlib.suppress(ConfigError):
            # A .env that holds no provider key belongs to another program.
            if os.path.isfile(path) and (path.name != ".env" or find_keys(path)):
                return path
    return otherwise


def add_keys(path: Path, provider: str, keys: list[str], taken: Collection[str] = ()) -> None:
    """Appends a line for each key that does not have its own line yet.

    `provider` and `keys` must come from `parse_provider` and `read_keys`. Each variable is named after the start of its
    key's fingerprint, so that it overrides no variable in another source. The whole fingerprint is used if that short
    name belongs to another key in the file, or is in `taken`.
    """
    with locked(path) as real:
        text, lines = read_text(real), []
        present = {entry.variable: entry.keys for entry in _entries(text)}
        for key in keys:
            mark = fingerprint(provider, key)
            variable = f"{provider}_API_KEY_{mark[:8]}".upper()
            if mark[:8] in taken or present.get(variable, [key]) != [key]:
                variable += mark[8:].upper()
            if present.get(variable) != [key]:
                present[variable] = [key]
                lines.append(f"{variable}={_as_value([key])}")
        if lines:
            replace_text(real, _with_lines(text, lines))


def variable_for(provider: str, keys: list[str]) -> dict[str, str]:
    """Returns one variable that holds all of the keys. Its name includes a fingerprint, so it overrides no other."""
    if not keys:
        return {}
    return {f"{provider}_API_KEY_{fingerprint(provider, keys[0])[:8]}".upper(): _as_value(keys).strip("'")}


def add_variables(path: Path, variables: Mapping[str, str]) -> None:
    """Appends a line for each variable. No value may hold a single quote, a dollar sign or a line break."""
    with locked(path) as real:
        lines = [f"{name}='{value}'" for name, value in variables.items()]
        replace_text(real, _with_lines(read_text(real), lines))


def providers_with_address(path: Path) -> set[str]:
    """Returns the providers whose base URL the file sets."""
    return set(filter(None, map(_base_url_provider, _entries(read_text(path)))))


def remove_provider(path: Path, provider: str) -> None:
    """Removes a provider's base URL and its keys, in one edit."""
    with locked(path) as real:
        text = read_text(real)
        kept = [
            entry.statement[0]
            for entry in _entries(text)
            if provider not in (entry.provider, _base_url_provider(entry))
        ]
        replace_text(real, _BOM * text.startswith(_BOM) + "".join(kept))


def remove_key(path: Path, provider: str, key: str) -> bool:
    """Removes every occurrence of a key, and returns whether there was one.

    Other keys in the same list are kept, as is a comment on the line.
    """
    if not path.exists():
        return False
    with locked(path) as real:
        text = read_text(real)
        pieces, set_above = [_BOM] if text.startswith(_BOM) else [], set()
        for entry in _entries(text):
            if entry.provider == provider and key in entry.keys:
                pieces.append(_without(entry, key, hides_another=entry.variable in set_above))
            else:
                pieces.append(entry.statement[0])
            if entry.provider != provider or set(entry.keys) != {key}:  # it still sets its variable
                set_above.add(entry.variable)
        edited = "".join(pieces)
        if edited != text:
            replace_text(real, edited)
    return edited != text


def _with_lines(text: str, lines: list[str]) -> str:
    newline = found[0] if (found := _NEWLINE.search(text)) else os.linesep
    is_unended = text.removeprefix(_BOM) and not text.endswith(("\r", "\n"))
    return text + (newline if is_unended else "") + "".join(line + newline for line in lines)


def _base_url_provider(entry: _Entry) -> str | None:
    """Returns the provider whose base URL the entry sets, if it sets one."""
    return canonical(entry.variable.removesuffix("_API_BASE")) if entry.variable.endswith("_API_BASE") else None


def _entries(text: str) -> list[_Entry]:
    """Splits a file into its statements. python-dotenv reads their values, but does not give their positions."""
    text = text.removeprefix(_BOM)
    resolved = dotenv_values(stream=io.StringIO(text)) if "${" in text else {}
    entries, line = [], 1
    for statement in _STATEMENT.finditer(text):
        name, keys, indirect = statement["name"] or "", [], False
        if provider := _provider_of(name.upper()):
            value = dotenv_values(stream=io.StringIO(statement[0]), interpolate=False).get(name) or ""
            indirect = "${" in value
            keys = _listed(resolved.get(name) or "" if indirect else value)
        entries.append(_Entry(statement, line, name.upper(), provider, keys, indirect))
        line += len(_NEWLINE.findall(statement[0]))
    return entries


def _provider_of(variable: str) -> str | None:
    [usual_name] = normalised({variable: "set"})
    return provider_of_key(usual_name)


def _listed(value: str) -> list[str]:
    try:
        return [key.strip() for key in split_list(value) if isinstance(key, str) and key.strip()]
    except ValueError:
        return []  # the loader reports the error


def _numbered(keys: list[str]) -> list[tuple[int | None, str]]:
    return [(position if len(keys) > 1 else None, key) for position, key in enumerate(keys, 1)]


def _in_force(entries: list[_Entry]) -> list[_Entry]:
    """Returns the entries that hold keys and are in effect. If several lines set one variable, the last one wins."""
    return list({entry.variable: entry for entry in entries if entry.provider}.values())


def _without(entry: _Entry, key: str, *, hides_another: bool) -> str:
    """Returns the entry's text without the key. `hides_another` means that an earlier line sets the same variable."""
    others = [other for other in entry.keys if other != key]
    parts = entry.statement
    if others and entry.indirect:
        raise ConfigError(f"Line {entry.line} builds its list from other variables. Edit it by hand.")
    comment = parts["comment"] or ""
    # If an earlier line sets the same variable, leave an empty value so that the earlier line stays overridden.
    if others or hides_another:
        gap = parts["gap"] or (" " if comment else "")
        return parts["start"] + _as_value(others) + gap + comment + parts["end"]
    return comment + parts["end"] if comment else ""


def _as_value(keys: list[str]) -> str:
    """Formats keys as a variable's value: separated by commas, or as an escaped JSON list if any needs quoting."""
    if all(_PLAIN.fullmatch(key) for key in keys):
        return ",".join(keys) or "''"
    escaped = ("".join(char if _PLAIN.match(char) else f"\\u{ord(char):04x}" for char in key) for key in keys)
    return "'[" + ", ".join(f'"{key}"' for key in escaped) + "]'"
