"""Helpers shared by the writers of requests and replies."""

import secrets
from dataclasses import dataclass

import orjson

from rotator.dialects.form import Json, Part, Prompt, Text, Tool, ToolResult, Turn


@dataclass(slots=True)
class Recipient:
    """The client that a reply is written for."""

    request: Json  # as the client sent it
    prompt: Prompt
    model: str  # the name to give if the provider gives none
    now: int


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def arguments_object(arguments: str) -> Json:
    """Parses a tool call's arguments, for the dialects in which they are an object.

    Text that is not a JSON object is kept under `invalid_json`, so that the tool can reject it.
    """
    try:
        value = orjson.loads(arguments.strip() or "{}")
    except orjson.JSONDecodeError:
        value = None
    return value if isinstance(value, dict) else {"invalid_json": arguments}


def result_text(result: ToolResult) -> str:
    """Returns a tool result's text, with a prefix if it is an error, for the dialects that have no error flag."""
    return f"Error: {result.text}" if result.is_error else result.text


def json_instruction(schema: object) -> str:
    """Returns the words that ask for JSON, for a model that cannot be held to a schema."""
    instruction = "Answer with one JSON object and nothing else: no other words, and no code fence."
    return f"{instruction} It must fit this JSON schema: {orjson.dumps(schema).decode()}" if schema else instruction


def call_instruction(name: str) -> str:
    """Returns the words that ask for a tool call, for a model that cannot be forced to make one."""
    return f"Answer by calling the tool {name}." if name else "Answer by calling one of the tools."


def split_system(prompt: Prompt) -> tuple[list[Text], list[Turn]]:
    """Returns the system text that opens a conversation, and the other turns. System media becomes a user turn."""
    if not prompt.turns or prompt.turns[0].role != "system":
        return [], prompt.turns
    opening, *rest = prompt.turns
    if media := [part for part in opening.parts if not isinstance(part, Text)]:
        rest.insert(0, Turn("user", list(media)))
    return [part for part in opening.parts if isinstance(part, Text) and part.text], rest


def alternate(turns: list[Turn]) -> list[Turn]:
    """Returns alternating user and assistant turns, with tool results directly after their calls.

    System turns are merged into the user's.
    """
    merged: list[Turn] = []
    for turn in turns:
        if turn.role == "assistant":
            merged.append(turn)
        elif merged and merged[-1].role == "user":
            merged[-1].parts += turn.parts
        else:
            merged.append(Turn("user", list(turn.parts)))
    for turn in merged:
        if turn.role == "user" and len(turn.parts) > 1:
            turn.parts.sort(key=_is_not_result)
    return merged


def results_first(turns: list[Turn]) -> list[Turn]:
    """Returns the turns with tool results moved directly after their calls. Unlike `alternate`, it keeps roles."""
    ordered: list[Turn] = []
    results = Turn("user", [])
    for turn in turns:
        if turn.role == "assistant":
            results = Turn("user", [])
            ordered += [turn, results]
            continue
        if not ordered:
            ordered.append(results)
        results.parts += [part for part in turn.parts if isinstance(part, ToolResult)]
        ordered.append(Turn(turn.role, [part for part in turn.parts if not isinstance(part, ToolResult)]))
    return [turn for turn in ordered if turn.parts]


def _is_not_result(part: Part) -> bool:
    return not isinstance(part, ToolResult)


def callable_tools(prompt: Prompt) -> list[Tool]:
    """Returns the tools to offer in a dialect that can force one tool, but cannot list several as allowed.

    If the client allows only some tools, the others are left out.
    """
    choice = prompt.tool_choice
    if not choice or not choice.names or forced_tool(prompt):
        return prompt.tools
    allowed = set(choice.names)
    return [tool for tool in prompt.tools if tool.name in allowed]


def forced_tool(prompt: Prompt) -> str:
    """Returns the name of the one tool that the model must call, or "" if there is none."""
    choice = prompt.tool_choice
    return choice.names[0] if choice and choice.mode == "required" and len(choice.names) == 1 else ""


def has_cache_markers(prompt: Prompt) -> bool:
    parts = (part for turn in reversed(prompt.turns) for part in turn.parts)
    return prompt.asks_for_caching and any(getattr(item, "cache", None) for item in (prompt, *prompt.tools, *parts))
