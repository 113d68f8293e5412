"""Settings from the environment, keys.env, .env and rotator.toml, in that order of precedence."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from platformdirs import user_state_path
from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource, SettingsError

from rotator.config.files import read_toml, read_variables
from rotator.config.settings import Settings, split_list
from rotator.errors import ConfigError
from rotator.providers.bundled import litellm_providers
from rotator.providers.profiles import PROFILES, canonical

Place = tuple[str | int, ...]

_KEY = re.compile(r"(?P<provider>\w+?)_API_KEY(?:S|_(?P<name>.+))?")
_PLAIN = {"PROXY_API_KEY": "proxy_api_key", "REDIS_URL": "redis_url", "GLOBAL_TIMEOUT": "max_wait"}
_SYNONYMS = {"AZURE_OPENAI_ENDPOINT": "AZURE_API_BASE", "AWS_BEARER_TOKEN_BEDROCK": "BEDROCK_API_KEY"}
_PER_PROVIDER = [
    (re.compile(pattern.replace("<P>", r"(\w+)")), setting)
    for pattern, setting in {
        "IGNORE_MODELS_<P>": "ignore_models",
        "WHITELIST_MODELS_<P>": "whitelist_models",
        "MAX_CONCURRENT_REQUESTS_PER_KEY_<P>": "concurrency",
        "ROTATION_MODE_<P>": "rotation",
        "<P>_MODELS": "list_models",
        **{
            f"<P>_{setting.upper()}": setting
            for setting in "api_base wire dialects rpm tpm rpd tpd concurrency embed_batch prompts".split()  # noqa: SIM905
        },
        **{f"<P>_{edit.upper()}_FIELDS": f"{edit}_fields" for edit in ("drop", "rename", "set")},
    }.items()
]
_OAUTH = re.compile(r"(GEMINI_CLI|QWEN_CODE|IFLOW|ANTIGRAVITY|CODEX)_(OAUTH_\w+|(\d+_)?(ACCESS|REFRESH)_TOKEN)")


def config_files(env_file: str | Path | None = None) -> list[Path]:
    """The files that are read if they exist, the weakest first."""
    return [Path("rotator.toml"), *([Path(env_file)] if env_file else [Path(".env"), Path("keys.env")])]


def load_settings(env_file: str | Path | None = None) -> Settings:
    """Raises ConfigError, with one line that names the setting at fault."""
    toml, *key_files = config_files(env_file)
    notices: list[str] = []
    layers = [read_variables(path, notices) if env_file or path.is_file() else {} for path in key_files]
    variables = {
        _SYNONYMS.get(name.upper(), name.upper()): value.strip()
        for layer in [*layers, os.environ]
        for name, value in layer.items()
        if value.strip()
    }
    values = read_toml(toml) if toml.is_file() else {}
    origins: dict[Place, str] = {}
    if isinstance(providers := values.get("providers"), dict):
        values["providers"] = {canonical(name): section for name, section in providers.items()}

    for name, place, value in _general(variables):
        _put(values, place, value)
        origins[place] = name
    enabled = _enabled(variables, values.get("providers"))
    for name, place, value in _per_provider(variables, enabled):
        _put(values, place, value)
        origins[place] = name

    for name in map(str.upper, layers[-1]):
        if (key := _KEY.fullmatch(name)) and name not in _PLAIN and canonical(key["provider"]) not in enabled:
            notices.append(f"{name} is unused: no such provider is known. To define it, set {key[1]}_API_BASE.")
    for name in variables:
        if name.startswith("ROTATOR_") and name[8:].lower().split("__")[0] not in Settings.model_fields:
            notices.append(f"{name} is not a setting, and is unused.")
        elif _OAUTH.fullmatch(name):
            notices.append(f"{name} is unused: OAuth logins are not supported, only API keys.")
    return validate({"state_dir": user_state_path("rotator-proxy"), **values, "notices": notices}, origins, f"{toml}: ")


def validate(values: dict[str, Any], origins: Mapping[Place, str] | None = None, source: str = "") -> Settings:
    try:
        return Settings(**values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        place, origins = error["loc"], origins or {}
        name = source + ".".join(map(str, place))
        for depth in range(len(place), 0, -1):
            if place[:depth] in origins:
                inner = ".".join(part for part in place[depth:] if isinstance(part, str))
                name = origins[place[:depth]] + (f" ({inner})" if inner else "")
                break
        cause = "is not a setting" if error["type"] == "extra_forbidden" else error["msg"]
        raise ConfigError(f"{name}: {cause.removeprefix('Value error, ')}.") from None


class _Variables(EnvSettingsSource):
    """pydantic-settings' reading of JSON and nested names, applied to the given variables."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        super().__init__(Settings)
        self.env_vars = {name.lower(): value for name, value in variables.items()}


