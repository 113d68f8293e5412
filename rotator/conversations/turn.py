"""Defines one stored response: what its request added to the conversation, and the answer."""

from typing import NamedTuple

from rotator.dialects.fields import as_text, dicts_in
from rotator.dialects.form import Json
from rotator.dialects.responses import ids

MAX_EARLIER = 32  # ids in `StoredTurn.earlier`


class StoredTurn(NamedTuple):
    """One turn of a conversation. It refers to earlier turns only by id, so storage grows linearly with length."""

    response: Json  # as its caller got it
    input: list[Json]
    model: str  # as its caller named it
    earlier: list[str]  # the ids of the latest turns before it, newest first, so that several can be fetched at once

    @property
    def id(self) -> str:
        return as_text(self.response.get("id"))

    @property
    def output(self) -> list[Json]:
        return dicts_in(self.response.get("output"))

    def item(self, place: int) -> Json | None:
        """Returns the item at the position that its id gives. Output items are numbered first, then input items."""
        items = [*self.output, *self.input]
        return items[place] if place < len(items) else None

    def listed_input(self) -> list[Json]:
        """Returns the input as the API lists it: each item has a type and an id, and its content is a list of parts."""
        return [self._listed(item, place) for place, item in enumerate(self.input, len(self.output))]

    def _listed(self, item: Json, place: int) -> Json:
        own_id = ids.item_id(self.id, place, "msg_", None) if ids.is_own(self.id) else f"msg_{self.id[-8:]}_{place}"
        listed = {"type": "message", "status": "completed"} | item | {"id": item.get("id") or own_id}
        if isinstance(text := item.get("content"), str):
            part = (
                {"type": "output_text", "annotations": []}
                if item.get("role") == "assistant"
                else {"type": "input_text"}
            )
            listed["content"] = [part | {"text": text}]
        return listed
