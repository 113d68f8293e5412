"""Puts chat messages in the order that the strictest templates need: one system message, then alternating roles."""

from typing import Any

from rotator.dialects.fields import as_dict, dicts_in, present
from rotator.dialects.form import Json


def alternating(messages: list[Any], *, has_system_role: bool) -> list[Any]:
    """Returns the messages with consecutive ones of the same role joined.

    A system message becomes a user message unless it opens the conversation and the model has a system role. If the
    assistant would speak first, a placeholder user message is inserted.
    """
    ordered: list[Any] = []
    for message in messages:
        role, previous = as_dict(message).get("role"), as_dict(ordered[-1]).get("role") if ordered else None
        if role in ("system", "developer"):
            role = "system" if has_system_role and previous in (None, "system") else "user"
            message = message | {"role": role}
        if role == "assistant" and previous in (None, "system"):
            ordered.append({"role": "user", "content": "."})
        if role == previous and role in ("system", "user", "assistant"):
            ordered[-1] = _joined(ordered[-1], message)
        else:
            ordered.append(message)
    return ordered


def with_instruction(messages: list[Any], text: str) -> list[Any]:
    """Returns the messages with `text` appended to the opening system message, which is added if there is none."""
    instruction = {"role": "system", "content": text}
    if messages and as_dict(messages[0]).get("role") in ("system", "developer"):
        return [_joined(messages[0], instruction), *messages[1:]]
    return [instruction, *messages]


def _joined(first: Json, second: Json) -> Json:
    contents = [message["content"] for message in (first, second) if message.get("content")]
    is_text = all(isinstance(content, str) for content in contents)
    joined = "\n\n".join(contents) if is_text else [part for content in contents for part in _parts(content)]
    calls = [*dicts_in(first.get("tool_calls")), *dicts_in(second.get("tool_calls"))]
    return second | first | {"content": joined} | present(tool_calls=calls)


def _parts(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else dicts_in(content)
