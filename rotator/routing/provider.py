"""Defines a configured provider with its keys, and a target, which is one model at one provider."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from ipaddress import ip_address
from typing import NamedTuple

from pydantic import SecretStr
from yarl import URL

from rotator.config.settings import KeySettings, ModelSettings, ProviderSettings
from rotator.errors import ConfigError
from rotator.model.key import Key, fingerprint
from rotator.providers.bundled import litellm_providers
from rotator.providers.profiles import CUSTOM, LITELLM_RULES, NATIVE_RULES, PROFILES, Profile
from rotator.providers.rules import FieldEdits, RequestRules
from rotator.providers.spellings import Spellings

_OWN_DIALECTS = {"openai": "chat", "anthropic": "messages", "gemini": "gemini", "responses": "responses"}
_MAKERS = {"anthropic": "anthropic", "gemini": "gemini", "responses": "openai"}
# Anthropic's and Google's SDKs add the version themselves, so providers publish base URLs without it.
_VERSIONS = {"anthropic": "v1", "gemini": "v1beta"}
_VERSION = re.compile(r"/v\d\w*(/|$)")
_PRIVATE_DOMAINS = (".local", ".localhost", ".internal", ".lan", ".home.arpa", ".ts.net")
_NO_KEY_SETTINGS = KeySettings()
_NO_MODEL_SETTINGS = ModelSettings()


@dataclass(eq=False, repr=False)
class Provider:
    """A provider's profile combined with the user's settings and keys. A reload makes a new one."""

    name: str
    profile: Profile
    settings: ProviderSettings
    base: str  # empty where only litellm knows the address
    wire: str
    dialects: tuple[str, ...]  # the dialects that it speaks, the most capable first
    keys: list[Key]

    def __post_init__(self) -> None:
        self.rules = _rules(self.profile, self.wire)
        self._spellings = Spellings(self.profile, self.wire)
        self.model_id, self.matches = self._spellings.model_id, self._spellings.matches
        sections = (self.settings, *self.settings.models.values())
        self.has_field_edits = any(part.drop_fields or part.rename_fields or part.set_fields for part in sections)
        self.has_own_bases = any(key.base for key in self.keys)
        self._at_other_bases: dict[str, Provider] = {}
        self.sequential = self.settings.rotation == "sequential"
        self.by_fingerprint = {key.fingerprint: key for key in self.keys}
        self.tiers: dict[int, list[Key]] = {}
        for key in sorted(self.keys, key=lambda key: key.priority):
            self.tiers.setdefault(key.priority, []).append(key)
        # The top-priority keys, to which conversations are assigned. They are sorted so that replicas agree on a
        # conversation's key however their files are ordered.
        self.affinity_keys = sorted(key.fingerprint for key in next(iter(self.tiers.values())))

    @property
    def litellm_name(self) -> str:
        return self.profile.also[0] if self.profile.also else self.name

    @property
    def table_name(self) -> str:
        """The provider name under which its models are looked up in the bundled table, or "" if there is none.

        A user-defined provider with the Anthropic, Gemini or Responses wire is assumed to serve that vendor's models.
        """
        name = _MAKERS.get(self.wire, "") if self.profile is CUSTOM else self.litellm_name
        return "" if name == "custom_openai" else name

    @property
    def has_profile(self) -> bool:
        return self.profile is not CUSTOM

    @property
    def stores_responses(self) -> bool:
        return "responses" in self.dialects and self.rules.stores_responses and bool(self.base)

    @property
    def is_self_hosted(self) -> bool:
        """Whether this is the user's own server.

        That means a program such as Ollama, or a user-defined provider at a private address or with no key.
        """
        host = URL(self.base).host or ""
        if self.has_profile:
            return self.profile.is_self_hosted and host != "ollama.com"
        with contextlib.suppress(ValueError):
            return not ip_address(host).is_global or not self.keys[0].secret
        return "." not in host or host.endswith(_PRIVATE_DOMAINS) or not self.keys[0].secret

    def as_reached_by(self, key: Key) -> "Provider":
        """Returns a copy that uses the key's own base URL if it has one, or else self. Only transports need this."""
        if key.base and key.base not in self._at_other_bases:
            settings = self.settings.model_copy(update={"api_base": key.base})
            self._at_other_bases[key.base] = replace(self, settings=settings, base=key.base, keys=[key])
        return self._at_other_bases.get(key.base, self)

    def is_top_priority(self, fingerprint: str) -> bool:
        """Whether this key is in the top priority tier."""
        return self.by_fingerprint[fingerprint].priority == next(iter(self.tiers))

    def model_settings(self, model: str) -> ModelSettings:
        """Returns the one section of the settings that applies to a model, which is empty if none does."""
        models = self.settings.models
        name = self._spellings.section_for(model, models) if models else None
        return _NO_MODEL_SETTINGS if name is None else models[name]

    def field_edits(self, model: str) -> FieldEdits:
        """Returns the user's field edits for a model. Its section adds to the provider's, and wins on a conflict."""
        general, own = self.settings, self.model_settings(model)
        return FieldEdits(
            frozenset(general.drop_fields + own.drop_fields),
            general.rename_fields | own.rename_fields,
            general.set_fields | own.set_fields,
        )

    def may_limit(self, model: str) -> bool:
        """Whether any key could have a declared limit. If no key has its own section, checking one is enough."""
        return bool(self.settings.keys) or any(self.limits(key, model) for key in self.keys[:1])

    def limits(self, key: Key, model: str) -> dict[str, int]:
        """Returns a key's declared limits for a model. A key's section overrides a model's, and that the provider's."""
        layers = (self.settings, self.model_settings(model), self.settings.keys.get(key.name, _NO_KEY_SETTINGS))
        merged = {name: value for layer in layers for name, value in layer.declared().items()}
        return {name: value for name, value in merged.items() if value}


