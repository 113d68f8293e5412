"""Stores a response on its way to the caller. If its provider does not store it, its ids are replaced with ours."""

import re

import orjson

from rotator.conversations.turn import StoredTurn
from rotator.dialects import sse
from rotator.dialects.apis import INSPECTORS
from rotator.dialects.fields import as_count, as_dict, as_text, dicts_in
from rotator.dialects.form import Json
from rotator.dialects.lenient import json_object
from rotator.dialects.responses import ids
from rotator.errors import RotatorError
from rotator.model.request import RESPONSES, Reply
from rotator.pipeline.context import Context
from rotator.pipeline.stream import Stream

MIN_ID_LENGTH = 32  # our copy is encrypted under the provider's id, so a shorter id gets no copy
_ITEM_ID = re.compile(rb'"item_id": ?"([^"]*)"')
_ENDS = ("completed", "incomplete")


class Keeper:
    """Rewrites the ids in one response, and stores it.

    It is saved before the caller receives its last event, so the next turn can find it on any replica.
    """

    def __init__(self, context: Context, turn: StoredTurn, *, may_store: bool, needs_copy: bool) -> None:
        """With `needs_copy`, the response is stored even if its provider stores it too."""
        self._context, self._turn, self._may_store, self._needs_copy = context, turn, may_store, needs_copy
        self._id: str | None = None  # our id for it; empty if it keeps the provider's; None until decided
        self._item_ids: dict[bytes, bytes] = {}  # our item ids, by the provider's

    async def whole(self, reply: Reply) -> Reply:
        """Stores a non-streamed response, and returns it with any ids replaced."""
        response = json_object(reply.body)
        marked = await self._saved(self._with_our_ids(response))
        return reply if marked == response else Reply(reply.headers, orjson.dumps(marked))

    async def events(self, block: bytes) -> bytes:
        """Returns a block of events with any ids replaced. At the final event, it stores the response."""
        if not _holds_an_object(block):
            return self._with_item_ids(block)
        return b"".join([await self._event(text) for text in sse.events(block)])

    def failure(self, block: bytes) -> bytes:
        """Returns the events that end a failed stream, with the response id that the caller has already seen."""
        events = map(sse.parse, sse.events(block))
        return b"".join(sse.encode(self._changed(event) or event, named=True) for event in events)

    async def _event(self, text: bytes) -> bytes:
        event = sse.parse(text) if _holds_an_object(text) else {}
        if not (changed := self._changed(event)):
            return self._with_item_ids(text)
        if "response" in changed and INSPECTORS[RESPONSES].is_end(changed):
            changed["response"] = await self._saved(changed["response"])
        return text if changed == event else sse.encode(changed, named=True)

    def _changed(self, event: Json) -> Json | None:
        if response := as_dict(event.get("response")):
            return event | {"response": self._with_our_ids(response)}
        if item := as_dict(event.get("item")):
            return event | {"item": self._item_with_our_id(item, as_count(event.get("output_index")))}
        return None

    def _with_our_ids(self, response: Json) -> Json:
        if self._id is None:
            self._id = ids.new_response_id() if self._may_store and not self._is_stored_by_provider(response) else ""
        marked = response | {"previous_response_id": self._turn.earlier[0]} if self._turn.earlier else response
        if not self._id:
            return marked
        output = [self._item_with_our_id(item, place) for place, item in enumerate(dicts_in(response.get("output")))]
        return marked | {"id": self._id, "store": True, "output": output}

    def _item_with_our_id(self, item: Json, place: int) -> Json:
        if not self._id:
            return item
        given = as_text(item.get("id"))
        own = ids.item_id(self._id, place, given, item.get("type"))
        self._item_ids[given.encode()] = own.encode()
        return item | {"id": own}

    def _with_item_ids(self, block: bytes) -> bytes:
        if not self._id:
            return block
        return _ITEM_ID.sub(lambda found: b'"item_id":"%b"' % self._item_ids.get(found[1], found[1]), block)

    def _is_stored_by_provider(self, response: Json) -> bool:
        """Returns whether the provider stores the response, so that it keeps its id."""
        given, record = as_text(response.get("id")), self._context.record
        provider = self._context.snapshot.providers.get(record.target.partition("/")[0])
        if not (provider and provider.stores_responses) or record.cache_age is not None:
            return False
        if ids.ITEM_MARK in given or response.get("store") is False:
            return False
        is_in_background = bool(response.get("background")) or response.get("status") == "queued"
        return is_in_background or not self._needs_copy or len(given) >= MIN_ID_LENGTH

    async def _saved(self, response: Json) -> Json:
        """Stores a finished response if it should be. Returns it, with `store` false if our only copy was not saved."""
        is_copied = self._needs_copy and len(as_text(response.get("id"))) >= MIN_ID_LENGTH
        if not (self._may_store and (self._id or is_copied) and response.get("status") in _ENDS):
            return response
        archive, client = self._context.services.archive, self._context.caller.identity
        is_saved = await archive.save(client, self._turn._replace(response=response))
        return response if is_saved or not self._id else response | {"store": False}


def _holds_an_object(events: bytes) -> bool:
    """Returns whether any of the events holds a whole response or item, and not just a part of a text."""
    return b'"response":' in events or b'"item":' in events


class KeptStream(Stream):
    """A stream whose events pass through a Keeper."""

    def __init__(self, stream: Stream, keeper: Keeper) -> None:
        self._stream, self._keeper = stream, keeper

    @property
    def complete(self) -> bool:
        return self._stream.complete

    async def read(self) -> bytes:
        return await self._keeper.events(await self._stream.read())

    def close(self) -> None:
        self._stream.close()

    def error_event(self, error: RotatorError) -> bytes:
        return self._keeper.failure(self._stream.error_event(error))
