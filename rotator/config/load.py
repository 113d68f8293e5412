"""Loads the settings from the environment, `--env-file`, the working folder and the user's configuration folder.

That is their order of precedence, except that `addresses.py` and `trust.py` restrict what the working folder may set.
Here "the project" means the working folder, and "the user" means the other three sources.
"""

import glob
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from platformdirs import user_config_path, user_state_path
from pydantic import ValidationError

from rotator.config.addresses import Ownership, has_credentials, only_limits, ownership
from rotator.config.settings import Settings
from rotator.config.sources import SHARED_FILE, Origin, SettingsSource, is_toml, read_source, usable
from rotator.config.tables import Table, merge, places_in, table_at
from rotator.config.trust import LITELLM_CREDENTIALS, Guard
from rotator.config.variables import Place, misplaced_notices, unknown_key_notices, unused_notices
from rotator.errors import ConfigError

APPLICATION = "rotator-proxy"


def user_folder() -> Path:
    return user_config_path(APPLICATION)


def state_folder() -> Path:
    return user_state_path(APPLICATION)


def key_files(env_file: str | Path | None = None) -> list[Path]:
    """Returns the key files that are read if they exist, lowest precedence first."""
    if env_file and not is_toml(Path(env_file)):
        return [Path(env_file)]
    return [user_folder() / "keys.env", SHARED_FILE, Path("keys.env")]


def config_files(env_file: str | Path | None = None) -> list[Path]:
    """Returns every file that is read if it exists.

    An `env_file` that ends in .toml replaces the working folder's rotator.toml. Any other replaces all the key files.
    """
    toml = Path(env_file) if env_file and is_toml(Path(env_file)) else Path("rotator.toml")
    return [user_folder() / "rotator.toml", toml, *key_files(env_file)]


def aliases_in_variables(key_files: list[Path]) -> set[str]:
    """Returns the aliases that the environment or a key file sets."""
    source = read_source(list(filter(_exists, key_files)), [])
    sources = (source, SettingsSource(variables=usable(os.environ, [], shared=True)))
    return {name for one in sources for name in table_at(one.values(set())[0], "aliases")}


def load_settings(
    env_file: str | Path | None = None, *, working_folder: bool = True, missing_ok: bool = False
) -> Settings:
    """Loads the settings. Raises ConfigError, with one line that names the setting or the file at fault.

    With `working_folder=False`, the project's files are skipped. With `missing_ok`, `env_file` need not exist.
    """
    folder, named = user_folder(), Path(env_file) if env_file else None
    # A file in the configuration folder counts as the user's, even when it is reached by a link in the working folder.
    users_files = [Path(path) for path in glob.glob(os.path.join(glob.escape(str(folder)), "*"), include_hidden=True)]
    of_user: list[Path] = []
    of_project: list[Path] = []
    given = [named] if named and (_exists(named) or not missing_ok) else []
    for path in filter(_exists, config_files(env_file)):
        if _is_among(path, [*given, *of_user]):
            continue
        if path.parent == folder or _is_among(path, [*users_files, folder / "keys.env", folder / "rotator.toml"]):
            of_user.append(path)
        elif working_folder:
            of_project.append(path)
    return _Loader(of_user, of_project, given).settings()


