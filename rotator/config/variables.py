"""Maps environment and key-file variables to settings: a place in the nested tables, and a value."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pydantic_settings import EnvSettingsSource, SettingsError

from rotator.config.settings import SETTING_NAMES, Settings
from rotator.config.values import split_list
from rotator.errors import ConfigError
from rotator.providers.bundled import litellm_providers
from rotator.providers.profiles import PROFILES, canonical

Place = tuple[str | int, ...]  # the path to a setting, such as ("providers", "groq", "rpm")

KEY_VARIABLE = re.compile(r"(?!ROTATOR_)(?P<provider>\w+?)_API_KEY(?:S|_(?P<name>.+))?")
# One key's own base URL. <P>_API_BASE_URL and <P>_API_BASE_URLS are excluded because they are Open WebUI's settings.
_KEYS_BASE = re.compile(r"(?!ROTATOR_)(?P<provider>\w+?)_API_BASE_(?!URLS?$)(?P<name>.+)")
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
        "<P>_HEADERS": "headers",
        "<P>_CONTEXT_WINDOW": "context_window",
        **{f"<P>_USD_PER_{period.upper()}": f"usd_per_{period}" for period in ("day", "month")},
        **{f"<P>_{edit.upper()}_FIELDS": f"{edit}_fields" for edit in ("drop", "rename", "set")},
    }.items()
]
_OAUTH = re.compile(r"(GEMINI_CLI|QWEN_CODE|IFLOW|ANTIGRAVITY|CODEX)_(OAUTH_\w+|(\d+_)?(ACCESS|REFRESH)_TOKEN)")
_ENVIRONMENT_ONLY = re.compile(r"(HTTPS?|ALL|NO)_PROXY|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE")
PLACEHOLDER = re.compile(r".*\.\.\.|<.*>")


class Assignment(NamedTuple):
    """What one variable sets."""

    variable: str
    place: Place
    value: Any


def normalised(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables with upper-case, canonical names and stripped values. Blank ones are dropped."""
    return {
        _SYNONYMS.get(name.upper(), name.upper()): value.strip() for name, value in variables.items() if value.strip()
    }


def is_known(provider: str) -> bool:
    """True if we have a profile for the provider, or litellm supports it."""
    return provider in PROFILES or (provider != "proxy" and provider in litellm_providers())


def provider_of_key(variable: str) -> str | None:
    """Returns the provider whose keys a variable of this name would hold, or None if it is not a key variable."""
    found = KEY_VARIABLE.fullmatch(variable)
    return canonical(found["provider"]) if found and variable not in _PLAIN else None


def is_setting(variable: str) -> bool:
    """True if the variable's name has the form of one of our settings."""
    patterns = (KEY_VARIABLE, _KEYS_BASE, *(pattern for pattern, _ in _PER_PROVIDER))
    return variable in _PLAIN or variable.startswith("ROTATOR_") or any(form.fullmatch(variable) for form in patterns)


def enabled_providers(variables: Mapping[str, str], with_sections: set[str]) -> set[str]:
    """Returns the providers that have a base URL or a section, and the known ones that have a key or a wire."""
    enabled = set(with_sections)
    for name in variables:
        found = _KEYS_BASE.fullmatch(name)
        has_key = found and f"{found['provider']}_API_KEY_{found['name']}" in variables
        if found := found if has_key else re.fullmatch(r"(?!ROTATOR_)(\w+)_API_BASE", name):
            enabled.add(canonical(found[1]))
        elif (found := KEY_VARIABLE.fullmatch(name) or re.fullmatch(r"(\w+)_WIRE", name)) and is_known(
            provider := canonical(found[1])
        ):
            enabled.add(provider)
    return enabled - {"proxy", "rotator"}


def without_placeholders(variables: dict[str, str], notices: list[str]) -> dict[str, str]:
    """Returns the variables without keys that were copied from an example, such as GEMINI_API_KEY=... or <your key>."""
    kept = {}
    for name, value in variables.items():
        provider = provider_of_key(name)
        if provider and PLACEHOLDER.fullmatch(value) and is_known(provider):
            notices.append(f"{name} is unused: its value is a placeholder, or is cut short.")
        else:
            kept[name] = value
    return kept


