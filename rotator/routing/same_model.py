"""Decides which targets serve the same embedding model. Vectors from two different models cannot be compared."""

import re

from rotator.config.settings import Settings
from rotator.providers.embedding import public_name
from rotator.providers.profiles import canonical
from rotator.routing.aliases import Alias, Aliases

_EMBEDS = re.compile(r"embed|minilm|^local/|\b(bge|e5|gte|voyage)-", re.I)


def same_model_as(name: str, settings: Settings) -> set[str]:
    """Returns the `model_of` id of a provider/model, and the ids that `same_model` links to it, transitively."""
    same = {model_of(name)}
    groups = [set(map(model_of, group)) for group in settings.same_model]
    while joined := [group for group in groups if group & same and not group <= same]:
        same.update(*joined)
    return same


def model_of(name: str) -> str:
    """Returns an id for the model behind a provider/model: its public name, or else the canonical provider/model."""
    prefix, _, model = name.partition("/")
    provider = canonical(prefix)
    return public_name(provider, model) or f"{provider}/{model}"


def unused_note(alias: Alias, settings: Settings) -> str | None:
    """Returns a notice if some of the alias's targets cannot be used for embeddings, or else None."""
    first, *others = alias.written
    same = same_model_as(first, settings)
    unused = [name for name in others if model_of(name) not in same]
    if not unused:
        return None
    return (
        f"For embeddings, the alias {alias.name} does not use {', '.join(unused)}: only {first} and targets known to "
        "be the same model. If they are, list them together in same_model (ROTATOR_SAME_MODEL)."
    )


def unused_notes(settings: Settings) -> list[str]:
    """Returns the `unused_note` of each alias whose name or first target suggests an embedding model.

    Any other alias gets its notice when it is first used for embeddings.
    """
    as_written = Aliases(settings.aliases, providers={}, notices=[]).by_name.values()
    likely = [alias for alias in as_written if _EMBEDS.search(f"{alias.written[0]} {alias.name}")]
    return [note for alias in likely if (note := unused_note(alias, settings))]
