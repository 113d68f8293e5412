"""Handles GET /v1/models and /v1/models/{id}, and answers in the caller's dialect."""

from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from proxy.api.exchange import Exchange
from rotator import ModelNotFoundError
from rotator.routing.snapshot import checked_name


async def models(exchange: Exchange) -> web.Response:
    context, dialect = exchange.context, exchange.dialect
    listed = await context.services.catalog.models(context.snapshot, context.caller, exchange.http.headers)
    if exchange.tail:
        listed = [await _named(exchange, checked_name(exchange.tail), listed)]
    if dialect == "gemini":
        described = [_gemini_model(model) for model in listed]
        return exchange.json(described[0] if exchange.tail else {"models": described})
    ends = {}
    if dialect == "messages" and listed:
        listed = [model | _anthropic_fields(model) for model in listed]
        ends = {"first_id": listed[0]["id"], "last_id": listed[-1]["id"]}
    return exchange.json(listed[0] if exchange.tail else {"object": "list", "data": listed, "has_more": False, **ends})


async def _named(exchange: Exchange, name: str, listed: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the one model that a name refers to, trying names in the same order as a request's model is resolved.

    That order is the full id, then the id without its provider, then an alias whose name is a glob.
    """
    context = exchange.context
    found = [model for model in listed if model["id"] == name]
    if not (found or context.snapshot.named(name)):
        found = [model for model in listed if model["id"].partition("/")[2] == name]
    if len(found) == 1:
        return found[0]
    catalog = context.services.catalog
    if alias_row := await catalog.glob_alias_row(context.snapshot, context.caller, name):
        return alias_row
    raise ModelNotFoundError("No single model has that name. GET /v1/models lists them.", param="model")


def _gemini_model(model: dict[str, Any]) -> dict[str, Any]:
    """Describes a model in Gemini's format. If its modalities are unknown, its name tells whether it embeds."""
    embeds = "embed" in f"{model['id']} {model.get('output_modalities')}".lower() or model["owned_by"] == "local"
    methods = ["embedContent", "batchEmbedContents"] if embeds else ["generateContent", "countTokens"]
    names = {"name": f"models/{model['id']}", "displayName": model["id"], "supportedGenerationMethods": methods}
    return names | _limits(model, "inputTokenLimit", "outputTokenLimit")


def _anthropic_fields(model: dict[str, Any]) -> dict[str, Any]:
    created = datetime.fromtimestamp(min(model["created"], 2**32), UTC)
    names = {"type": "model", "display_name": model["id"], "created_at": created}
    return names | _limits(model, "max_input_tokens", "max_tokens")


def _limits(model: dict[str, Any], context: str, output: str) -> dict[str, Any]:
    """Returns the model's known token limits, under the field names `context` and `output`."""
    names = {"context_window": context, "max_output_tokens": output}
    return {theirs: model[ours] for ours, theirs in names.items() if ours in model}
