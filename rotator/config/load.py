"""Settings from the environment, the working folder and the user's configuration folder. The first to set one wins."""

import copy
import glob
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from platformdirs import user_config_path, user_state_path
from pydantic import ValidationError

from rotator.config import trust
from rotator.config.base_urls import with_sdk_bases, without_foreign_keys
from rotator.config.files import read_toml, read_variables
from rotator.config.settings import Settings
from rotator.config.variables import (
    Place,
    enabled_providers,
    general_assignments,
    misplaced_notices,
    normalised,
    provider_assignments,
    provider_of_key,
    unknown_key_notices,
    unused_notices,
    without_placeholders,
)
from rotator.errors import ConfigError
from rotator.providers.profiles import canonical

APPLICATION = "rotator-proxy"
_SHARED_FILE = Path(".env")  # other programs keep their settings in it too


def user_folder() -> Path:
    return user_config_path(APPLICATION)


def state_folder() -> Path:
    return user_state_path(APPLICATION)


def key_files(env_file: str | Path | None = None) -> list[Path]:
    """The files of variables that are read if they exist, the weakest first."""
    return [Path(env_file)] if env_file else [user_folder() / "keys.env", _SHARED_FILE, Path("keys.env")]


def config_files(env_file: str | Path | None = None) -> list[Path]:
    """Every file that is read if it exists."""
    return [user_folder() / "rotator.toml", Path("rotator.toml"), *key_files(env_file)]


def load_settings(
    env_file: str | Path | None = None, *, working_folder: bool = True, missing_ok: bool = False
) -> Settings:
    """Raises ConfigError, with one line that names the setting at fault, or an `env_file` that is missing."""
    loader, folder = _Loader(), user_folder()
    required = bool(env_file) and not missing_ok
    # What makes a file the user's is where it lies. Neither a link nor --env-file passes it off as the project's.
    users_files = [Path(path) for path in glob.glob(os.path.join(glob.escape(str(folder)), "*"), include_hidden=True)]
    of_user: list[Path] = []
    of_project: list[Path] = []
    for path in filter(lambda path: required or _exists(path), key_files(env_file)):
        if path == folder / "keys.env" or _is_among(path, users_files):
            of_user += [] if _is_among(path, of_user) else [path]
        elif working_folder:
            of_project.append(path)
    toml = Path("rotator.toml")
    user = loader.read(folder / toml, of_user)
    reads_toml = working_folder and not _is_among(toml, [*users_files, folder / toml])
    project = loader.read(toml if reads_toml else None, of_project)
    return loader.combine(user, project, guarded=any(map(_exists, [*of_user, folder / toml, folder / "keys.env"])))


def validate(values: dict[str, Any], origins: Mapping[Place, str] | None = None) -> Settings:
    """`origins` tells which variable or file set each place, so that an error can name it."""
    try:
        return Settings(**values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        cause = "is not a setting" if error["type"] == "extra_forbidden" else error["msg"]
        raise ConfigError(f"{_origin(error['loc'], origins or {})}: {cause.removeprefix('Value error, ')}.") from None


@dataclass
class _Folder:
    """What the files of one folder say."""

    toml: Path | None
    tables: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)


