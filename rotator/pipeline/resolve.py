"""Resolve: from the model's name to the targets that this caller may use."""

from rotator.errors import BadRequestError
from rotator.model.caller import Caller
from rotator.model.request import Request
from rotator.pipeline.context import Context
from rotator.routing.provider import Target


async def resolve(context: Context, request: Request) -> list[Target]:
    name = request.body.get("model")
    targets = context.snapshot.resolve(name)
    context.record.model = model = str(name)
    if targets is None:
        targets = await context.services.catalog.targets(context.snapshot, model, request.headers)
    if context.caller.models is None:
        return targets
    if request.body.get("models") and not context.caller.may_use("*"):  # OpenRouter's own list of fallbacks
        message = f"The client key '{context.caller.name}' is limited to some models, so it may not send 'models'."
        raise BadRequestError(message, status=403, code="model_not_allowed", param="models")
    return _permitted(context.caller, model, targets)


def _permitted(caller: Caller, model: str, targets: list[Target]) -> list[Target]:
    """An allowed name opens all of its targets; any other name, those that are allowed themselves."""
    if caller.may_use(model):
        return targets
    if allowed := [target for target in targets if caller.may_use(str(target))]:
        return allowed
    message = f"The client key '{caller.name}' may not use '{model}'. GET /v1/models lists what it may."
    raise BadRequestError(message, status=403, code="model_not_allowed", param="model")
