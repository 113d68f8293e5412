"""Decides which targets an embedding request may go to, and which requests can share vectors."""

import hashlib
import logging
from typing import Any
from weakref import WeakKeyDictionary

from rotator.cache.entry import SPACE_BYTES
from rotator.embeddings.body import profile_of
from rotator.errors import ModelNotFoundError
from rotator.model.request import to_json
from rotator.pipeline.context import Context
from rotator.routing.aliases import Alias
from rotator.routing.provider import Target
from rotator.routing.same_model import model_of, same_model_as, unused_note
from rotator.routing.snapshot import Snapshot

log = logging.getLogger("rotator")


class AliasModels:
    """Restricts each alias to the model of its first configured target, even while that target has no key.

    Vectors from two models cannot be compared, so an alias must not fail over to another model.
    """

    def __init__(self) -> None:
        self._models: WeakKeyDictionary[Snapshot, dict[str, set[str]]] = WeakKeyDictionary()

    def one_model(self, context: Context, targets: list[Target]) -> list[Target]:
        """Returns the targets that serve the alias's model. For any other name, `targets` is returned unchanged."""
        alias = context.snapshot.named(context.record.model)
        if not isinstance(alias, Alias):
            return targets
        first, models = alias.written[0], self._models.setdefault(context.snapshot, {})
        if alias.name not in models:
            models[alias.name] = same_model_as(first, context.settings)
            note = unused_note(alias, context.settings)
            if note and note not in context.snapshot.notices:
                log.warning("%s", note)
        if same := [target for target in targets if model_of(str(target)) in models[alias.name]]:
            return same
        raise ModelNotFoundError(
            f"The alias '{alias.name}' embeds with {first}, which has no key or is not open to this client key. "
            "Its other targets are not known to be the same model (ROTATOR_SAME_MODEL).",
            param="model",
        )


def agree_on_task(parameters: dict[str, Any], targets: list[Target]) -> list[Target]:
    """Returns the targets that treat `input_type` as the first one does, since it changes the vectors.

    If the first target takes it, those that do not are left out. Otherwise it is removed from `parameters`.
    """
    if "input_type" in parameters and profile_of(targets[0]).task:
        return [target for target in targets if profile_of(target).task]
    parameters.pop("input_type", None)
    return targets


def space_of(context: Context, parameters: dict[str, Any], targets: list[Target]) -> bytes:
    """Returns the request's cache space: a digest of all that requests must have in common to share vectors.

    It is stored in the cache file, so the way in which it is computed must not change.
    """
    places = sorted((provider.name, provider.base, model) for provider, model in targets)
    scope = [context.caller.cache_owner, places, sorted(parameters.items())]
    return hashlib.sha256(to_json(scope)).digest()[:SPACE_BYTES]
