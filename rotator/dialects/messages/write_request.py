"""Writes the neutral form as a Messages request."""

from rotator.dialects import effort, media, schemas
from rotator.dialects.fields import present
from rotator.dialects.fitting import Fitting
from rotator.dialects.form import (
    HostedTool,
    Json,
    Media,
    OutputFormat,
    Part,
    Prompt,
    Reasoning,
    Text,
    Thinking,
    Tool,
    ToolResult,
    ToolUse,
)
from rotator.dialects.opaque import OpaqueState
from rotator.dialects.reading import UnfitError
from rotator.dialects.writing import (
    alternate,
    arguments_object,
    callable_tools,
    forced_tool,
    json_instruction,
    split_system,
)

DEFAULT_MAX_TOKENS = 8192  # the field is required; this is for a model whose own cap is not known
_SETTINGS = {"stop": "stop_sequences"} | {
    name: name for name in ("max_tokens", "temperature", "top_p", "top_k", "user", "parallel_tool_calls")
}
_HOSTED_TYPES = {
    "web_search": "web_search_20250305",
    "web_fetch": "web_fetch_20250910",
    "code_execution": "code_execution_20250825",
}
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_CACHE = {"type": "ephemeral"}


def write_request(prompt: Prompt, fitting: Fitting) -> Json:
    if prompt.image_output:
        raise UnfitError(prompt.image_output, "an answer with images")
    body = fitting.settings(prompt, _SETTINGS)
    instructions, turns = split_system(prompt)
    system = _blocks(list(instructions), fitting)
    body["messages"] = messages = _messages([(turn.role, _blocks(turn.parts, fitting)) for turn in alternate(turns)])
    _write_tools(body, prompt, fitting)
    if prompt.output:
        system += _write_output(body, prompt.output, fitting)
    body.setdefault("max_tokens", fitting.facts.output or DEFAULT_MAX_TOKENS)
    if "temperature" in body:
        body["temperature"] = min(body["temperature"], 1)  # Anthropic's range ends at 1, and the others' at 2
    if thinking := fitting.thinking(prompt):
        _write_thinking(body, thinking, fitting)
    if "user" in body:
        body["metadata"] = {"user_id": body.pop("user")}
    if fitting.prompt_caching and not prompt.asks_for_caching:
        _mark_for_caching(system, body.get("tools", []), messages)
    return body | present(system=system, cache_control=prompt.cache, stream=prompt.stream)


def _messages(turns: list[tuple[str, list[Json]]]) -> list[Json]:
    """Returns the turns as messages that Anthropic accepts.

    It rejects an empty turn, a first turn that is not the user's, and a final assistant turn that ends in whitespace.
    """
    messages: list[Json] = []
    for role, blocks in turns:
        if all(block["type"] in ("thinking", "redacted_thinking") for block in blocks):
            continue
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        else:
            messages.append({"role": role, "content": blocks})
    if not messages or messages[0]["role"] != "user":
        messages.insert(0, {"role": "user", "content": [{"type": "text", "text": "."}]})
    last = messages[-1]["content"][-1]
    if messages[-1]["role"] == "assistant" and last["type"] == "text":
        last["text"] = last["text"].rstrip()
    return messages


def _blocks(parts: list[Part], fitting: Fitting) -> list[Json]:
    blocks = []
    for part in parts:
        block: Json
        match part:
            case Text():
                if not part.text or part.text.isspace():
                    continue
                block = {"type": "text", "text": part.text}
            case ToolUse():
                arguments = arguments_object(part.arguments)
                block = {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments}
            case ToolResult():
                block = {"type": "tool_result", "tool_use_id": part.call_id}
                block |= present(content=_blocks(list(part.parts), fitting), is_error=part.is_error)
            case Media():
                block = _media(part)
                fitting.drop_detail(part)
            case Reasoning():
                if part.opaque_state and part.opaque_state.holds_state and fitting.owns(part.opaque_state, "messages"):
                    blocks.append(thinking_block(part.opaque_state))
                continue
        if part.cache:
            block["cache_control"] = part.cache
        blocks.append(block)
    return blocks


