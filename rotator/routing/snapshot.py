"""The configured providers, and which of them a model name means."""

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple

from yarl import URL

from rotator.config.settings import KeySettings, ModelSettings, ProviderSettings, Settings
from rotator.errors import BadRequestError, ConfigError, ModelNotFoundError
from rotator.model.key import Key, fingerprint
from rotator.providers.bundled import litellm_providers
from rotator.providers.profiles import CUSTOM, PROFILES, Profile, canonical

LONGEST_MODEL_NAME = 256
_NO_KEY_SETTINGS = KeySettings()
_NO_MODEL_SETTINGS = ModelSettings()


@dataclass(eq=False)
class Provider:
    name: str
    profile: Profile
    settings: ProviderSettings
    base: str  # empty where only litellm knows the address
    wire: str
    dialects: tuple[str, ...]
    keys: list[Key]

    def __post_init__(self) -> None:
        self.sequential = self.settings.rotation == "sequential"
        self.by_fingerprint = {key.fingerprint: key for key in self.keys}
        self.tiers: dict[int, list[Key]] = {}
        for key in sorted(self.keys, key=lambda key: key.priority):
            self.tiers.setdefault(key.priority, []).append(key)
        # Sorted, so that replicas agree on a conversation's key however their files are ordered.
        self.homes = sorted(key.fingerprint for key in next(iter(self.tiers.values())))

    @property
    def litellm_name(self) -> str:
        return self.profile.also[0] if self.profile.also else self.name

    def is_first(self, fingerprint: str) -> bool:
        """Whether no other key has priority over this one."""
        return self.by_fingerprint[fingerprint].priority == next(iter(self.tiers))

    def model_settings(self, model: str) -> ModelSettings:
        models = self.settings.models
        matches = (section for glob, section in models.items() if fnmatchcase(model, glob))
        return models.get(model) or next(matches, _NO_MODEL_SETTINGS)

    def may_limit(self, model: str) -> bool:
        """Whether any key could have a declared limit. Without sections of their own, all keys are alike."""
        return bool(self.settings.keys) or any(self.limits(key, model) for key in self.keys[:1])

    def limits(self, key: Key, model: str) -> dict[str, int]:
        """The declared limits. A key's section wins over a model's, and that over the provider's."""
        layers = (self.settings, self.model_settings(model), self.settings.keys.get(key.name, _NO_KEY_SETTINGS))
        names = ("rpm", "tpm", "rpd", "tpd")
        merged = {name: value for layer in layers for name in names if (value := getattr(layer, name)) is not None}
        return {name: value for name, value in merged.items() if value}


class Target(NamedTuple):
    provider: Provider
    model: str

    def __str__(self) -> str:
        return f"{self.provider.name}/{self.model}"


