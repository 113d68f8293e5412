"""Handles /v1/responses/{id}, and /input_items and /cancel under it."""

from aiohttp import web

from proxy.api.audiences import Audience
from proxy.api.exchange import Exchange
from proxy.api.relay import Events, send_stream
from proxy.api.unserved import no_such_route
from rotator import BadRequestError
from rotator.hosting import INSPECTORS, Stream
from rotator.pipeline.stored_responses import Lookup, serve_stored

_METHODS = {"": ("GET", "DELETE"), "input_items": ("GET",), "cancel": ("POST",)}


async def stored_response(exchange: Exchange) -> web.StreamResponse:
    http, (response_id, _, action) = exchange.http, exchange.tail.partition("/")
    if action not in _METHODS:
        raise no_such_route(http.path)
    if http.method not in _METHODS[action]:
        exchange.headers["Allow"] = allowed = ", ".join(_METHODS[action])
        raise BadRequestError(f"This route takes {allowed}.", status=405, code="method_not_allowed")
    answer = await serve_stored(
        exchange.context, Lookup(http.method, response_id, action, [*http.query.items()], http.headers)
    )
    if not isinstance(answer, Stream):
        return exchange.reply(answer.body)

    async def opened() -> Stream:
        return answer

    return await send_stream(exchange, opened(), Events(exchange), INSPECTORS["responses"], Audience())