class _Loader:
    """One reading of the configuration, and what it has to tell the operator."""

    def __init__(self) -> None:
        self._notices: list[str] = []
        self._files: list[Path] = []
        self._origins: dict[Place, str] = {}
        self._in_key_files: dict[str, str] = {}
        self._enabled: set[str] = set()

    def read(self, toml: Path | None, variable_files: list[Path]) -> _Folder:
        folder = _Folder(toml)
        if toml and _exists(toml):
            self._files.append(toml)
            folder.tables = _tables_of(toml)
        for path in variable_files:
            self._files.append(path)
            folder.variables |= self._usable(read_variables(path, self._notices), shared=path == _SHARED_FILE)
        return folder

    def combine(self, user: _Folder, project: _Folder, *, guarded: bool) -> Settings:
        """With `guarded`, the user's folder has something to keep from the project."""
        environment = self._usable(os.environ, shared=True)
        variables = user.variables | project.variables | environment
        self._find_providers(variables, [user.tables, project.tables])
        user.variables = _without(user.variables, [*environment, *filter(provider_of_key, project.variables)])
        project.variables = _without(project.variables, environment)

        values, of_project = self._values_of(user), self._values_of(project)
        if guarded:
            self._guard(values, of_project)
        _merge(values, of_project)
        _merge(values, self._values_of(_Folder(None, variables=environment)))

        self._notices += unknown_key_notices(self._in_key_files, self._enabled, shared=False)
        self._notices += unknown_key_notices(variables, self._enabled, shared=True)
        self._notices += unused_notices(variables)
        self._notices += misplaced_notices(_without(self._in_key_files, environment))
        told = {"notices": list(dict.fromkeys(self._notices)), "files": self._files[::-1]}
        return validate({"state_dir": state_folder(), **values, **told}, self._origins)

    def _usable(self, given: Mapping[str, str], *, shared: bool) -> dict[str, str]:
        variables = without_placeholders(normalised(given), self._notices)
        if shared:
            return without_foreign_keys(variables, self._notices)
        self._in_key_files |= variables
        return with_sdk_bases(variables)

    def _find_providers(self, variables: dict[str, str], files: list[dict[str, Any]]) -> None:
        tables = [values.get("providers") for values in files]
        tables += [given.value for given in general_assignments(variables) if given.place == ("providers",)]
        self._enabled = enabled_providers(variables, {name for t in tables if isinstance(t, dict) for name in t})

    def _values_of(self, folder: _Folder) -> dict[str, Any]:
        values = copy.deepcopy(folder.tables)
        self._origins |= {place: f"{folder.toml}: {'.'.join(map(str, place))}" for place in _places(values)}
        variables = folder.variables
        for name, place, value in [*general_assignments(variables), *provider_assignments(variables, self._enabled)]:
            _put(values, place, value)
            self._origins[place] = name
            for inner in _places(value):
                self._origins[(*place, *inner)] = f"{name} ({'.'.join(map(str, inner))})"
        return values

    def _guard(self, of_user: dict[str, Any], of_project: dict[str, Any]) -> None:
        folder, providers = user_folder(), of_user.get("providers")
        for name, setting in trust.claimed_providers(of_project, of_user).items():
            if isinstance(providers, dict) and providers.pop(name, None) is not None:
                self._notices.append(
                    f"{name} gets no keys or settings from {folder}, because the working folder sets its {setting}. "
                    "If that setting is your own, move it there."
                )
        for option in trust.drop_litellm_options(of_project):
            self._notices.append(f"{option} is unused in the working folder. If it is your own, move it to {folder}.")


def _exists(path: Path) -> bool:
    return os.path.isfile(path)  # Path.is_file raises where a folder may not be entered


def _is_among(path: Path, others: list[Path]) -> bool:
    return _exists(path) and any(_exists(other) and path.samefile(other) for other in others)


def _tables_of(toml: Path) -> dict[str, Any]:
    tables = {name.lower(): value for name, value in read_toml(toml).items()}
    for name in tables:
        if name not in Settings.model_fields:  # pydantic-settings would take one such as _env_file as an order
            raise ConfigError(f"{toml}: {name}: is not a setting.")
    if isinstance(providers := tables.get("providers"), dict):
        tables["providers"] = {canonical(name): section for name, section in providers.items()}
    return tables


def _without(variables: dict[str, str], names: Iterable[str]) -> dict[str, str]:
    hidden = set(names)
    return {name: value for name, value in variables.items() if name not in hidden}


def _places(value: Any, levels: int = 5) -> list[Place]:
    """Of everything in nested tables, as deep as any setting lies."""
    if not isinstance(value, dict) or not levels:
        return []
    return [(name, *inner) for name, item in value.items() for inner in [(), *_places(item, levels - 1)]]


def _origin(place: Place, origins: Mapping[Place, str]) -> str:
    for depth in range(len(place), 0, -1):
        if origin := origins.get(place[:depth]):
            inner = ".".join(part for part in place[depth:] if isinstance(part, str))
            return f"{origin} ({inner})" if inner else origin
    return ".".join(map(str, place))


def _merge(values: dict[str, Any], stronger: dict[str, Any]) -> None:
    for name, value in stronger.items():
        _put(values, (name,), value)


def _put(values: dict[Any, Any], place: Place, value: Any) -> None:
    """Set a nested value. Tables merge and lists of keys add up, but an alias is replaced whole."""
    name, old = place[0], values.get(place[0])
    both_tables = isinstance(old, dict) and isinstance(value, dict)
    if len(place) > 1:
        values[name] = old if isinstance(old, dict) else {}
        _put(values[name], place[1:], value)
    elif both_tables and name == "aliases":
        values[name] |= value
    elif both_tables:
        _merge(values[name], value)
    elif name == "api_keys" and isinstance(old, list) and isinstance(value, list):
        values[name] = old + value
    else:
        values[name] = value
