"""GET /v1/models and /v1/models/{id}, in the shape of the caller's dialect."""

from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from proxy.api.exchange import Exchange
from rotator import ModelNotFoundError


async def models(exchange: Exchange) -> web.Response:
    context, dialect = exchange.context, exchange.dialect
    listed = await context.services.catalog.models(context.snapshot, context.caller, exchange.http.headers)
    if exchange.tail:
        found = [model for model in listed if model["id"] == exchange.tail]
        listed = found or [model for model in listed if model["id"].partition("/")[2] == exchange.tail]
        if len(listed) != 1:
            raise ModelNotFoundError("No single model has that name. GET /v1/models lists them.", param="model")
    if dialect == "gemini":
        described = [_gemini_model(model) for model in listed]
        return exchange.json(described[0] if exchange.tail else {"models": described})
    ends = {}
    if dialect == "messages" and listed:
        listed = [model | _anthropic_fields(model) for model in listed]
        ends = {"first_id": listed[0]["id"], "last_id": listed[-1]["id"]}
    return exchange.json(listed[0] if exchange.tail else {"object": "list", "data": listed, "has_more": False, **ends})


def _gemini_model(model: dict[str, Any]) -> dict[str, Any]:
    """Providers' lists do not say what a model is for, so its name has to."""
    embeds = "embed" in model["id"].lower() or model["owned_by"] == "local"
    methods = ["embedContent", "batchEmbedContents"] if embeds else ["generateContent", "countTokens"]
    return {"name": f"models/{model['id']}", "displayName": model["id"], "supportedGenerationMethods": methods}


def _anthropic_fields(model: dict[str, Any]) -> dict[str, Any]:
    created = datetime.fromtimestamp(min(model["created"], 2**32), UTC)
    return {"type": "model", "display_name": model["id"], "created_at": created}
