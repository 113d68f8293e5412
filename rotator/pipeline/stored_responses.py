"""Retrieves, lists, cancels and deletes stored responses: ours from the archive, and a provider's with its own key."""

import asyncio
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import orjson

from rotator.conversations.turn import StoredTurn
from rotator.dialects.form import Json
from rotator.dialects.responses import ids
from rotator.errors import BadRequestError, ProviderError, RateLimitError, RotatorError
from rotator.failures.classify import Failure, classify
from rotator.model.caller import DEFAULT_CALLER
from rotator.model.key import Key
from rotator.model.redaction import scrub
from rotator.model.request import RESPONSES, Reply
from rotator.pipeline.context import Context
from rotator.pipeline.followed_stream import FollowedStream
from rotator.pipeline.issuers import Issuer, Issuers
from rotator.pipeline.stream import Stream
from rotator.routing.provider import Provider

MAX_KEYS_ASKED = 8  # keys to try for an id that the store has no record of
MAX_LISTED = 100
TIMEOUT = 60  # seconds
_ID = re.compile(r"[\w-]{1,256}", re.ASCII)
_PASSED_ON = ("after", "limit", "order", "include", "include[]", "include_obfuscation", "starting_after", "stream")
_JSON = {"Content-Type": "application/json"}


class Lookup(NamedTuple):
    """A request about one stored response."""

    method: str
    response_id: str
    action: str  # empty, "input_items" or "cancel"
    query: list[tuple[str, str]]
    headers: Mapping[str, str]


async def serve_stored(context: Context, lookup: Lookup) -> Reply | Stream:
    """Answers a request about a stored response. Another client's response is treated as if it did not exist."""
    archive, client = context.services.archive, context.caller.identity
    if not _ID.fullmatch(lookup.response_id):
        raise _missing()
    if ids.ITEM_MARK in lookup.response_id:
        return Reply(_JSON, orjson.dumps(await _own(context, lookup)))
    if lookup.method == "DELETE":
        await archive.delete(client, lookup.response_id)  # our copy, if we have one
    return await _from_its_provider(context, lookup)


async def _own(context: Context, lookup: Lookup) -> Json:
    archive, client, query = context.services.archive, context.caller.identity, dict(lookup.query)
    if not (turn := (await archive.find(client, [lookup.response_id])).get(lookup.response_id)):
        raise _missing()
    if lookup.method == "DELETE":
        await archive.delete(client, turn.id)
        return {"id": turn.id, "object": "response", "deleted": True}
    if lookup.action == "input_items":
        return _page(await archive.chain(client, turn.id) or [turn], query)
    if lookup.action == "cancel" or query.get("stream", "").lower() == "true":
        raise BadRequestError("Only a provider's background response can be cancelled or followed.")
    return turn.response


def _page(chain: list[StoredTurn], query: dict[str, str]) -> Json:
    """Returns a page of all the items that the last of these responses was made from."""
    items = [item for turn in chain[:-1] for item in (*turn.listed_input(), *turn.output)] + chain[-1].listed_input()
    order, limit = query.get("order", "desc"), query.get("limit", "20")
    if order not in ("asc", "desc") or not (re.fullmatch("[0-9]{1,3}", limit) and 1 <= int(limit) <= MAX_LISTED):
        raise BadRequestError(f"'order' must be asc or desc, and 'limit' from 1 to {MAX_LISTED}.")
    items = items[::-1] if order == "desc" else items
    names: list[Any] = [item.get("id") for item in items]
    if "after" in query and query["after"] not in names:
        raise BadRequestError("'after' is not the id of an item of this response.", param="after")
    start = len(names) - names[::-1].index(query["after"]) if "after" in query else 0
    page = items[start : start + int(limit)]
    ends = {"first_id": page[0].get("id") if page else None, "last_id": page[-1].get("id") if page else None}
    return {"object": "list", "data": page, **ends, "has_more": start + len(page) < len(items)}


async def _from_its_provider(context: Context, lookup: Lookup) -> Reply | Stream:
    """Passes the lookup on to the provider. It takes no lease, since such calls are free and name no model."""
    error: RotatorError = _missing()
    for provider, key in await _keys_to_ask(context, lookup.response_id):
        try:
            return await _ask(context, lookup, provider, key)
        except Failure as failure:
            error = error if failure.status == 404 else _error_for_caller(context, failure, key)
        except TimeoutError:
            error = ProviderError(f"{provider.name} did not answer in time.", status=504, code="timeout")
    raise error


async def _keys_to_ask(context: Context, response_id: str) -> list[tuple[Provider, Key]]:
    issuers, remote = Issuers(context), context.snapshot.remote
    try:
        await issuers.check_access({"previous_response_id": response_id})
    except BadRequestError:
        raise _missing() from None
    if mark := await issuers.key_of([response_id]):
        return [(provider, provider.by_fingerprint[mark]) for provider in remote if mark in provider.by_fingerprint]
    storing = [provider for provider in remote if provider.stores_responses and context.caller is DEFAULT_CALLER]
    return [(provider, key) for provider in storing for key in provider.keys[:MAX_KEYS_ASKED]][:MAX_KEYS_ASKED]


async def _ask(context: Context, lookup: Lookup, provider: Provider, key: Key) -> Reply | Stream:
    path = "/".join(filter(None, (RESPONSES, lookup.response_id, lookup.action)))
    query = [(name, value) for name, value in lookup.query if name in _PASSED_ON]
    async with asyncio.timeout(TIMEOUT):
        reply = await context.services.transports.http.call(lookup.method, provider, key, path, query, lookup.headers)
    issuer = Issuer(context, key, RESPONSES)
    if reply.source:
        return FollowedStream(reply.source, key.secrets, issuer, context.settings.idle_timeout)
    content = scrub(reply.body, key.secrets)
    if lookup.method != "DELETE":
        issuer.note_reply(content)  # a background response's items are first seen here
    return Reply(_JSON, content)


def _error_for_caller(context: Context, failure: Failure, key: Key) -> RotatorError:
    """Returns the caller's error for a provider's failure."""
    error = classify(failure, context.services.clock.now(), secrets=key.secrets)
    if error.status == 429:
        return RateLimitError("The key that made this response is rate limited.", retry_after=error.wait or 1)
    if error.status in (400, 409, 422):
        return BadRequestError("", code=error.code, param=error.param, detail=error.message)
    return ProviderError("The provider that holds this response failed.", detail=error.message)


def _missing() -> BadRequestError:
    return BadRequestError("No stored response has this id.", status=404, code="response_not_found")
