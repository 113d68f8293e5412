"""Serves Responses API requests that refer to stored responses, on any target.

If a request names a response that we stored, the reference is replaced by the whole history. If it names one that a
provider stored, it goes to that provider. Should that fail while we hold a copy, it is resent with the history.
"""

import asyncio
from dataclasses import replace

import orjson

from rotator.conversations.turn import MAX_EARLIER, StoredTurn
from rotator.dialects import state
from rotator.dialects.fields import as_text, dicts_in
from rotator.dialects.form import Json
from rotator.dialects.responses import ids
from rotator.errors import BadRequestError, RotatorError
from rotator.model.request import RESPONSES, Reply, Request, to_json
from rotator.pipeline.context import Context
from rotator.pipeline.keeper import Keeper, KeptStream
from rotator.pipeline.phases import Serve
from rotator.pipeline.stream import Stream
from rotator.routing.aliases import Alias

MAX_REFERRED = 256  # how many of our stored responses one request may refer to items of
_HELD_BY_PROVIDER = ("conversation", "prompt")


async def serve_in_conversation(context: Context, request: Request, serve: Serve) -> Reply | Stream:
    """Returns the answer, which is stored unless its provider stores it or the request says not to."""
    request = await _with_referred_items(context, request)
    body, previous = request.body, as_text(request.body.get("previous_response_id"))
    is_ours = ids.ITEM_MARK in previous
    chain = await _chain(context, previous, is_ours=is_ours) if previous else []
    if chain is None and is_ours:
        raise not_found("previous_response_id")
    if chain and not body.get("model"):
        request = replace(request, body=body | {"model": chain[-1].model})
    keeper = _keeper(context, request, chain)
    if not chain:
        answer = await serve(context, request)
    elif is_ours:
        answer = await serve(context, await asyncio.to_thread(_with_history, request, chain))
    else:
        answer = await _at_its_provider_first(context, request, chain, serve)
    if not keeper:
        return answer
    return KeptStream(answer, keeper) if isinstance(answer, Stream) else await keeper.whole(answer)


def not_found(field: str) -> BadRequestError:
    """Returns the error for a reference, in `field`, to a stored response or item that does not exist."""
    message = (
        "The request refers to a stored response or item that was not found. It may have been deleted, have expired, "
        "or have been made with store: false. Send the whole history."
    )
    return BadRequestError(message, code="previous_response_not_found", param=field)


async def _chain(context: Context, previous: str, *, is_ours: bool) -> list[StoredTurn] | None:
    """Returns the conversation so far, if all of it is stored here."""
    archive, client = context.services.archive, context.caller.identity
    try:
        chain = await archive.chain(client, previous)
    except RotatorError:
        if is_ours:
            raise
        return None
    if chain:
        await archive.renew(client, chain)
    return chain


async def _at_its_provider_first(
    context: Context, request: Request, chain: list[StoredTurn], serve: Serve
) -> Reply | Stream:
    try:
        return await serve(context, request)
    except RotatorError as error:
        if error.content_refused or error.code == "context_length_exceeded":
            raise
    return await serve(context, await asyncio.to_thread(_with_history, request, chain))


def _with_history(request: Request, chain: list[StoredTurn]) -> Request:
    """Returns the request with the earlier turns' items before its own. Their instructions do not carry over."""
    earlier = [item for turn in chain for item in (*turn.input, *turn.output)]
    body = {name: value for name, value in request.body.items() if name != "previous_response_id"}
    given = request.body.get("input")
    body["input"] = [*earlier, *(given if isinstance(given, list) else _own_items(request.body))]
    content = to_json(body)  # parsed again below, as `encode_ahead` may have replaced long strings
    return replace(request, body=orjson.loads(content), size=len(content))


async def _with_referred_items(context: Context, request: Request) -> Request:
    """Returns the request with each reference to an item that we stored replaced by that item."""
    given = request.body.get("input")
    referred = (as_text(item.get("id")) for item in dicts_in(given) if state.is_reference(item))
    places = {name: ids.locate(name) for name in referred if ids.ITEM_MARK in name}
    if not places or not isinstance(given, list):
        return request
    wanted = list({place[0] for place in places.values() if place})
    if len(wanted) > MAX_REFERRED:
        raise BadRequestError(f"A request may refer to the items of {MAX_REFERRED} responses at most.", param="input")
    turns = await context.services.archive.find(context.caller.identity, wanted) if wanted else {}
    items = {
        name: turns[place[0]].item(place[1]) if place and place[0] in turns else None for name, place in places.items()
    }
    if not all(items.values()):
        raise not_found("input")

    def resolved(item: object) -> object:
        return items.get(as_text(item.get("id")), item) if isinstance(item, dict) and state.is_reference(item) else item

    body = request.body | {"input": [*map(resolved, given)]}
    return replace(request, body=body, size=len(await asyncio.to_thread(to_json, body)))


def _keeper(context: Context, request: Request, chain: list[StoredTurn] | None) -> Keeper | None:
    """Returns a Keeper to store the answer and assign its id, or None if the answer passes through unchanged."""
    body = request.body
    if request.route != RESPONSES or chain is None:
        return None
    needs_provider = any(map(body.get, _HELD_BY_PROVIDER)) or bool(state.stored({"input": body.get("input")}))
    may_store = body.get("store") is not False and not needs_provider and context.services.archive.capacity > 0
    if not (may_store or chain):
        return None
    earlier = [turn.id for turn in chain[-MAX_EARLIER:]][::-1]
    turn = StoredTurn({}, _own_items(body), as_text(body.get("model")), earlier)
    needs_copy = bool(chain) or _may_leave_provider(context, turn.model)
    return Keeper(context, turn, may_store=may_store, needs_copy=needs_copy)


def _own_items(body: Json) -> list[Json]:
    given = body.get("input")
    return [{"role": "user", "content": given}] if isinstance(given, str) else dicts_in(given)


def _may_leave_provider(context: Context, model: str) -> bool:
    """Returns whether a later turn could fail over to another provider, which would need the history."""
    alias = context.snapshot.aliases.matching(model, names_provider=False) or context.snapshot.aliases.catch_all
    return isinstance(alias, Alias) and (alias.expands or len({target.provider for target in alias.targets}) > 1)
