"""Reads one source of settings: the files of a folder, or the environment."""

import copy
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from rotator.config.base_urls import with_sdk_bases, without_foreign_keys
from rotator.config.files import FROM_ENVIRONMENT, read_toml, read_variables
from rotator.config.settings import SETTING_NAMES
from rotator.config.tables import Table, merge, normalise, places_in, put, table_at
from rotator.config.variables import (
    Place,
    enabled_providers,
    general_assignments,
    is_setting,
    normalised,
    provider_assignments,
    provider_of_key,
    without_placeholders,
)
from rotator.errors import ConfigError
from rotator.providers.profiles import canonical

SHARED_FILE = Path(".env")  # other programs keep their settings in it too
_AUTH_VARIABLE = re.compile(r"PROXY_API_KEY|ROTATOR_(PROXY_API_KEY|ADMIN_KEY|CLIENTS(__.+)?)")
_READS_ENVIRONMENT = "it reads a variable of your environment"


class Origin(NamedTuple):
    """Where a setting was defined."""

    file: Path | None
    name: str  # of the variable, or of the place in rotator.toml

    def __str__(self) -> str:
        return f"{self.file}: {self.name}" if self.file and is_toml(self.file) else self.name

    def ignored(self, reason: str) -> str:
        """Returns the notice that this setting from the working folder is ignored, and why."""
        return f"{self.name} in {self.file} is ignored: {reason}. {self.how_to_trust()}"

    def how_to_trust(self) -> str:
        return f"If that file is yours, trust it with --env-file {self.file}."


@dataclass
class SettingsSource:
    """One source of settings: the tables of a rotator.toml, and the variables that override them."""

    toml: Path | None = None
    tables: Table = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    file_of: dict[str, Path] = field(default_factory=dict)  # by variable

    def without(self, variables: Iterable[str]) -> "SettingsSource":
        """Returns a copy that lacks the named variables."""
        hidden = set(variables)
        return replace(self, variables={name: value for name, value in self.variables.items() if name not in hidden})

    def key_variables(self, providers: Collection[str]) -> list[str]:
        """Returns the names of the variables that hold these providers' keys."""
        return [name for name in self.variables if provider_of_key(name) in providers]

    def in_key_files(self) -> dict[str, str]:
        """Returns the variables that come from files that only we read, so not from .env or the environment."""
        return {
            name: text for name, text in self.variables.items() if self.file_of.get(name) not in (None, SHARED_FILE)
        }

    def providers(self) -> set[str]:
        """Returns the providers that this source enables."""
        general = general_assignments(self.variables)
        tables = [self.tables.get("providers"), *(one.value for one in general if one.place == ("providers",))]
        return enabled_providers(self.variables, {name for table in tables for name in table_at(table)})

    def values(self, enabled: set[str]) -> tuple[Table, dict[Place, Origin]]:
        """Returns the settings as nested tables, and the origin of each."""
        values, variables = copy.deepcopy(self.tables), self.variables
        normalise(values)
        origins = {place: Origin(self.toml, ".".join(map(str, place))) for place in places_in(values)}
        for name, place, value in [*general_assignments(variables), *provider_assignments(variables, enabled)]:
            put(values, place, value)
            file, shown = self.file_of.get(name), name.split("__")[0] if len(place) == 1 else name
            origins[place] = Origin(file, shown)
            for inner in places_in(value):
                origins[(*place, *inner)] = Origin(file, f"{shown} ({'.'.join(map(str, inner))})")
        normalise(values)
        return values, origins


def is_toml(path: Path) -> bool:
    return path.suffix.lower() == ".toml"


def read_source(paths: list[Path], notices: list[str], *, trusted: bool = True) -> SettingsSource:
    """Reads files, lowest precedence first, into one source. Only `trusted` files may refer to the environment."""
    source = SettingsSource()
    for path in paths:
        if is_toml(path):
            source.toml = path
            merge(source.tables, _tables_of(path))
            continue
        shared = path == SHARED_FILE
        variables = usable(read_variables(path, notices, trusted=trusted), notices, shared=shared)
        variables = _without_environment_references(variables, path, notices)
        source.variables |= variables
        source.file_of |= dict.fromkeys(variables, path)
    return source


def usable(given: Mapping[str, str], notices: list[str], *, shared: bool) -> dict[str, str]:
    """Returns the variables with normalised names, and without placeholders.

    `shared` means that other programs read the source too, which changes what <P>_BASE_URL means (`base_urls.py`).
    """
    variables = without_placeholders(normalised(given), notices)
    return without_foreign_keys(variables, notices) if shared else with_sdk_bases(variables)


def _without_environment_references(variables: dict[str, str], path: Path, notices: list[str]) -> dict[str, str]:
    """Returns the variables without those whose value refers to the environment.

    If a provider's base URL is dropped for that reason, the file's keys for that provider are dropped too.
    """
    from_environment = {name for name, value in variables.items() if FROM_ENVIRONMENT in value}
    without_address = set()
    for name in sorted(filter(is_setting, from_environment)):
        if variables[name] == FROM_ENVIRONMENT and os.environ.get(name):
            continue  # such as NAME=${NAME}, which the environment sets anyway
        origin = Origin(path, name)
        if _AUTH_VARIABLE.fullmatch(name):  # to ignore it would leave the proxy open
            raise ConfigError(f"{name} in {path} cannot be used: {_READS_ENVIRONMENT}. {origin.how_to_trust()}")
        notices.append(origin.ignored(_READS_ENVIRONMENT))
        if name.endswith("_API_BASE"):
            without_address.add(canonical(name.removesuffix("_API_BASE")))
    return {
        name: text
        for name, text in variables.items()
        if name not in from_environment and provider_of_key(name) not in without_address
    }


def _tables_of(toml: Path) -> Table:
    tables = {name.lower(): value for name, value in read_toml(toml).items()}
    for name in tables:
        if name not in SETTING_NAMES:  # pydantic-settings would treat a name such as _env_file as its own option
            raise ConfigError(f"{toml}: {name}: is not a setting.")
    if isinstance(providers := tables.get("providers"), dict):
        tables["providers"] = {canonical(name): section for name, section in providers.items()}
    return tables
