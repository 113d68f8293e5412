"""Writes the neutral form as a Responses request. It sets `store: false`, and sends the whole history each time."""

import re

from rotator.dialects import media, schemas
from rotator.dialects.chat.write_request import write_json_schema
from rotator.dialects.fields import present
from rotator.dialects.fitting import Fitting
from rotator.dialects.form import HostedTool, Json, Media, Prompt, Reasoning, Text, Tool, ToolResult, ToolUse, Turn
from rotator.dialects.reading import UnfitError
from rotator.dialects.writing import (
    callable_tools,
    forced_tool,
    has_cache_markers,
    result_text,
    results_first,
    split_system,
)

MIN_OUTPUT_TOKENS = 16  # OpenAI refuses a lower cap, and clients test a model with a cap of 1
_USES_PHASES = re.compile(r"gpt-(5\.[3-9]|[6-9]|\d\d\b)")
_SETTINGS = {"max_tokens": "max_output_tokens"} | {
    name: name for name in ("temperature", "top_p", "parallel_tool_calls", "user", "prompt_cache_key", "verbosity")
}


def write_request(prompt: Prompt, fitting: Fitting) -> Json:
    if prompt.image_output:
        raise UnfitError(prompt.image_output, "an answer with images")
    if has_cache_markers(prompt):
        fitting.drop("cache_control")
    body: Json = fitting.settings(prompt, _SETTINGS) | {"store": False}
    if "max_output_tokens" in body:
        body["max_output_tokens"] = max(body["max_output_tokens"], MIN_OUTPUT_TOKENS)
    system, turns = split_system(prompt)
    body["input"] = [item for turn in results_first(turns) for item in _items(turn, fitting)]
    _write_tools(body, prompt, fitting)
    _write_reasoning(body, prompt, fitting)
    text = present(verbosity=body.pop("verbosity", ""))
    if prompt.output and prompt.output.schema:
        text["format"] = {"type": "json_schema", **write_json_schema(prompt.output, prompt.output.schema)}
    elif prompt.output:
        text["format"] = {"type": "json_object"}
        # OpenAI refuses JSON mode unless the input contains the word "JSON".
        body["input"].insert(0, {"role": "system", "content": "Answer in JSON."})
    return body | present(instructions="\n\n".join(part.text for part in system), text=text, stream=prompt.stream)


def _items(turn: Turn, fitting: Fitting) -> list[Json]:
    items: list[Json] = []
    for part in turn.parts:
        match part:
            case ToolUse():
                call = {"call_id": part.id, "name": part.name, "arguments": part.arguments}
                items.append({"type": "function_call", **call})
            case ToolResult():
                items.append({"type": "function_call_output", "call_id": part.call_id, "output": _output(part)})
            case Reasoning():
                items += _reasoning(part, fitting)
            case Text() if turn.role == "assistant":
                items += [{"type": "message", "role": "assistant", "content": part.text}] if part.text else []
            case Media() if turn.role == "assistant":
                raise media.unfit(part)
            case Text() | Media() if items:
                items[-1]["content"].append(_input(part))
            case Text() | Media():
                items.append({"type": "message", "role": turn.role, "content": [_input(part)]})
    while items and items[-1]["type"] == "reasoning":  # OpenAI rejects reasoning that no item follows
        items.pop()
    if turn.role == "assistant" and _USES_PHASES.search(fitting.model):
        _mark_phases(items)
    return items


def _mark_phases(items: list[Json]) -> None:
    """Labels each message of a turn as the final answer or as commentary, by its position.

    The phase has to be inferred, because no other dialect has a field for it.
    """
    for item in items:
        if item["type"] == "message":
            item["phase"] = "final_answer" if item is items[-1] else "commentary"


def _output(result: ToolResult) -> str | list[Json]:
    text, files = result_text(result), result.media
    if not files:
        return text
    attached = [_input(file) for file in files]
    return [_input(Text(text)), *attached] if text else attached


def _input(part: Text | Media) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if part.kind == "image":
        return {"type": "input_image", "image_url": media.address_of(part), "detail": part.detail or "auto"}
    if part.kind == "audio" and part.data:
        return {"type": "input_audio", "audio_url": media.address_of(part)}
    if part.kind != "document":
        raise media.unfit(part)
    if part.url:
        return {"type": "input_file", "file_url": part.url}
    return {"type": "input_file", "filename": media.file_name(part), "file_data": media.address_of(part)}


def _reasoning(part: Reasoning, fitting: Fitting) -> list[Json]:
    opaque_state = part.opaque_state
    if not opaque_state or not opaque_state.holds_state or not fitting.owns(opaque_state, "responses"):
        return []
    summary = [{"type": "summary_text", "text": part.text}] if part.text and not opaque_state.text else []
    content = [{"type": "reasoning_text", "text": opaque_state.text}] if opaque_state.text else []
    state = present(id=opaque_state.label, encrypted_content=opaque_state.data, content=content)
    return [{"type": "reasoning", "summary": summary, **state}]


def _write_tools(body: Json, prompt: Prompt, fitting: Fitting) -> None:
    tools = [_tool(tool, fitting) for tool in callable_tools(prompt)]
    hosted = fitting.hosted_tools(prompt, lambda tool: tool.kind != "web_fetch" and not tool.blocked_domains)
    tools += map(_hosted_tool, hosted)
    if not tools:
        body.pop("parallel_tool_calls", None)
        return
    body["tools"] = tools
    if name := forced_tool(prompt):
        body["tool_choice"] = {"type": "function", "name": name}
    elif prompt.tool_choice:
        body["tool_choice"] = prompt.tool_choice.mode


def _tool(tool: Tool, fitting: Fitting) -> Json:
    """Returns a function tool. `strict` is always set: it defaults to true, making optional parameters required."""
    schema = schemas.parameters(tool.schema)
    function = {"name": tool.name, **present(description=tool.description), "parameters": schema}
    return {"type": "function", **function, "strict": tool.strict and fitting.strict(schema)}


def _hosted_tool(tool: HostedTool) -> Json:
    if tool.kind == "code_execution":
        return {"type": "code_interpreter", "container": {"type": "auto"}}
    location = tool.location and {**tool.location, "type": "approximate"}
    filters = present(allowed_domains=tool.allowed_domains)
    return {"type": "web_search", **present(filters=filters, user_location=location)}


def _write_reasoning(body: Json, prompt: Prompt, fitting: Fitting) -> None:
    thinking = fitting.thinking(prompt)
    if thinking:
        effort = fitting.effort(thinking)
        summary = "auto" if thinking.shown and thinking.effort != "none" else ""
        body |= present(reasoning=present(effort=effort, summary=summary))
    if fitting.facts.reasons is not False:
        body["include"] = ["reasoning.encrypted_content"]