def thinking_block(opaque_state: OpaqueState) -> Json:
    """Returns the thinking or redacted thinking block that the state was read from."""
    if opaque_state.label == "redacted":
        return {"type": "redacted_thinking", "data": opaque_state.data}
    return {"type": "thinking", "thinking": opaque_state.text, "signature": opaque_state.data}


def _media(part: Media) -> Json:
    mime = "image/jpeg" if part.mime == "image/jpg" else part.mime
    taken = {"image": _IMAGE_TYPES, "document": (media.PDF,)}.get(part.kind)
    if not taken or (mime and mime not in taken):
        raise media.unfit(part)
    if part.url:
        source = {"type": "url", "url": part.url}
    else:
        source = {"type": "base64", "media_type": mime, "data": media.standard_base64(part)}
    return {"type": part.kind, "source": source} | present(title=part.kind == "document" and part.name)


def _write_tools(body: Json, prompt: Prompt, fitting: Fitting) -> None:
    one_at_a_time = body.pop("parallel_tool_calls", True) is False
    tools = [_tool(tool, fitting) for tool in callable_tools(prompt)]
    tools += map(_hosted_tool, fitting.hosted_tools(prompt, lambda tool: True))
    if not tools:
        return
    body["tools"] = tools
    mode = prompt.tool_choice.mode if prompt.tool_choice else "auto"
    choice: Json = {"type": "any" if mode == "required" else mode}
    if name := forced_tool(prompt):
        choice = {"type": "tool", "name": name}
    if one_at_a_time and mode != "none":
        choice["disable_parallel_tool_use"] = True
    if prompt.tool_choice or one_at_a_time:
        body["tool_choice"] = choice


def _tool(tool: Tool, fitting: Fitting) -> Json:
    if tool.strict:
        # Anthropic caps the number and the size of strict tools, and refuses a request that exceeds the cap.
        fitting.drop("tools.strict")
    described = present(description=tool.description, cache_control=tool.cache)
    return {"name": tool.name, "input_schema": schemas.parameters(tool.schema), **described}


def _hosted_tool(tool: HostedTool) -> Json:
    location = tool.location and {**tool.location, "type": "approximate"}
    limits = present(allowed_domains=tool.allowed_domains, blocked_domains=tool.blocked_domains, user_location=location)
    return {"type": _HOSTED_TYPES[tool.kind], "name": tool.kind, **limits}


def _write_output(body: Json, output: OutputFormat, fitting: Fitting) -> list[Json]:
    """Sets the output schema on `body`. If Anthropic cannot enforce it, returns a system instruction instead."""
    if output.schema and fitting.facts.output_schema and (schema := schemas.for_anthropic(output.schema)):
        body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        return []
    return [{"type": "text", "text": json_instruction(output.schema)}]


def _write_thinking(body: Json, thinking: Thinking, fitting: Fitting) -> None:
    """Sets `thinking` in the form that the model takes. `fit` later resolves any conflict with other fields."""
    if thinking.effort == "none":
        if fitting.facts.always_thinks and not fitting.facts.between_tools:
            fitting.drop(thinking.where)
        elif fitting.facts.adaptive_thinking:
            body["thinking"] = {"type": "disabled"}
    elif fitting.facts.adaptive_thinking:
        body["thinking"] = {"type": "adaptive"} | present(display=thinking.shown and "summarized")
        if level := fitting.effort(thinking):
            body.setdefault("output_config", {})["effort"] = level
    else:
        body["thinking"] = {"type": "enabled", "budget_tokens": max(effort.budget(thinking), effort.MIN_BUDGET)}


def _mark_for_caching(system: list[Json], tools: list[Json], messages: list[Json]) -> None:
    """Puts cache markers on what the next turn will repeat: the instructions, and the conversation so far.

    The previous user turn is marked too, as Anthropic looks back only 20 blocks for a match. Writing to the cache costs
    extra, so a lone question with no tools is left unmarked.
    """
    marked = (system or tools)[-1:]
    if tools or len(messages) > 1:
        marked += [message["content"][-1] for message in messages if message["role"] == "user"][-2:]
    for block in marked:
        block["cache_control"] = _CACHE
