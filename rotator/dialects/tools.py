"""Converts custom tools, namespaces and unusual names to plain functions in requests, and back again in replies."""

import hashlib
import re
from dataclasses import replace

import orjson

from rotator.dialects.events import ArgumentsDelta, CallStart, Event
from rotator.dialects.form import Part, Prompt, Tool, ToolChoice, ToolUse, Turn
from rotator.dialects.writing import arguments_object

MAX_NAME_LENGTH = 64
_PLAIN_NAME = re.compile(rf"[A-Za-z_][A-Za-z0-9_-]{{0,{MAX_NAME_LENGTH - 1}}}")
_TEXT_INPUT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
    "additionalProperties": False,
}


def function_name(name: str, namespace: str = "") -> str:
    """Returns a name for the tool that every provider accepts. It is the same on every turn."""
    if namespace and namespace != name:
        name = f"{namespace.removesuffix('__')}__{name}"
    if _PLAIN_NAME.fullmatch(name):
        return name
    digest = hashlib.blake2b(name.encode(errors="replace"), digest_size=4).hexdigest()
    readable = re.sub(r"[^A-Za-z0-9_-]", "_", name)[-(MAX_NAME_LENGTH - len(digest) - 2) :]
    return f"_{readable}_{digest}"


def as_functions(prompt: Prompt) -> tuple[Prompt, dict[str, Tool]]:
    """Returns the prompt with only plain functions, and the original of each changed tool by its new name."""
    functions: dict[str, Tool] = {}  # a tool that is declared twice keeps its later form
    changed: dict[str, Tool] = {}
    for tool in prompt.tools:
        name = function_name(tool.name, tool.namespace)
        if name == tool.name and tool.kind == "function" and not tool.namespace:
            functions[name] = tool
        else:
            functions[name], changed[name] = _function(tool, name), tool
    choice = prompt.tool_choice
    if choice and choice.names:
        renamed = {tool.name: name for name, tool in changed.items() if tool.name not in functions}
        choice = ToolChoice(choice.mode, [renamed.get(name, name) for name in choice.names])
    turns = [
        Turn(turn.role, [_plain_call(part, functions) for part in turn.parts]) if turn.role == "assistant" else turn
        for turn in prompt.turns
    ]
    return replace(prompt, tools=list(functions.values()), tool_choice=choice, turns=turns), changed


def _function(tool: Tool, name: str) -> Tool:
    if tool.kind != "custom":
        return replace(tool, name=name, kind="function", namespace="")
    description = f'{tool.description}\n\nPut the raw input in the "input" argument.'.lstrip()
    if tool.grammar:
        description += f" It must follow this grammar:\n{tool.grammar}"
    return Tool(name, description, _TEXT_INPUT, cache=tool.cache)


def _plain_call(part: Part, functions: dict[str, Tool]) -> Part:
    if not isinstance(part, ToolUse) or (part.name in functions and part.kind == "function" and not part.namespace):
        return part
    arguments = orjson.dumps({"input": part.arguments}).decode() if part.kind == "custom" else part.arguments
    return ToolUse(part.id, function_name(part.name, part.namespace), arguments, cache=part.cache)


class CallRestorer:
    """Turns a reply's function calls back into calls of the client's tools.

    A custom tool's text arrives inside JSON, so it is held until its call ends.
    """

    def __init__(self, changed: dict[str, Tool]) -> None:
        self._changed = changed
        self._held: list[str] | None = None

    def restore(self, events: list[Event]) -> list[Event]:
        restored: list[Event] = []
        for event in events:
            if self._held is not None:
                if isinstance(event, ArgumentsDelta):
                    self._held.append(event.text)
                    continue
                restored.append(ArgumentsDelta(_text_input("".join(self._held))))
                self._held = None
            if isinstance(event, CallStart) and (tool := self._changed.get(event.name)):
                event = CallStart(event.id, tool.name, tool.kind, tool.namespace)
                self._held = [] if tool.kind == "custom" else None
            restored.append(event)
        return restored


def _text_input(arguments: str) -> str:
    """Returns a custom tool's text from a function's arguments.

    Models sometimes give the one argument another name, or send the text without JSON around it.
    """
    values = list(arguments_object(arguments).values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
