"""Assembles the chunks of a stream into the completion that an unstreamed call would have returned."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

from rotator.dialects.form import Json
from rotator.errors import StreamError

# String fields that arrive in pieces. Any other (role, id, name, finish reason) is set once, because hosts repeat it.
_APPENDED = {"content", "text", "refusal", "arguments", "input", "transcript", "data"}
_APPENDED |= {"reasoning", "reasoning_content", "thinking", "summary"}
# List items that continue the item before them. Others, such as encrypted reasoning, arrive whole.
_CONTINUED = ("text", "thinking", "reasoning.text", "reasoning.summary")


class _Pieces(list[str]):
    """The pieces of a string that is still arriving. Joining them once, at the end, keeps the work linear."""


def assemble_stream(chunks: Iterable[Mapping[str, Any] | object], *, done: bool = False) -> dict[str, Any]:
    """Return the completion that chat or legacy chunks (dicts or SDK objects) add up to.

    Raises StreamError if the stream is empty, reports an error, or leaves a choice without a finish
    reason. Pass `done=True` if it ended with `[DONE]`: a missing finish reason then stays None.
    """
    whole: Json = {}
    choices: dict[int, _Choice] = {}
    for item in chunks:
        chunk: Any = item.model_dump() if hasattr(item, "model_dump") else item
        try:
            _add_envelope(whole, chunk)
            for piece in chunk.get("choices") or ():
                choices.setdefault(int(piece.get("index") or 0), _Choice()).add(piece)
        except (AttributeError, TypeError, ValueError) as error:
            raise StreamError("The stream holds a malformed chunk.") from error
    if not choices or not (done or all(choice.fields.get("finish_reason") for choice in choices.values())):
        raise StreamError("The stream ended before the reply was complete.")
    chat = any(choice.message is not None for choice in choices.values())
    return deepcopy(whole) | {
        "object": "chat.completion" if chat else "text_completion",
        "choices": [choices[index].result(chat) | {"index": index} for index in sorted(choices)],
    }


def _add_envelope(whole: Json, chunk: Mapping[str, Any]) -> None:
    """Copies a chunk's top-level fields into `whole`. Raises StreamError if the chunk reports an error."""
    groq = chunk.get("x_groq") or {}
    if error := chunk.get("error") or groq.get("error"):
        detail = error.get("message", error) if isinstance(error, Mapping) else error
        raise StreamError("The stream reported an error.", detail=str(detail))
    for key, value in {**chunk, "usage": chunk.get("usage") or groq.get("usage")}.items():
        # Usage and citations are running totals, so the last wins. Azure's first id is empty.
        latest = isinstance(value, Mapping | list)
        if value and key not in ("choices", "obfuscation") and (latest or key not in whole):
            whole[key] = value


class _Choice:
    """Accumulates the chunks of one choice."""

    def __init__(self) -> None:
        self.fields: Json = {}
        self.message: Json | None = None
        self.calls: list[Json] = []
        self.open: dict[int | str, Json] = {}  # tool calls by index and by id

    def add(self, piece: Mapping[str, Any]) -> None:
        if piece.get("finish_reason") == "error":
            raise StreamError("The stream reported an error.")
        _merge(self.fields, {**piece, "delta": None})
        if (delta := piece.get("delta")) is not None:
            self.message = _merge(self.message or {}, {**delta, "tool_calls": None})
            for part in delta.get("tool_calls") or ():
                _merge(self._call_for(part), {**part, "index": None})

    def _call_for(self, part: Mapping[str, Any]) -> Json:
        """Returns the tool call that a fragment belongs to, and starts a new one if there is none."""
        index, id_ = part.get("index"), part.get("id")
        if index is not None:
            call = self.open.get(int(index))
            if call and id_ and _name(part) and call.get("id", id_) != id_:
                call = None  # some hosts number every call 0
        elif id_:
            call = self.open.get(id_)
        else:  # only a name starts a call; arguments and a lone signature belong to the last one
            call = self.calls[-1] if self.calls and not _name(part) else None
        if call is None:
            call = {"index": len(self.calls) if index is None else int(index)}
            self.calls.append(call)
        self.open[call["index"]] = self.open[id_ or ""] = call
        return call

    def result(self, chat: bool) -> Json:
        choice: Json = {"finish_reason": None, "logprobs": None} | _joined(self.fields)
        if not chat:
            return {"text": ""} | choice
        message = {"role": "assistant", "content": None} | _joined(self.message or {})
        for call in sorted(self.calls, key=lambda call: call["index"]):
            del call["index"]
            message.setdefault("tool_calls", []).append({"type": "function"} | _joined(call))
        if self.calls or message.get("refusal"):
            message["content"] = message["content"] or None
        return choice | {"message": message}


def _name(call: Mapping[str, Any]) -> Any:
    return (call.get("function") or {}).get("name")


def _merge(into: Json, delta: Mapping[str, Any]) -> Json:
    """Add `delta` to `into`, which shares no mutable value with it afterwards."""
    for key, value in delta.items():
        held = into.get(key)
        if isinstance(value, Mapping):
            _merge(into.setdefault(key, {}), value)
        elif isinstance(value, list):
            if isinstance(held, _Pieces):  # Mistral's content switches between strings and parts
                into[key] = [{"type": "text", "text": held}] if any(held) else []
            _extend(into.setdefault(key, []), value)
        elif isinstance(value, str) and key in _APPENDED:
            if type(held) is list:
                _extend(held, [{"type": "text", "text": value}] if value else [])
            else:
                into.setdefault(key, _Pieces()).append(value)
        elif value is not None and not held:
            into[key] = value
    return into


def _extend(items: list[Any], more: list[Any]) -> None:
    for item in more:
        if not isinstance(item, Mapping) or item.get("type") not in _CONTINUED:
            items.append(deepcopy(item))
            continue
        last = items[-1] if items else {}
        # A signed block is never extended, because the provider checks the signature against exactly that text.
        if last.get("signature") or any(last.get(key) != item.get(key) for key in ("type", "index")):
            items.append({})
        _merge(items[-1], item)


def _joined(value: Any) -> Any:
    if isinstance(value, _Pieces):
        return "".join(value)
    if isinstance(value, dict):
        return {key: _joined(item) for key, item in value.items()}
    return [_joined(item) for item in value] if isinstance(value, list) else value
