"""Applying a provider's profile to what is sent to it, and mending what it sends back."""

import base64
import contextlib
import itertools
import secrets
from typing import Any

from rotator.dialects import sse
from rotator.dialects.fields import as_dict, dicts_in
from rotator.providers.profiles import Profile

Json = dict[str, Any]

# A gateway behind us might obey these, and send a key somewhere else.
DESTINATION_FIELDS = frozenset(
    {"api_base", "base_url", "api_key", "api_version", "user_config", "client_id", "client_secret", "extra_headers"}
    | {"vertex_ai_credentials", "vertex_credentials", "custom_llm_provider", "aws_bedrock_runtime_endpoint"}
)
# Gemini needs its thought signatures back, and most clients echo only a tool call's standard
# fields. So the signature travels in the call's id, and no replica has to remember it.
SIGNATURE_MARK = "__sig__"
_LITELLM_MARK = "__thought__"
_NO_SIGNATURE = "skip_thought_signature_validator"


def adapt(body: Json, profile: Profile, model: str) -> Json:
    """A copy of the request as this provider wants it. Unknown fields stay."""
    adapted = {**body, "model": model}
    for dropped in (DESTINATION_FIELDS, profile.drop_fields):
        if not dropped.isdisjoint(adapted):
            adapted = {name: value for name, value in adapted.items() if name not in dropped}
    for old, new in profile.rename_fields.items():
        if old in adapted:
            adapted[new] = adapted.pop(old)
    messages = adapted.get("messages")
    if isinstance(messages, list) and len(messages) > 1:
        adapted["messages"] = [
            _adapt_turn(turn, profile) if isinstance(turn, dict) and turn.get("role") != "user" else turn
            for turn in messages
        ]
    return adapted


def _adapt_turn(turn: Json, profile: Profile) -> Json:
    if profile.drop_message_fields:
        turn = {name: value for name, value in turn.items() if name not in profile.drop_message_fields}
    if isinstance(turn.get("tool_call_id"), str):
        return turn | {"tool_call_id": _split_id(turn["tool_call_id"])[0]}
    if not (calls := dicts_in(turn.get("tool_calls"))):
        return turn
    adapted = []
    for position, call in enumerate(calls):
        signature = None
        if isinstance(call.get("id"), str):
            plain, signature = _split_id(call["id"])
            call = call | {"id": plain}
        if not profile.loose_tool_calls:
            call = {name: value for name, value in call.items() if name != "extra_content" or not signature}
        elif not _signature(call) and (signature or position == 0):
            call = call | {"extra_content": {"google": {"thought_signature": signature or _NO_SIGNATURE}}}
        adapted.append(call)
    return {**profile.tool_turn_defaults, **turn, "tool_calls": adapted}


def plain_chat(body: Json) -> Json:
    """A chat request that litellm made from another dialect, without what strict servers refuse."""
    body.pop("web_search_options", None)  # Codex always offers a search that only OpenAI's own route can run
    turns = dicts_in(body.get("messages"))
    for call in (call for turn in turns for call in dicts_in(turn.get("tool_calls"))):
        call.pop("index", None)
    # Many chat templates take one system message only.
    opening = list(itertools.takewhile(lambda turn: turn.get("role") == "system", turns))
    if len(opening) > 1:
        parts = (part for turn in opening for part in dicts_in(turn.get("content")) or [{"text": turn.get("content")}])
        text = "\n\n".join(part["text"] for part in parts if isinstance(part.get("text"), str))
        body["messages"] = [{"role": "system", "content": text}, *turns[len(opening) :]]
    return body


def _split_id(call_id: str) -> tuple[str, str | None]:
    plain, mark, packed = call_id.partition(SIGNATURE_MARK)
    if mark:
        with contextlib.suppress(ValueError):
            return plain, base64.urlsafe_b64decode(packed + "==").decode()
    plain, _, signature = call_id.partition(_LITELLM_MARK)
    return plain, signature or None


def _signature(call: Json) -> Any:
    return as_dict(as_dict(call.get("extra_content")).get("google")).get("thought_signature")


def _mend_call(call: Json) -> Json:
    call_id = call.get("id") or f"call_{secrets.token_hex(8)}"
    if isinstance(signature := _signature(call), str):
        call_id = f"{call_id}{SIGNATURE_MARK}{base64.urlsafe_b64encode(signature.encode()).decode().rstrip('=')}"
    return {"type": "function", **call, "id": call_id}


def mend_reply(reply: Json) -> Json:
    for choice in dicts_in(reply.get("choices")):
        if calls := dicts_in(as_dict(choice.get("message")).get("tool_calls")):
            choice["message"]["tool_calls"] = [_mend_call(call) for call in calls]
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


class ToolCallMender:
    """Gives a stream's tool calls their index, id and finish reason.

    Calls are held back until their choice finishes, because a signature may follow in a delta of its own.
    """

    def __init__(self) -> None:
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
                        _mend_call(c) | {"index": i} for i, c in enumerate(calls, self._called[index])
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