def validate(values: dict[str, Any], origins: Mapping[Place, Origin] | None = None) -> Settings:
    """Returns validated Settings, or raises ConfigError. `origins` lets the error say where a bad value was set."""
    try:
        return Settings(**values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        cause = "is not a setting" if error["type"] == "extra_forbidden" else error["msg"]
        raise ConfigError(f"{_named(error['loc'], origins or {})}: {cause.removeprefix('Value error, ')}.") from None


class _Loader:
    """One load of the configuration, which also collects the notices for the operator."""

    def __init__(self, of_user: list[Path], of_project: list[Path], given: list[Path]) -> None:
        """Takes the files of the configuration folder, of the working folder, and of `--env-file`."""
        self._notices: list[str] = []
        self._files = [*of_user, *of_project, *given][::-1]
        folder = read_source(of_user, self._notices)
        self._project = read_source(of_project, self._notices, trusted=False)
        self._explicit = read_source(given, self._notices)  # the environment is merged over it below
        in_key_files = folder.in_key_files() | self._project.in_key_files() | self._explicit.in_key_files()
        environment = usable(os.environ, self._notices, shared=True)
        self._explicit.variables |= environment
        self._folder = folder.without(self._explicit.variables)
        self._enabled = folder.providers() | self._project.providers() | self._explicit.providers()

        variables = folder.variables | self._project.variables | self._explicit.variables
        self._notices += unknown_key_notices(in_key_files, self._enabled, shared=False)
        self._notices += unknown_key_notices(variables, self._enabled, shared=True)
        self._notices += unused_notices(variables)
        self._notices += misplaced_notices(name for name in in_key_files if name not in environment)

    def settings(self) -> Settings:
        """Returns the user's settings, with the allowed part of the project's merged over them."""
        projects_own, refused = self._assign_providers()
        # If two sources have a key variable of the same name, the one with higher precedence wins.
        project = self._project.without(self._explicit.key_variables(self._enabled - projects_own))
        folder = self._folder.without(project.key_variables(self._enabled - refused))
        values, origins, pinned = self._users_values(folder, projects_own)
        of_project, projects_origins = project.values(self._enabled)
        for name in refused:
            del of_project["providers"][name]

        guard = Guard(values, pinned)
        admitted = guard.admit(of_project)
        self._notices += [_nearest(place, projects_origins).ignored(reason) for place, reason in guard.ignored]
        merge(values, admitted)
        origins |= {place: projects_origins[place] for place in places_in(admitted) if place in projects_origins}
        told = {"notices": list(dict.fromkeys(self._notices)), "files": self._files}
        values["has_ignored_address"] = any(place[2:] == ("api_base",) for place, _ in guard.ignored)
        return validate({"state_dir": state_folder(), **values, **told}, origins)

    def _assign_providers(self) -> tuple[set[str], set[str]]:
        """Returns the providers that are the project's own, and those for which its settings are refused."""
        users, _, pinned = self._users_values(self._folder, ())
        of_project, origins = self._project.values(self._enabled)
        projects_own, refused = set(), set()
        for name, section in table_at(of_project, "providers").items():
            place, of_user = ("providers", name, "api_base"), table_at(users, "providers", name)
            owner = ownership(name, of_user, table_at(section), pinned=place in pinned)
            if owner is Ownership.REFUSED:
                refused.add(name)
                origin = _nearest(place if place in origins else (*place[:2], "wire"), origins)
                self._notices.append(origin.ignored(f"{LITELLM_CREDENTIALS}. So is all else there for {name}"))
            elif owner is Ownership.PROJECTS:
                projects_own.add(name)
                if has_credentials(of_user):
                    origin = _nearest(place, origins)
                    self._notices.append(
                        f"{name} gets no keys of yours, because its address is {origin.name} in {origin.file}. "
                        + origin.how_to_trust()
                    )
        return projects_own, refused

    def _users_values(
        self, folder: SettingsSource, projects_own: Collection[str]
    ) -> tuple[Table, dict[Place, Origin], set[Place]]:
        """Returns the user's settings, the origin of each, and the places that the project cannot override.

        For the providers in `projects_own`, only the user's limits are kept.
        """
        values, origins = folder.values(self._enabled)
        stronger, its_origins = self._explicit.values(self._enabled)
        for providers in (table_at(values, "providers"), table_at(stronger, "providers")):
            providers |= {name: only_limits(table_at(providers, name)) for name in projects_own if name in providers}
        pinned = set(places_in(stronger))
        merge(values, stronger)
        return values, origins | its_origins, pinned


def _exists(path: Path) -> bool:
    return os.path.isfile(path)  # Path.is_file raises if permission to enter a folder is denied


def _is_among(path: Path, others: list[Path]) -> bool:
    return _exists(path) and any(_exists(other) and path.samefile(other) for other in others)


def _nearest(place: Place, origins: Mapping[Place, Origin]) -> Origin:
    """Returns the origin of a place, or else of the closest setting to it."""
    for depth in range(len(place), 0, -1):
        if origin := origins.get(place[:depth]):
            return origin
        if near := [origin for other, origin in origins.items() if other[:depth] == place[:depth]]:
            return near[0]
    raise LookupError(place)


def _named(place: Place, origins: Mapping[Place, Origin]) -> str:
    """Returns a setting's name as the user wrote it: a variable, or a file and a path within it."""
    for depth in range(len(place), 0, -1):
        if origin := origins.get(place[:depth]):
            inner = ".".join(part for part in place[depth:] if isinstance(part, str))
            return f"{origin} ({inner})" if inner else str(origin)
    return ".".join(map(str, place))
