"""Resolve: from the model's name to the targets that this caller may use."""

import secrets

from rotator.dialects import requests
from rotator.errors import BadRequestError
from rotator.model.caller import Caller
from rotator.model.request import EMBEDDINGS, Request
from rotator.pipeline.context import Context
from rotator.routing.aliases import Alias
from rotator.routing.provider import Target
from rotator.routing.snapshot import checked_name

# Names the model for a request whose own is neither provider/model nor an alias. Coding agents have such names
# built in, for their subagents and background work.
DEFAULT_MODEL_HEADER = "x-rotator-default-model"


async def resolve(context: Context, request: Request) -> list[Target]:
    snapshot, caller = context.snapshot, context.caller
    context.record.model = model = checked_name(request.body.get("model"))
    # An embedding model is never swapped for one that the caller did not ask for: its vectors would be wrong.
    embeds = request.route == EMBEDDINGS
    found = snapshot.named(model)
    if found is None and not embeds and (default := request.headers.get(DEFAULT_MODEL_HEADER)):
        context.record.model = model = checked_name(default)
        found = snapshot.named(model)
    if found is None:
        found = await _bare(context, request, model, None if embeds else snapshot.aliases.catch_all)

    if isinstance(found, Target):
        targets, is_open = [found], caller.may_use(model)
    else:
        targets, is_open = found.targets, found.is_open_to(caller, model)
        if found.weighted and not embeds:
            seed = requests.conversation(request, caller.identity) or secrets.token_hex(8)
            targets = snapshot.aliases.drawn(found, seed)
    if caller.models is not None and request.body.get("models") and not caller.may_use("*"):  # OpenRouter's fallbacks
        message = f"The client key '{caller.name}' is limited to some models, so it may not send 'models'."
        raise BadRequestError(message, status=403, code="model_not_allowed", param="models")
    return targets if is_open else _permitted(caller, model, targets)


async def _bare(context: Context, request: Request, model: str, catch_all: Alias | None) -> Alias | Target:
    snapshot = context.snapshot
    if not catch_all and (target := snapshot.at_only_provider(model)):
        return target
    listed_by = await context.services.catalog.listing(snapshot, model, request.headers)
    return snapshot.choose(model, listed_by, catch_all)


def _permitted(caller: Caller, model: str, targets: list[Target]) -> list[Target]:
    """A name that is not allowed itself still opens those of its targets that are."""
    if allowed := [target for target in targets if caller.may_use(str(target))]:
        return allowed
    message = f"The client key '{caller.name}' may not use '{model}'. GET /v1/models lists what it may."
    raise BadRequestError(message, status=403, code="model_not_allowed", param="model")