def _general(variables: Mapping[str, str]) -> Iterator[tuple[str, Place, Any]]:
    for name, setting in _PLAIN.items():
        if name in variables:
            yield name, (setting,), variables[name]
    for name in sorted(name for name in variables if name.startswith("ROTATOR_")):
        try:
            found = _Variables({name: variables[name]})()
        except (SettingsError, RecursionError):
            raise ConfigError(f"{name}: is not valid JSON.") from None
        for setting, value in found.items():
            if setting == "providers" and isinstance(value, dict):
                value = {canonical(provider): section for provider, section in value.items()}
            yield name if "__" not in name else name.split("__")[0], (setting,), value


def _enabled(variables: Mapping[str, str], configured: Any) -> set[str]:
    """A provider counts if it has a base URL or a section, or is known and has a key or a wire."""
    enabled = set(configured) if isinstance(configured, dict) else set()
    for name in variables:
        if found := re.fullmatch(r"(\w+)_API_BASE", name):
            enabled.add(canonical(found[1]))
        elif found := _KEY.fullmatch(name) or re.fullmatch(r"(\w+)_WIRE", name):
            provider = canonical(found[1])
            if provider in PROFILES or (provider != "proxy" and provider in litellm_providers()):
                enabled.add(provider)
    return enabled - {"proxy", "rotator"}


def _per_provider(variables: Mapping[str, str], enabled: set[str]) -> Iterator[tuple[str, Place, Any]]:
    for name, value in sorted(variables.items(), key=lambda item: (len(item[0]), item[0])):
        if key := _KEY.fullmatch(name):
            if (provider := canonical(key["provider"])) in enabled:
                yield from _keys(name, provider, (key["name"] or "").lower(), value)
            continue
        for pattern, setting in _PER_PROVIDER:
            if (found := pattern.fullmatch(name)) and (provider := canonical(found[1])) in enabled:
                # Ollama itself uses OLLAMA_MODELS, for a folder.
                if name != "OLLAMA_MODELS" or value.startswith(("[", "{")):
                    yield name, ("providers", provider, setting), value
                break


def _keys(variable: str, provider: str, name: str, value: str) -> Iterator[tuple[str, Place, Any]]:
    try:
        secrets = [secret for secret in split_list(value) if str(secret).strip()]
    except ValueError as error:
        raise ConfigError(f"{variable}: {error}.") from None
    for secret in secrets:
        if not isinstance(secret, str) or not re.fullmatch(r"[!-~]+", secret.strip()):
            raise ConfigError(f"{variable}: has a curly quote or another character that no key has.")
    if name and len(secrets) == 1:
        yield variable, ("providers", provider, "named_keys"), {name: secrets[0]}
    else:
        yield variable, ("providers", provider, "api_keys"), secrets


def _put(values: dict[Any, Any], place: Place, value: Any) -> None:
    """Set a nested value. Tables merge, and lists of keys add up."""
    name, old = place[0], values.get(place[0])
    if len(place) > 1:
        values[name] = old if isinstance(old, dict) else {}
        _put(values[name], place[1:], value)
    elif isinstance(old, dict) and isinstance(value, dict):
        for inner, item in value.items():
            _put(old, (inner,), item)
    else:
        values[name] = (
            old + value if name == "api_keys" and isinstance(old, list) and isinstance(value, list) else value
        )
