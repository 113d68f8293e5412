"""Repairs relayed chat replies: Gemini's incomplete tool calls, and a whole reply to a request for a stream."""

import orjson

from rotator.dialects import sse
from rotator.dialects.chat.read_request import thought_signature
from rotator.dialects.fields import as_dict, as_text, dicts_in
from rotator.dialects.form import Json
from rotator.dialects.opaque import OpaqueState, join_id
from rotator.dialects.writing import new_id


def _repaired_call(call: Json, issuer: str) -> Json:
    """Returns the call with a type and an id. Its signature goes in the id: most clients echo only standard fields."""
    signature = thought_signature(call)
    carried = [OpaqueState("gemini", signature, issuer, "call")] if signature else []
    return {"type": "function", **call, "id": join_id(as_text(call.get("id")) or new_id("call_"), carried)}


def repair_reply(reply: Json, issuer: str) -> Json:
    """Repairs the tool calls and the finish reasons of a whole completion in place, and returns it."""
    for choice in dicts_in(reply.get("choices")):
        if calls := dicts_in(as_dict(choice.get("message")).get("tool_calls")):
            choice["message"]["tool_calls"] = [_repaired_call(call, issuer) for call in calls]
            if choice.get("finish_reason") == "stop":
                choice["finish_reason"] = "tool_calls"
    return reply


def as_stream(reply: Json) -> bytes:
    """Returns a whole completion as a stream of one chunk, for a server that ignores `stream`. It changes `reply`."""
    for choice in dicts_in(reply.get("choices")):
        if "message" in choice:
            choice["delta"] = as_dict(choice.pop("message"))
            reply["object"] = "chat.completion.chunk"
            for index, call in enumerate(dicts_in(choice["delta"].get("tool_calls"))):
                call["index"] = index
    return sse.encode(reply) + sse.DONE


class ToolCallRepairer:
    """Gives a stream's tool calls their index, id and finish reason.

    Calls are held back until their choice finishes, because a signature may follow in a delta of its own.
    """

    def __init__(self, issuer: str) -> None:
        self._issuer = issuer
        self._held: dict[int, list[Json]] = {}  # the calls not yet sent, by choice index
        self._call_counts: dict[int, int] = {}  # how many calls have been sent, by choice index
        self._chunk: Json = {}  # the latest chunk, as a template for the final one if the provider omits that

    def feed(self, block: bytes) -> bytes:
        """Returns the repaired form of a block of whole events."""
        return b"".join(map(self._repair_event, sse.events(block)))

    def _repair_event(self, event: bytes) -> bytes:
        chunk = sse.parse(event)
        if sse.payload(event) == b"[DONE]" and self._held:
            ends = [{"index": index, "delta": {}, "finish_reason": "stop"} for index in self._held]
            return self._repair_event(sse.encode(self._chunk | {"choices": ends})) + event
        if not (choices := dicts_in(chunk.get("choices"))):
            return event
        self._chunk = chunk
        for choice in choices:
            index = choice["index"] = choice["index"] if isinstance(choice.get("index"), int) else 0
            delta = choice["delta"] = as_dict(choice.get("delta"))
            if index not in self._call_counts:
                self._call_counts[index], delta["role"] = 0, "assistant"
            for piece in dicts_in(delta.pop("tool_calls", None)):
                _merge_piece(self._held.setdefault(index, []), piece)
            if choice.get("finish_reason"):
                if calls := self._held.pop(index, None):
                    delta["tool_calls"] = [
                        _repaired_call(call, self._issuer) | {"index": position}
                        for position, call in enumerate(calls, self._call_counts[index])
                    ]
                    self._call_counts[index] += len(calls)
                if self._call_counts[index] and choice["finish_reason"] == "stop":
                    choice["finish_reason"] = "tool_calls"
        return sse.encode(chunk)


def _merge_piece(calls: list[Json], piece: Json) -> None:
    """Adds a streamed piece to `calls`: as a new call if it has a name, or else to the call that it continues."""
    function = as_dict(piece.get("function"))
    given = function.get("arguments") or ""
    arguments = given if isinstance(given, str) else orjson.dumps(given).decode()
    same = [call for call in calls if piece.get("id") and call.get("id") == piece["id"]]
    if not calls or function.get("name"):
        calls.append(piece | {"function": function | {"arguments": arguments}})
        return
    same = same or [call for call in calls if "index" in piece and call.get("index") == piece["index"]]
    call = (same or calls)[-1]
    call["function"]["arguments"] += arguments
    call.update({name: value for name, value in piece.items() if value and name not in ("function", "id")})
