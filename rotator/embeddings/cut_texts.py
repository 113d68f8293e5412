"""Finding the cached vectors that a local model made from only the start of their texts."""

from rotator.dialects.vectors import truncation_in
from rotator.embeddings.inputs import InputText
from rotator.embeddings.lanes import Resolved
from rotator.errors import RotatorError
from rotator.model.request import EMBEDDINGS
from rotator.transports.local import LocalModels


async def maybe_cut(resolved: Resolved, texts: dict[bytes, InputText], digests: list[bytes]) -> list[bytes]:
    """Of these vectors from version 1 of the cache, return those that are cut although the request wants them whole.

    Only the model's tokenizer can tell. If the model cannot be loaded, any of them may be.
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
