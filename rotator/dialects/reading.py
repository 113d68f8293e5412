"""Helpers shared by the request readers. They validate a client's JSON, and each error names the field's path."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import orjson

from rotator.dialects import opaque
from rotator.dialects.form import Json, Part, Prompt, Reasoning, Setting, Text, ToolUse
from rotator.dialects.opaque import OpaqueState
from rotator.dialects.tuning import only_tunes
from rotator.errors import BadRequestError

# Default values. Such a field is omitted and not reported as dropped, since some providers refuse it with any value.
_NEUTRAL: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "parallel_tool_calls": True,
    "logprobs": False,
    "store": False,
    "background": False,
    "service_tier": "auto",
    "truncation": "disabled",
}
_MAX_LOOKED_BACK = 32  # parts; it keeps the work linear
_NUMBER = (int, float)
_SETTING_TYPES: dict[str, tuple[type, ...]] = {
    "max_tokens": (int,),
    "temperature": _NUMBER,
    "top_p": _NUMBER,
    "top_k": _NUMBER,
    "seed": (int,),
    "frequency_penalty": _NUMBER,
    "presence_penalty": _NUMBER,
    "stop": (list, str),
    "parallel_tool_calls": (bool,),
    "user": (str,),
    "prompt_cache_key": (str,),
    "verbosity": (str,),
}


class UnfitError(BadRequestError):
    """Some content of the request cannot be sent to this target. Another target may take it."""

    code = "unsupported_content"

    def __init__(self, where: str, what: str, advice: str = "") -> None:
        super().__init__(f"'{where}' cannot be sent to this model ({what}). {advice}".rstrip(), param=where)


def malformed(where: str, expected: str) -> BadRequestError:
    return BadRequestError(f"'{where}' must be {expected}.", param=where)


def undroppable(where: str, provider: str) -> UnfitError:
    """Returns the error for a field that the target's API lacks, and that is not safe to drop."""
    advice = f"To go without it, leave it out or add it to {provider.upper()}_DROP_FIELDS."
    return UnfitError(where[:128], "its API lacks the field, which may do more than tune the answer", advice)


def unknown_type(item: Json, where: str) -> UnfitError:
    return UnfitError(where, f"of type {str(item.get('type'))[:64]}, which other APIs lack")


def objects(value: Any, where: str) -> Iterator[tuple[Json, str]]:
    """Yields each object in a list, with its path. An absent list counts as empty."""
    if value is None:
        return
    if not isinstance(value, list):
        raise malformed(where, "a list")
    for index, item in enumerate(value):
        if not isinstance(item, dict):
            raise malformed(f"{where}[{index}]", "an object")
        yield item, f"{where}[{index}]"


def string(holder: Json, name: str, where: str) -> str:
    """Returns a string field, or "" if it is absent."""
    value = holder.get(name)
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    raise malformed(_place(where, name), "a string")


def required(holder: Json, name: str, where: str) -> str:
    """Returns a string field that must not be absent or empty."""
    if value := string(holder, name, where):
        return value
    raise malformed(_place(where, name), "a string that is not empty")


def strings(holder: Json, name: str, where: str) -> list[str]:
    value = holder.get(name) or []
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return value
    raise malformed(_place(where, name), "a list of strings")


def member(holder: Json, name: str, where: str) -> Json:
    """Returns an object field, or an empty object if it is absent."""
    value = holder.get(name)
    if isinstance(value, dict):
        return value
    if value is None:
        return {}
    raise malformed(_place(where, name), "an object")


def _place(where: str, name: str) -> str:
    return f"{where}.{name}" if where else name


def json_text(value: Any, where: str) -> str:
    try:
        return orjson.dumps(value).decode()
    except orjson.JSONEncodeError:
        raise malformed(where, "JSON that is nested at most 254 deep") from None


def read_settings(
    prompt: Prompt, fields: Json, names: Mapping[str, str], handled: Collection[str], where: str = ""
) -> None:
    """Copies the tuning fields in `names`, which maps each to its neutral name, into `prompt.settings`.

    Fields in `handled` are skipped. Any other goes into `prompt.dropped` if it only tunes the answer, and otherwise
    into `prompt.required`.
    """
    for name, value in fields.items():
        if name in handled or value in (None, "", [], {}):
            continue
        neutral = names.get(name)
        if value == _NEUTRAL.get(neutral or name):
            continue
        if neutral is None and only_tunes(name, value):
            prompt.dropped.append(_place(where, name))
        elif neutral is None:
            prompt.required[_place(where, name)] = value
        elif not isinstance(value, _SETTING_TYPES[neutral]):
            raise malformed(_place(where, name), f"of type {_SETTING_TYPES[neutral][-1].__name__}")
        else:
            value = [value] if neutral == "stop" and isinstance(value, str) else value
            prompt.settings[neutral] = Setting(value, _place(where, name))


def cache_marker(prompt: Prompt, holder: Json, where: str) -> Json | None:
    """Returns an object's `cache_control`, and notes on the prompt that the client has used that field."""
    if "cache_control" not in holder:
        return None
    prompt.asks_for_caching = True
    return member(holder, "cache_control", where) or None


def reasoning(text: str, found: list[OpaqueState]) -> list[Part]:
    """Returns the parts for reasoning text and the states that came with it. The text goes with the last state."""
    if not found:
        return [Reasoning(text)] if text else []
    return [*(Reasoning(opaque_state=opaque_state) for opaque_state in found[:-1]), Reasoning(text, found[-1])]


def add_call(prompt: Prompt, call: ToolUse) -> None:
    """Adds a tool call to the conversation, and restores any opaque state that its id carries."""
    call.id, carried = opaque.split_id(call.id)
    prompt.add("assistant", [call])
    restore_opaque_state(prompt, carried)


def restore_opaque_state(prompt: Prompt, carried: list[OpaqueState]) -> None:
    """Inserts the states that the latest part carried back into its turn, unless the client echoed them too.

    They go before that part and any text that directly precedes it, because reasoning comes before text.
    """
    if not carried:
        return
    parts = prompt.turns[-1].parts
    place = len(parts) - 1
    earliest = max(place - _MAX_LOOKED_BACK, 0)
    echoed = {
        (part.opaque_state.data, part.opaque_state.text)
        for part in parts[earliest:]
        if isinstance(part, Reasoning) and part.opaque_state
    }
    while place > earliest and isinstance(parts[place - 1], Text):
        place -= 1
    parts[place:place] = [
        Reasoning(opaque_state=opaque_state)
        for opaque_state in carried
        if (opaque_state.data, opaque_state.text) not in echoed
    ]


def hosted_trace(item: Json, where: str) -> Text:
    """Returns what a hosted tool did on an earlier turn, as text that any model can read."""
    return Text(f"[{json_text(_readable(item, depth=8), where)}]")


def _readable(value: Any, depth: int) -> Any:
    if depth and isinstance(value, list):
        return [_readable(item, depth - 1) for item in value]
    if depth and isinstance(value, dict):
        return {
            name: _readable(item, depth - 1)
            for name, item in value.items()
            if item is not None and not name.startswith(("encrypted_", "cache_control"))
        }
    return value
