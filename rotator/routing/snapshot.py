"""Builds a snapshot: one immutable configuration, with its providers, aliases and callers ready for use."""

from rotator.config.settings import ClientPolicy, ProviderSettings, Settings
from rotator.errors import BadRequestError, ModelNotFoundError
from rotator.model.caller import DEFAULT_CALLER, Caller
from rotator.providers.profiles import PROFILES, canonical
from rotator.routing.aliases import Alias, Aliases
from rotator.routing.provider import Provider, Target, build_provider
from rotator.routing.same_model import unused_notes

MAX_MODEL_NAME_LENGTH = 256


class Snapshot:
    """The settings, and the providers, aliases and callers that they define.

    It never changes: a reload makes a new one, and each request keeps the one that it began with.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.callers = {name: caller_of(name, client) for name, client in settings.clients.items()}
        self.callers[DEFAULT_CALLER.name] = DEFAULT_CALLER
        self.notices = [*settings.notices, *unused_notes(settings)]
        self.providers: dict[str, Provider] = {}
        sections = {"local": ProviderSettings(), **settings.providers}
        for name, section in sections.items():
            if provider := build_provider(name, section, self.notices):
                self.providers[name] = provider
        self.local_models = settings.local_models
        self.remote = [provider for provider in self.providers.values() if provider.wire != "local"]
        self.keys = {key.label: (provider, key) for provider in self.remote for key in provider.keys}
        self.aliases = Aliases(settings.aliases, self.providers, self.notices)

    def named(self, name: str) -> Alias | Target | None:
        """Returns the alias or the provider/model target that a name stands for, or None for a bare name."""
        prefix, _, model = name.partition("/")
        provider = (self.providers.get(prefix) or self.providers.get(canonical(prefix))) if model else None
        if alias := self.aliases.matching(name, names_provider=provider is not None):
            return _usable(alias)
        if provider and provider.wire == "local" and model not in self.local_models:
            allowed = ", ".join(self.local_models)
            raise ModelNotFoundError(f"'{model}' is not in ROTATOR_LOCAL_MODELS ({allowed}).", param="model")
        return Target(provider, model) if provider else None

    def usual_provider(self) -> Provider | None:
        """Returns the provider for a request that names no model: the only one, or else OpenAI, whose API this is."""
        return self.remote[0] if len(self.remote) == 1 else self.providers.get("openai")

    def at_only_provider(self, name: str) -> Target | None:
        """Returns the target for a bare name if there is exactly one remote provider, or else None."""
        prefix, _, model = name.partition("/")
        # "openai/gpt-5" is ambiguous here: it may be a relay's name for a model, or OpenAI's key may just be missing.
        if len(self.remote) == 1 and not (model and canonical(prefix) in PROFILES):
            return Target(self.remote[0], name)
        return None

    def choose(self, name: str, listed_by: list[Provider], catch_all: Alias | None) -> Alias | Target:
        """Resolves a bare name to the one provider that lists it or owns its family, or else to `catch_all`.

        Without a `catch_all`, it raises an error if several providers or none have the name.
        """
        named = [provider for provider in self.remote if name.startswith(provider.profile.families)]
        candidates = listed_by or named
        if len(candidates) == 1:
            return Target(candidates[0], name)
        if catch_all:
            return _usable(catch_all)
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


def checked_name(name: object) -> str:
    """Returns a request's model name. Raises BadRequestError unless it is a printable string of a valid length."""
    if not isinstance(name, str) or not 0 < len(name) <= MAX_MODEL_NAME_LENGTH or not name.isprintable():
        raise BadRequestError(
            f"'model' must be a name such as provider/model, of at most {MAX_MODEL_NAME_LENGTH} characters.",
            param="model",
        )
    return name


def _usable(alias: Alias) -> Alias:
    if not (alias.targets or alias.expands):
        raise ModelNotFoundError(f"No provider of the alias '{alias.name}' has a key.", param="model")
    return alias


def caller_of(name: str, client: ClientPolicy, serial: str = "") -> Caller:
    limits = {limit: amount for limit, amount in client.declared().items() if amount}
    return Caller(name, tuple(client.models), limits | client.budgets(), client.cache_group, serial)