class Snapshot:
    def __init__(self, settings: Settings) -> None:
        self.notices = list(settings.notices)
        self.providers: dict[str, Provider] = {}
        sections = {"local": ProviderSettings(), **settings.providers}
        for name, section in sections.items():
            if provider := _provider(name, section, self.notices):
                self.providers[name] = provider
        self.local_models = settings.local_models
        self.remote = [provider for provider in self.providers.values() if provider.wire != "local"]
        self.keys = {key.label: (provider, key) for provider in self.remote for key in provider.keys}
        self.aliases: dict[str, list[Target]] = {}
        for alias, names in settings.aliases.items():
            targets = self.aliases[alias] = []
            for name in dict.fromkeys(names):
                prefix, _, model = name.partition("/")
                if provider := self.providers.get(canonical(prefix)):
                    targets.append(Target(provider, model))
                else:
                    self.notices.append(f"The alias {alias} skips {name}: {prefix} has no key or base URL.")

    def resolve(self, name: object) -> list[Target] | None:
        """The targets in order, or None if it takes the providers' model lists to tell."""
        if not isinstance(name, str) or not 0 < len(name) <= LONGEST_MODEL_NAME or not name.isprintable():
            raise BadRequestError(
                f"'model' must be a name such as provider/model, of at most {LONGEST_MODEL_NAME} characters.",
                param="model",
            )
        if (targets := self.aliases.get(name)) is not None:
            if not targets:
                raise ModelNotFoundError(f"No provider of the alias '{name}' has a key.", param="model")
            return targets
        prefix, _, model = name.partition("/")
        if model and (provider := self.providers.get(prefix) or self.providers.get(canonical(prefix))):
            if provider.wire == "local" and model not in self.local_models:
                allowed = ", ".join(self.local_models)
                raise ModelNotFoundError(f"'{model}' is not in ROTATOR_LOCAL_MODELS ({allowed}).", param="model")
            return [Target(provider, model)]
        # "openai/gpt-4o" may be a relay's own name for a model, or may just lack its key.
        if len(self.remote) == 1 and not (model and canonical(prefix) in PROFILES):
            return [Target(self.remote[0], name)]
        return None

    def choose(self, name: str, listed_by: list[Provider]) -> list[Target]:
        """The one provider that a bare name can mean."""
        named = [provider for provider in self.remote if name.startswith(provider.profile.families)]
        candidates = listed_by or named
        if len(candidates) == 1:
            return [Target(candidates[0], name)]
        if candidates:
            choices = " or ".join(f"{provider.name}/{name}" for provider in candidates)
            raise BadRequestError(f"Several providers have '{name}'. Ask for {choices}.", param="model")
        prefix, _, model = name.partition("/")
        variable = canonical(prefix).upper() if model and canonical(prefix) in PROFILES else "<PROVIDER>"
        known = ", ".join(self.providers)
        raise ModelNotFoundError(
            f"No configured provider has '{name}'. Write provider/model with one of: {known}; "
            f"or add {variable}_API_KEY to keys.env.",
            param="model",
        )


def _provider(name: str, section: ProviderSettings, notices: list[str]) -> Provider | None:
    variable = name.upper()
    profile = PROFILES.get(name)
    if name == "local" and section.api_base:
        profile = CUSTOM  # a server that the user calls "local" takes the name over
    elif profile is None:
        # With a base URL, a name that only litellm knows means an OpenAI-compatible server, clouds aside.
        own_wire = section.wire == "litellm" or name in ("bedrock", "vertex_ai") or not section.api_base
        if own_wire and name in litellm_providers():
            profile = Profile(wire="litellm", key_check="")
        elif section.api_base:
            profile = CUSTOM
        else:
            raise ConfigError(f"'{name}' is not a known provider. To define it, set {variable}_API_BASE.")
    base = section.api_base or profile.base
    if base and URL(base).path == "/" and profile.base_path:
        base = str(URL(base).with_path(profile.base_path, keep_query=True))
    wire = profile.wire if profile.wire == "local" else section.wire or profile.wire
    keys = list(_keys(name, section, base, notices))
    if wire == "openai" and not base:
        notices.append(f"{name} is unused: it needs {variable}_API_BASE.")
        return None
    if not keys[0].secret and not section.api_base and profile.base.startswith("https"):
        notices.append(f"{name} is unused: it needs {variable}_API_KEY.")
        return None
    spoken = profile.dialects if wire == "openai" or profile.wire == wire else ()
    dialects = tuple(spoken if section.dialects is None else section.dialects)
    return Provider(name, profile, section, base, wire, dialects, keys)


def _keys(provider: str, section: ProviderSettings, base: str, notices: list[str]) -> Iterator[Key]:
    names: dict[str, str] = {}
    for name, secret in [*section.named_keys.items(), *(("", secret) for secret in section.api_keys)]:
        names.setdefault(secret.get_secret_value(), name)
    unused = set(section.keys)
    for text, name in (names or {"": "keyless"}).items():
        mark = fingerprint(provider, text or base)
        name = name or mark[:8]
        unused.discard(name)
        own = section.keys.get(name, _NO_KEY_SETTINGS)
        group = own.group or section.group
        concurrency = section.concurrency if own.concurrency is None else own.concurrency
        owner = f"{provider}:{group}" if group else mark
        yield Key(text, name, f"{provider}-{name}", mark, owner, own.priority, max(concurrency, 0))
    notices += [f"providers.{provider}.keys.{name} is unused: no key has that name." for name in sorted(unused)]