class Target(NamedTuple):
    """One model at one provider."""

    provider: Provider
    model: str

    def __str__(self) -> str:
        return f"{self.provider.name}/{self.model}"


def build_provider(name: str, section: ProviderSettings, notices: list[str]) -> Provider | None:
    """Builds a provider from its settings. Returns None, and adds a notice, if it lacks a key or a base URL."""
    variable = name.upper()
    profile = PROFILES.get(name)
    if name == "local" and section.api_base:
        profile = CUSTOM  # a user's server named "local" replaces the in-process provider
    elif profile is None:
        # A name that only litellm knows goes through litellm, unless it has a base URL: then it is taken to be an
        # OpenAI-compatible server. Bedrock, Vertex and wire = "litellm" go through litellm even with a base URL.
        own_wire = section.wire == "litellm" or name in ("bedrock", "vertex_ai") or not section.api_base
        if own_wire and name in litellm_providers():
            profile = Profile(wire="litellm", key_check="")
        elif section.api_base or any(key.api_base for key in section.keys.values()):
            profile = CUSTOM
        else:
            raise ConfigError(f"'{name}' is not a known provider. To define it, set {variable}_API_BASE.")
    wire = profile.wire if profile.wire == "local" else section.wire or profile.wire
    base = _full_base(section.api_base or profile.base, profile, wire)
    keys = list(_keys(name, section, base, notices))
    if any(key.base for key in keys):
        keys = [replace(key, base=_full_base(key.base, profile, wire)) for key in keys]
        _check_own_bases(name, keys, base, wire)
        base = base or keys[0].base
    if wire in _OWN_DIALECTS and not base:
        notices.append(f"{name} is unused: it needs {variable}_API_BASE.")
        return None
    if not keys[0].secret and not section.api_base and profile.base.startswith("https"):
        notices.append(f"{name} is unused: it needs {variable}_API_KEY.")
        return None
    if name == "vertex_ai" and keys[0].secret:
        notices.append(f"{variable}_API_KEY is never sent: litellm reaches Vertex with Google's own credentials.")
    return Provider(name, profile, section, base, wire, _dialects(profile, section, wire), keys)


def _full_base(base: str, profile: Profile, wire: str) -> str:
    """Returns a base URL with the path that providers leave out when they publish one."""
    if base and URL(base).path == "/" and profile.base_path:
        base = str(URL(base).with_path(profile.base_path, keep_query=True))
    if base and profile is CUSTOM and wire in _VERSIONS and not _VERSION.search(URL(base).path):
        base = str((URL(base) / _VERSIONS[wire]).with_query(URL(base).query))
    return base


def _check_own_bases(name: str, keys: list[Key], base: str, wire: str) -> None:
    """Raises ConfigError if a credential could go to an address that was not meant for it."""
    for key in keys:
        place = f"providers.{name}.keys.{key.name}"
        if key.base and (wire == "litellm" or not key.secret):
            raise ConfigError(f"{place}.api_base: only a key that is sent directly can have an address of its own.")
        if not (key.base or base):
            raise ConfigError(f"{place} has no address. Give it an api_base too, or set {name.upper()}_API_BASE.")


def _rules(profile: Profile, wire: str) -> RequestRules:
    if wire == "litellm":
        return LITELLM_RULES
    return NATIVE_RULES if profile is CUSTOM and wire != "openai" else profile.rules


def _dialects(profile: Profile, section: ProviderSettings, wire: str) -> tuple[str, ...]:
    others: tuple[str, ...]
    if section.dialects is not None:
        others = tuple(section.dialects)
    else:
        others = profile.dialects if wire == "openai" or profile.wire == "anthropic" else ()
    own = _OWN_DIALECTS.get(wire, "chat")
    # Prefer Gemini's native dialect: its chat route returns no thoughts, and has no hosted tools.
    fuller = ("gemini",) if wire == "openai" and "gemini" in others else ()
    return tuple(dict.fromkeys((*fuller, own, *others)))


def _keys(provider: str, section: ProviderSettings, base: str, notices: list[str]) -> Iterator[Key]:
    """Yields a Key for each distinct secret, or a single keyless one if there are no secrets."""
    names: dict[str, str] = {}
    for name, secret in [*section.named_keys.items(), *(("", secret) for secret in section.api_keys)]:
        names.setdefault(secret.get_secret_value(), name)
    unused, taken, common = set(section.keys), set(names.values()), _revealed(section.headers)
    for text, name in (names or {"": "keyless"}).items():
        mark = fingerprint(provider, text or base)
        # Among 10,000 keys there is a 1% chance that two short names collide. The later key then uses its fingerprint.
        name = name or (mark if mark[:8] in taken else mark[:8])
        taken.add(name)
        unused.discard(name)
        own = section.keys.get(name, _NO_KEY_SETTINGS)
        group = own.group or section.group
        concurrency = section.concurrency if own.concurrency is None else own.concurrency
        owner = f"{provider}:{group}" if group else mark
        headers = common | _revealed(own.headers) if own.headers else common
        label, limit = f"{provider}-{name}", max(concurrency, 0)
        yield Key(text, name, label, mark, owner, own.priority, limit, own.api_base or "", headers)
    notices += [f"providers.{provider}.keys.{name} is unused: no key has that name." for name in sorted(unused)]


def _revealed(headers: dict[str, SecretStr]) -> dict[str, str]:
    return {name: value.get_secret_value() for name, value in headers.items()}
