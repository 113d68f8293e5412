"""Chooses which of a provider's dialects a request is sent in."""

from rotator.dialects.apis import BY_NAME
from rotator.dialects.base import Dialect
from rotator.dialects.form import Json
from rotator.providers.facts import ModelFacts
from rotator.routing.provider import Provider
from rotator.transports.registry import serves


def wires_for(provider: Provider, facts: ModelFacts, client: Dialect, body: Json) -> list[Dialect]:
    """Returns the dialects to try, in order: the caller's own, and then the provider's most capable."""
    if provider.dialects == (client.name,) and provider.base:
        return [client]
    names = list(provider.dialects)
    if provider.rules.emulates_dialects and "chat" in names:
        # The provider's other routes only imitate their APIs, so they are used only to relay simple requests.
        # Ollama's are never used, because they would silently truncate a long prompt.
        relays = not provider.profile.ollama_routes and client.is_plain(body)
        names = [name for name in names if name == "chat" or (name == client.name and relays)]
    if "responses" in names and facts.responses_only:
        names = ["responses"]
    elif "responses" in names and facts.reasons and provider.rules.reasons_on_responses:
        _put_first(names, "responses")
    if client.name in names:
        _put_first(names, client.name)
    return [BY_NAME[name] for name in names if serves(provider, BY_NAME[name].route)]


def _put_first(names: list[str], name: str) -> None:
    names.remove(name)
    names.insert(0, name)
