"""Resolve: turns the model name in a request into the targets that its caller may use."""

import secrets
from typing import NamedTuple

from rotator.catalog.choices import ModelChoice
from rotator.dialects import requests
from rotator.dialects.apis import COUNTING, INSPECTORS
from rotator.errors import BadRequestError
from rotator.model.caller import Caller
from rotator.model.request import COMPACT, DEFAULT_MODEL, EMBEDDINGS, OPTIONAL_MODEL_ROUTES, Request
from rotator.pipeline.context import Context
from rotator.routing.aliases import Alias, is_glob
from rotator.routing.provider import Target
from rotator.routing.snapshot import checked_name

# This header names the model to use when the request's model is neither provider/model nor an alias. Coding agents
# have such names built in, for their subagents and background work.
DEFAULT_MODEL_HEADER = "x-rotator-default-model"


class ResolvedModel(NamedTuple):
    """What a model name resolves to: either `targets` or, for an alias with globs, `choices` for a shortlist."""

    targets: list[Target]
    choices: list[ModelChoice] | None = None


async def resolve(context: Context, request: Request) -> ResolvedModel:
    """Returns what the request's model name stands for. Raises if it is unknown, or the caller may not use it."""
    snapshot, caller = context.snapshot, context.caller
    given = request.body.get("model")
    if given is None and request.route in OPTIONAL_MODEL_ROUTES and (provider := snapshot.usual_provider()):
        given = f"{provider.name}/{DEFAULT_MODEL}"
    context.record.model = model = checked_name(given)
    # An embedding model is never swapped for one that the caller did not ask for: its vectors would be wrong.
    embeds = request.route == EMBEDDINGS
    found = snapshot.named(model)
    if found is None and not embeds and (default := request.headers.get(DEFAULT_MODEL_HEADER)):
        context.record.model = model = checked_name(default)
        found = snapshot.named(model)
    if found is None:
        found = await _resolve_bare_name(context, request, model, None if embeds else snapshot.aliases.catch_all)

    if caller.models is not None and request.body.get("models") and not caller.may_use("*"):  # OpenRouter's fallbacks
        message = f"The client key '{caller.name}' is limited to some models, so it may not send 'models'."
        raise BadRequestError(message, status=403, code="model_not_allowed", param="models")
    if isinstance(found, Target):
        return ResolvedModel([found] if caller.may_use(model) else _permitted(caller, model, [found]))
    return await _of_alias(context, request, found)


async def _of_alias(context: Context, request: Request, alias: Alias) -> ResolvedModel:
    aliases, caller, model = context.snapshot.aliases, context.caller, context.record.model
    entries, targets, is_open = alias.written, alias.targets, alias.is_open_to(caller, model)
    if alias.weighted and request.route != EMBEDDINGS:
        entries = aliases.drawn(alias, requests.conversation(request, caller.identity) or secrets.token_hex(8))
        targets = aliases.targets_of(entries)
    if alias.expands and request.route not in (*INSPECTORS, *COUNTING, COMPACT):
        _check_other_route(request, alias)
    if not alias.expands or request.route == EMBEDDINGS:
        return ResolvedModel(targets if is_open else _permitted(caller, model, targets))
    choices = await context.services.catalog.choices(context.snapshot, entries, request.headers)
    if not is_open:
        permitted = set(_permitted(caller, model, [choice.target for choice in choices]))
        choices = [choice for choice in choices if choice.target in permitted]
    return ResolvedModel([], choices)


def _check_other_route(request: Request, alias: Alias) -> None:
    """Raises if an alias with globs cannot serve this request, whose route is not a chat route."""
    if request.route == EMBEDDINGS and (is_glob(alias.written[0]) or "/" not in alias.written[0]):
        why = "its model may change, and two models' vectors cannot be compared"
    elif request.route != EMBEDDINGS and any("/" not in entry for entry in alias.written):
        why = "it chooses only among models for chat"
    else:
        return
    raise BadRequestError(f"'{alias.name}' cannot serve /v1/{request.route}: {why}. Name one model.", param="model")


async def _resolve_bare_name(context: Context, request: Request, model: str, catch_all: Alias | None) -> Alias | Target:
    """Resolves a name that is neither provider/model nor an alias."""
    snapshot = context.snapshot
    if not catch_all and (target := snapshot.at_only_provider(model)):
        return target
    listed_by = await context.services.catalog.listed_by(snapshot, model, request.headers)
    return snapshot.choose(model, listed_by, catch_all)


def _permitted(caller: Caller, model: str, targets: list[Target]) -> list[Target]:
    """Returns the targets that the caller may use by their own names, for a `model` that it is not allowed."""
    if allowed := [target for target in targets if caller.may_use(str(target))]:
        return allowed
    message = f"The client key '{caller.name}' may not use '{model}'. GET /v1/models lists what it may."
    raise BadRequestError(message, status=403, code="model_not_allowed", param="model")
