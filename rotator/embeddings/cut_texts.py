"""Finds the cached vectors that a local model made from truncated texts."""

from rotator.dialects.vectors import truncation_in
from rotator.embeddings.inputs import InputText
from rotator.embeddings.lanes import Resolved
from rotator.errors import RotatorError
from rotator.model.request import EMBEDDINGS
from rotator.transports.local import LocalModels


async def maybe_cut(resolved: Resolved, texts: dict[bytes, InputText], digests: list[bytes]) -> list[bytes]:
    """Returns the digests whose legacy vectors are of truncated texts, if the request does not set `truncate`.

    Legacy vectors come from version 1 of the cache, when local models truncated long texts by default. Only the
    model's tokenizer can tell which texts are too long, so all the digests are returned if it cannot be loaded.
    """
    parameters = resolved.request.parameters
    if truncation_in(parameters) is not None:
        return []
    cut: set[int] = set()
    for provider, model in resolved.targets:
        if provider.wire != "local":
            continue
        models = await resolved.context.services.transports.choose(provider, EMBEDDINGS)
        assert isinstance(models, LocalModels)
        try:
            cut.update(await models.overlong(model, [str(texts[digest].content) for digest in digests], parameters))
        except RotatorError:
            return digests
    return [digests[index] for index in cut]
