"""GET /v1/models and /v1/models/{id}."""

from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from proxy.api.exchange import Exchange
from rotator import ModelNotFoundError


async def models(exchange: Exchange) -> web.Response:
    context = exchange.context
    listed = await context.services.catalog.models(context.snapshot, context.caller, exchange.http.headers)
    if exchange.speaks_anthropic:
        listed = [model | _anthropic_fields(model) for model in listed]
    if not exchange.tail:
        ends = (
            {"first_id": listed[0]["id"], "last_id": listed[-1]["id"]} if listed and exchange.speaks_anthropic else {}
        )
        return exchange.json({"object": "list", "data": listed, "has_more": False, **ends})
    found = [model for model in listed if model["id"] == exchange.tail]
    found = found or [model for model in listed if model["id"].partition("/")[2] == exchange.tail]
    if len(found) != 1:
        raise ModelNotFoundError("No single model has that name. GET /v1/models lists them.", param="model")
    return exchange.json(found[0])


def _anthropic_fields(model: dict[str, Any]) -> dict[str, Any]:
    created = datetime.fromtimestamp(min(model["created"], 2**32), UTC)
    return {"type": "model", "display_name": model["id"], "created_at": created}
