"""Reads tool calls that a model has printed as text, in the forms that common chat templates teach.

A server with no parser for its model's template returns such calls as ordinary text.
"""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rotator.dialects.fields import as_dict
from rotator.dialects.form import Json

# The ways in which such a reply can begin, once white space is removed.
OPENINGS = ("<tool_call>", "<function=", "[TOOL_CALLS]", "<|python_tag|>", '{"name":', "<｜tool", "<|tool_call")  # noqa: RUF001


class PrintedCall(NamedTuple):
    """One call, before its name and arguments have been checked."""

    name: Any
    arguments: Any
    is_untyped: bool = False  # its values are all text, and the tool's schema tells what they stand for


_Body = Callable[[str, re.Match[str]], tuple[list[PrintedCall], int]]  # gives the calls and where they end
_NAME = r"([\w.-]+)"
_QWEN_ARGUMENT = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.S)
_GLM_ARGUMENT = re.compile(r"\s*<arg_key>([^<\n]+)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.S)
_SECTION = re.compile(r"\A<[|｜]tool.calls(?:_section)?.begin[|｜]>|<[|｜]tool.calls(?:_section)?.end[|｜]>\Z")  # noqa: RUF001


def _json_calls(text: str, head: re.Match[str]) -> tuple[list[PrintedCall], int]:
    """Reads `{"name": …, "arguments": …}`, or a list of them."""
    value, end = json.JSONDecoder().raw_decode(text, head.end())
    calls = []
    for call in map(as_dict, value if isinstance(value, list) else [value]):
        if call.keys() - {"id"} not in ({"name", "arguments"}, {"name", "parameters"}):
            raise ValueError("It is not a call.")
        arguments = call.get("arguments", call.get("parameters"))
        calls.append(PrintedCall(call["name"], json.loads(arguments) if isinstance(arguments, str) else arguments))
    return calls, end


def _json_arguments(text: str, head: re.Match[str]) -> tuple[list[PrintedCall], int]:
    arguments, end = json.JSONDecoder().raw_decode(text, head.end())
    return [PrintedCall(head[1], arguments)], end


def _tagged_arguments(text: str, head: re.Match[str]) -> tuple[list[PrintedCall], int]:
    arguments, end = {}, head.end()
    while found := _QWEN_ARGUMENT.match(text, end) or _GLM_ARGUMENT.match(text, end):
        arguments[found[1]], end = found[2], found.end()
    return [PrintedCall(head[1], arguments, is_untyped=True)], end


# Each form has a pattern for its head, a function that reads its body, and a pattern for its tail.
_FORMS: list[tuple[str, _Body, str]] = [
    (r"<tool_call>\s*(?=[{[])", _json_calls, r"(?:</tool_call>|\Z)"),  # Hermes, Qwen; the tail may be the stop token
    (rf"(?:<tool_call>\s*)?<function={_NAME}>\s*(?=\{{)", _json_arguments, r"</function>(?:\s*</tool_call>)?"),  # Llama
    (rf"(?:<tool_call>\s*)?<function={_NAME}>", _tagged_arguments, r"</function>(?:\s*</tool_call>)?"),  # Qwen Coder
    (rf"<tool_call>\s*{_NAME}", _tagged_arguments, r"</tool_call>"),  # GLM
    (rf"\[TOOL_CALLS\]\s*{_NAME}(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?\s*", _json_arguments, ""),  # Mistral
    (r"\[TOOL_CALLS\]\s*", _json_calls, ""),  # Mistral, earlier
    (r"(?:<\|python_tag\|>\s*)?(?=\{)", _json_calls, ";?"),  # Llama
    (rf"<｜tool▁call▁begin｜>{_NAME}<｜tool▁sep｜>\s*", _json_arguments, "<｜tool▁call▁end｜>"),  # noqa: RUF001  DeepSeek
    (
        rf"<\|tool_call_begin\|>\s*functions\.{_NAME}:\d+\s*<\|tool_call_argument_begin\|>\s*",  # Kimi
        _json_arguments,
        r"<\|tool_call_end\|>",
    ),
]
_COMPILED = [(re.compile(rf"\s*{head}"), body, re.compile(rf"\s*{tail}")) for head, body, tail in _FORMS]


def printed_calls(text: str, schemas: Mapping[str, Json]) -> list[tuple[str, str]]:
    """Returns each call's name and arguments, if the text is nothing but calls to the tools that `schemas` names."""
    text, position, calls = _SECTION.sub("", text.strip()).strip(), 0, []
    try:
        while position < len(text):
            more, position = _read_form(text, position)
            calls += more
        return [(call.name, _arguments_of(call, schemas[call.name])) for call in calls]
    except (ValueError, LookupError, TypeError, RecursionError):
        return []


def _read_form(text: str, position: int) -> tuple[list[PrintedCall], int]:
    for head, read_body, tail in _COMPILED:
        if found := head.match(text, position):
            calls, end = read_body(text, found)
            if closing := tail.match(text, end):
                return calls, closing.end()
    raise ValueError("It is in no known form.")


def _arguments_of(call: PrintedCall, schema: Json) -> str:
    if not isinstance(arguments := call.arguments, dict):
        raise TypeError("The arguments are not an object.")
    if call.is_untyped:
        declared = as_dict(schema.get("properties"))
        arguments = {name: _typed(text, as_dict(declared.get(name))) for name, text in arguments.items()}
    return json.dumps(arguments, allow_nan=False)


def _typed(text: str, schema: Json) -> Any:
    """Returns the text itself where the schema allows a string, and otherwise the JSON value that it spells."""
    kinds = str([one.get("type") for one in (schema, *map(as_dict, schema.get("anyOf") or ()))]).lower()
    if schema and "string" not in kinds:
        with contextlib.suppress(ValueError):
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text
