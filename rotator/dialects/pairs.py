"""Repairs a history in which a tool call has no result, or a result has no call.

Clients leave such histories when they are interrupted or trim old turns, and a strict server then refuses every later
turn. An unanswered call gets a placeholder result, and a result with no call becomes text from the user.
"""

from typing import Any

import orjson

from rotator.dialects.fields import as_dict, as_text, dicts_in
from rotator.dialects.form import Json
from rotator.dialects.writing import arguments_object

NO_RESULT = "This call gave no result."


def valid_arguments(arguments: Any) -> Any:
    """Returns a past call's arguments as the text of a JSON object, wrapping them if they are not one.

    A server that renders the arguments into its template refuses any that were cut short.
    """
    if not isinstance(arguments, str):
        return arguments
    parsed = arguments_object(arguments)
    return arguments if arguments.strip() and "invalid_json" not in parsed else orjson.dumps(parsed).decode()


def paired_chat(messages: list[Any]) -> list[Any]:
    """Returns the repaired messages of a chat request."""
    paired: list[Any] = []
    waiting: list[Any] = []  # the ids of the latest calls that have no result yet
    strays: list[Any] = []  # results that answer none of those calls; they go after the real ones, as the user's text
    for message in messages:
        fields = as_dict(message)
        if fields.get("role") != "tool":
            paired += [*map(_missing_result, waiting), *strays]
            waiting, strays = [call.get("id") for call in dicts_in(fields.get("tool_calls"))], []
        elif fields.get("tool_call_id") in waiting:
            waiting.remove(fields["tool_call_id"])
        else:
            strays.append({"role": "user", "content": _as_text(fields.get("content"))})
            continue
        paired.append(message)
    return [*paired, *map(_missing_result, waiting), *strays] if strays else paired


def _missing_result(call_id: Any) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": NO_RESULT}


def paired_messages(messages: list[Any]) -> list[Any]:
    """Returns the repaired messages of a request to Anthropic's Messages API."""
    paired: list[Any] = []
    waiting: list[Any] = []
    for message in messages:
        role, content = as_dict(message).get("role"), as_dict(message).get("content")
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else dicts_in(content)
        results = [block for block in blocks if block.get("type") == "tool_result"]
        answered = [block.get("tool_use_id") for block in results]
        missing = [
            {"type": "tool_result", "tool_use_id": one, "content": NO_RESULT} for one in waiting if one not in answered
        ]
        if role == "user" and (missing or any(one not in waiting for one in answered)):
            kept = [block for block in results if block.get("tool_use_id") in waiting]
            rest = [_stray_block(block) if block in results else block for block in blocks if block not in kept]
            message = message | {"content": [*kept, *missing, *rest]}
        elif missing:
            paired.append({"role": "user", "content": missing})
        paired.append(message)
        waiting = [block.get("id") for block in blocks if block.get("type") == "tool_use"]
    return paired


def paired_items(items: list[Any]) -> list[Any]:
    """Returns the repaired input of a Responses request, in which a result may come anywhere after its call."""
    calls, results = (
        {as_text(item.get("call_id")) for item in dicts_in(items) if item.get("type") == kind}
        for kind in ("function_call", "function_call_output")
    )
    paired = []
    for item in items:
        kind, call_id = as_dict(item).get("type"), as_text(as_dict(item).get("call_id"))
        is_stray = kind == "function_call_output" and call_id not in calls
        paired.append({"role": "user", "content": _as_text(item.get("output"))} if is_stray else item)
        if kind == "function_call" and call_id not in results:
            paired.append({"type": "function_call_output", "call_id": call_id, "output": NO_RESULT})
    return paired


def _stray_block(result: Json) -> Json:
    return {"type": "text", "text": _as_text(result.get("content"))}


def _as_text(result: Any) -> str:
    text = result if isinstance(result, str) else orjson.dumps(result).decode()
    return f"The result of an earlier tool call: {text}"
