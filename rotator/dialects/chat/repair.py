"""Mending relayed chat replies: Gemini's loose tool calls, and a whole reply where a stream was asked for."""

from rotator.dialects import sse
from rotator.dialects.chat.read_request import thought_signature
from rotator.dialects.fields import as_dict, as_text, dicts_in
from rotator.dialects.form import Json
from rotator.dialects.opaque import OpaqueState, join_id
from rotator.dialects.writing import new_id


def _mend_call(call: Json, issuer: str) -> Json:
    """Most clients echo only a call's standard fields, so its signature travels in its id."""
    signature = thought_signature(call)
    carried = [OpaqueState("gemini", signature, issuer, "call")] if signature else []
    return {"type": "function", **call, "id": join_id(as_text(call.get("id")) or new_id("call_"), carried)}


def repair_reply(reply: Json, issuer: str) -> Json:
    for choice in dicts_in(reply.get("choices")):
        if calls := dicts_in(as_dict(choice.get("message")).get("tool_calls")):
            choice["message"]["tool_calls"] = [_mend_call(call, issuer) for call in calls]
            if choice.get("finish_reason") == "stop":
                choice["finish_reason"] = "tool_calls"
    return reply


def as_stream(reply: Json) -> bytes:
    """A whole completion as a stream, for a server that ignores `stream`."""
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
        self._held: dict[int, list[Json]] = {}
        self._called: dict[int, int] = {}
        self._chunk: Json = {}

    def feed(self, block: bytes) -> bytes:
        return b"".join(map(self._mend, sse.events(block)))

    def _mend(self, event: bytes) -> bytes:
        chunk = sse.parse(event)
        if sse.payload(event) == b"[DONE]" and self._held:
            ends = [{"index": index, "delta": {}, "finish_reason": "stop"} for index in self._held]
            return self._mend(sse.encode(self._chunk | {"choices": ends})) + event
        if not (choices := dicts_in(chunk.get("choices"))):
            return event
        self._chunk = chunk
        for choice in choices:
            index = choice["index"] = choice["index"] if isinstance(choice.get("index"), int) else 0
            delta = choice["delta"] = as_dict(choice.get("delta"))
            if index not in self._called:
                self._called[index], delta["role"] = 0, "assistant"
            for piece in dicts_in(delta.pop("tool_calls", None)):
                _fold(self._held.setdefault(index, []), piece)
            if choice.get("finish_reason"):
                if calls := self._held.pop(index, None):
                    delta["tool_calls"] = [
                        _mend_call(call, self._issuer) | {"index": position}
                        for position, call in enumerate(calls, self._called[index])
                    ]
                    self._called[index] += len(calls)
                if self._called[index] and choice["finish_reason"] == "stop":
                    choice["finish_reason"] = "tool_calls"
        return sse.encode(chunk)


def _fold(calls: list[Json], piece: Json) -> None:
    function = as_dict(piece.get("function"))
    same = [call for call in calls if piece.get("id") and call.get("id") == piece["id"]]
    if not calls or function.get("name"):
        calls.append(piece | {"function": function | {"arguments": function.get("arguments") or ""}})
        return
    same = same or [call for call in calls if "index" in piece and call.get("index") == piece["index"]]
    call = (same or calls)[-1]
    call["function"]["arguments"] += function.get("arguments") or ""
    call.update({name: value for name, value in piece.items() if value and name not in ("function", "id")})
