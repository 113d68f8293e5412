"""GET /v1/models and /v1/models/{id}."""

from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from proxy.api.visit import Visit
from rotator import ModelNotFoundError


async def models(visit: Visit) -> web.Response:
    listed: list[dict[str, Any]] = list(await visit.client.models(visit.call({})))
    if visit.speaks_anthropic:
        listed = [model | _anthropic_fields(model) for model in listed]
    if not visit.tail:
        ends = {"first_id": listed[0]["id"], "last_id": listed[-1]["id"]} if listed and visit.speaks_anthropic else {}
        return visit.json({"object": "list", "data": listed, "has_more": False, **ends})
    found = [model for model in listed if model["id"] == visit.tail]
    found = found or [model for model in listed if model["id"].partition("/")[2] == visit.tail]
    if len(found) != 1:
        raise ModelNotFoundError("No single model has that name. GET /v1/models lists them.", param="model")
    return visit.json(found[0])


def _anthropic_fields(model: dict[str, Any]) -> dict[str, Any]:
    created = datetime.fromtimestamp(min(model["created"], 2**32), UTC)
    return {"type": "model", "display_name": model["id"], "created_at": created}
