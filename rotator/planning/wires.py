"""Which of a provider's dialects a request should travel in."""

from rotator.dialects.apis import BY_NAME
from rotator.dialects.base import Dialect
from rotator.dialects.form import Json
from rotator.providers.facts import ModelFacts
from rotator.routing.provider import Provider
from rotator.transports.registry import serves


def wires_for(provider: Provider, facts: ModelFacts, client: Dialect, body: Json) -> list[Dialect]:
    """In the order to try them: the caller's own, and then the provider's fullest."""
    if provider.dialects == (client.name,) and provider.base:
        return [client]
    names = list(provider.dialects)
    if provider.rules.imitates and "chat" in names:
        # Its other routes are worth using only to relay, and only what they understand.
        relays = not provider.profile.ollama_routes and client.is_plain(body)  # Ollama's would cut a prompt unseen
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