def unused_notices(variables: Mapping[str, str]) -> Iterator[str]:
    """Yields a notice for each ROTATOR_ variable that is not a setting, and for each OAuth login."""
    for name in variables:
        if name.startswith("ROTATOR_") and name[8:].lower().split("__")[0] not in SETTING_NAMES:
            yield f"{name} is not a setting, and is unused."
        elif _OAUTH.fullmatch(name):
            yield f"{name} is unused: OAuth logins are not supported, only API keys."


def misplaced_notices(variables: Iterable[str]) -> Iterator[str]:
    """Yields a notice for each of a key file's variables that works only in the environment."""
    for name in filter(_ENVIRONMENT_ONLY.fullmatch, variables):
        yield f"{name} is unused in a key file. Set it in the environment."


def unknown_key_notices(variables: Mapping[str, str], enabled: set[str], *, shared: bool) -> Iterator[str]:
    """Yields a notice for each key variable whose provider is not enabled.

    In a `shared` source, where other programs keep their keys too, only a numbered key looks meant for us.
    """
    for name in variables:
        key = KEY_VARIABLE.fullmatch(name)
        if key and provider_of_key(name) not in (None, *enabled) and (not shared or (key["name"] or "").isdigit()):
            yield f"{name} is unused: no such provider is known. To define it, set {key['provider']}_API_BASE."


def general_assignments(variables: Mapping[str, str]) -> Iterator[Assignment]:
    """Yields the assignments made by ROTATOR_ variables, PROXY_API_KEY, REDIS_URL and GLOBAL_TIMEOUT."""
    for name, setting in _PLAIN.items():
        if name in variables:
            yield Assignment(name, (setting,), variables[name])
    for name in sorted(name for name in variables if name.startswith("ROTATOR_")):
        try:
            found = _Variables({name: variables[name]})()
        except (SettingsError, RecursionError):
            raise ConfigError(f"{name}: is not valid JSON.") from None
        for setting, value in found.items():
            if setting == "providers" and isinstance(value, dict):
                value = {canonical(provider): section for provider, section in value.items()}
            yield Assignment(name, (setting,), value)


def provider_assignments(variables: Mapping[str, str], enabled: set[str]) -> Iterator[Assignment]:
    """Yields the assignments made by the enabled providers' variables, such as <P>_API_KEY and <P>_RPM."""
    for name, value in sorted(variables.items(), key=lambda item: (len(item[0]), item[0])):
        if key := KEY_VARIABLE.fullmatch(name):
            if (provider := canonical(key["provider"])) in enabled:
                yield _keys(name, provider, (key["name"] or "").lower(), value)
            continue
        if (base := _KEYS_BASE.fullmatch(name)) and (provider := canonical(base["provider"])) in enabled:
            yield Assignment(name, ("providers", provider, "keys", base["name"].lower(), "api_base"), value)
            continue
        for pattern, setting in _PER_PROVIDER:
            if (found := pattern.fullmatch(name)) and (provider := canonical(found[1])) in enabled:
                # Ollama itself uses OLLAMA_MODELS, for a folder.
                if name != "OLLAMA_MODELS" or value.startswith(("[", "{")):
                    yield Assignment(name, ("providers", provider, setting), value)
                break


class _Variables(EnvSettingsSource):
    """Parses JSON values and nested names as pydantic-settings does, but from the given variables."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        super().__init__(Settings)
        self.env_vars = {name.lower(): value for name, value in variables.items()}


def _keys(variable: str, provider: str, name: str, value: str) -> Assignment:
    try:
        secrets = [secret for secret in split_list(value) if str(secret).strip()]
    except ValueError as error:
        raise ConfigError(f"{variable}: {error}.") from None
    for secret in secrets:
        if not isinstance(secret, str) or not re.fullmatch(r"[!-~]+", secret.strip()):
            raise ConfigError(f"{variable}: has a curly quote or another character that no key has.")
    if name and len(secrets) == 1:
        return Assignment(variable, ("providers", provider, "named_keys"), {name: secrets[0]})
    return Assignment(variable, ("providers", provider, "api_keys"), secrets)
