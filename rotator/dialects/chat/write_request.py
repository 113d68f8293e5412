"""Writes the neutral form as a Chat Completions request."""

from typing import Any

import orjson

from rotator.dialects import media, schemas
from rotator.dialects.chat.turns import with_instruction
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
    Tool,
    ToolResult,
    ToolUse,
)
from rotator.dialects.messages.write_request import thinking_block
from rotator.dialects.opaque import OpaqueState, join_id
from rotator.dialects.writing import (
    callable_tools,
    forced_tool,
    has_cache_markers,
    result_text,
    results_first,
    split_system,
)

_SETTINGS = {
    name: name
    for name in (
        *("max_tokens", "temperature", "top_p", "stop", "seed", "frequency_penalty", "presence_penalty"),
        *("parallel_tool_calls", "user", "prompt_cache_key", "verbosity"),
    )
}
_REASONING_FIELDS = ("reasoning_content", "reasoning")


def write_request(prompt: Prompt, fitting: Fitting) -> Json:
    searches = fitting.hosted_tools(prompt, lambda tool: fitting.rules.chat.web_search and _is_plain_search(tool))
    if has_cache_markers(prompt) and not fitting.rules.chat.cache_markers:
        fitting.drop("cache_control")
    body: Json = {"messages": _messages(prompt, fitting), **fitting.settings(prompt, _SETTINGS)}
    if tools := callable_tools(prompt):
        body["tools"] = [_tool(tool, fitting) for tool in tools]
        if name := forced_tool(prompt):
            body["tool_choice"] = {"type": "function", "function": {"name": name}}
        elif prompt.tool_choice:
            body["tool_choice"] = prompt.tool_choice.mode
    else:
        body.pop("parallel_tool_calls", None)
    for search in searches:
        place = {name: value for name, value in (search.location or {}).items() if name != "type"}
        body["web_search_options"] = present(user_location=place and {"type": "approximate", "approximate": place})
    if prompt.output:
        body["response_format"] = _response_format(prompt.output)
        if not prompt.output.schema:
            # OpenAI and Groq refuse JSON mode unless a message contains the word "JSON".
            body["messages"] = with_instruction(body["messages"], "Answer in JSON.")
    if (thinking := fitting.thinking(prompt)) and (effort := fitting.effort(thinking)):
        body["reasoning_effort"] = effort
    if prompt.image_output:
        body["modalities"] = ["image", "text"]
    if prompt.stream:
        body["stream"] = True
    return body


def _is_plain_search(tool: HostedTool) -> bool:
    """Returns whether `web_search_options` can express the tool. It always searches, and has no domain filter."""
    return tool.kind == "web_search" and not (tool.optional or tool.allowed_domains or tool.blocked_domains)


def _messages(prompt: Prompt, fitting: Fitting) -> list[Json]:
    system, turns = split_system(prompt)
    # The opening instructions become one system message, since many chat templates accept only one.
    messages = [{"role": "system", "content": _content(list(system), fitting)}] if system else []
    for turn in results_first(turns):
        if turn.role == "assistant":
            messages += _assistant(turn.parts, fitting)
        elif isinstance(turn.parts[0], ToolResult):
            messages += _results(turn.parts, fitting)
        else:
            role = turn.role if fitting.rules.chat.late_system else "user"
            messages.append({"role": role, "content": _content(turn.parts, fitting)})
    return messages


def _content(parts: list[Part], fitting: Fitting) -> str | list[Json]:
    """Returns a message's `content`, as a string where possible, since text-only servers reject a list of parts."""
    marks = fitting.rules.chat.cache_markers
    texts = [part.text for part in parts if isinstance(part, Text) and not (marks and part.cache)]
    if len(texts) == len(parts):
        return "\n\n".join(texts)
    items = []
    for part in parts:
        if isinstance(part, Text | Media):
            item = {"type": "text", "text": part.text} if isinstance(part, Text) else _media(part, fitting)
            items.append(item | {"cache_control": part.cache} if marks and part.cache else item)
    return items


def _media(part: Media, fitting: Fitting) -> Json:
    rules = fitting.rules.chat
    if part.kind not in rules.media:
        raise media.unfit(part)
    match part.kind:
        case "image":
            detail = part.detail if part.detail in ("low", "high") else ""
            return {"type": "image_url", "image_url": present(url=media.address_of(part), detail=detail)}
        case "video":
            return {"type": "video_url", "video_url": {"url": media.address_of(part)}}
        case "audio" if part.data:
            audio = {"data": media.standard_base64(part), "format": media.audio_format(part)}
            return {"type": "input_audio", "input_audio": audio}
        case "document" if part.data or rules.fetches_documents:
            return {"type": "file", "file": {"filename": media.file_name(part), "file_data": media.address_of(part)}}
    raise media.unfit(part)


def _results(parts: list[Part], fitting: Fitting) -> list[Json]:
    """Returns a tool message for each result. Those hold only text, so images and files follow in a user message."""
    messages: list[Json] = []
    attached: list[Part] = []
    for result in parts:
        if isinstance(result, ToolResult):
            text = result_text(result)
            if files := result.media:
                attached += [Text(f"Attached to the result of tool call {result.call_id}:"), *files]
                text = text or "The result is attached to the next message."
            content = _content([Text(text, result.cache)], fitting) if result.cache else text
            messages.append({"role": "tool", "tool_call_id": result.call_id, "content": content})
    if attached:
        messages.append({"role": "user", "content": _content(attached, fitting)})
    return messages


def _assistant(parts: list[Part], fitting: Fitting) -> list[Json]:
    message: Json = {"role": "assistant"}
    texts, calls = [], []
    signature: list[OpaqueState] = []
    for part in parts:
        if isinstance(part, Text):
            texts.append(part.text)
        elif isinstance(part, ToolUse):
            function = {"name": part.name, "arguments": part.arguments}
            # `fit` later moves the signature from the id to the field in which this provider wants it.
            calls.append({"id": join_id(part.id, signature), "type": "function", "function": function})
            signature = []
        elif isinstance(part, Reasoning):
            _add_reasoning(message, part, fitting)
            if part.opaque_state and part.opaque_state.dialect == "gemini" and part.opaque_state.label == "call":
                signature = [part.opaque_state]
        elif isinstance(part, Media):
            raise media.unfit(part)
    text = "\n\n".join(filter(None, texts))
    if not text and not calls:
        return []
    return [message | {"content": text or None} | present(tool_calls=calls)]


def _add_reasoning(message: Json, part: Reasoning, fitting: Fitting) -> None:
    """Adds reasoning to a message, in the provider's field for it, or else in the field that it first came in."""
    field, opaque_state = fitting.rules.chat.reasoning_field, part.opaque_state
    if opaque_state and fitting.owns(opaque_state, "chat"):
        if opaque_state.label == "reasoning_details":
            message.setdefault("reasoning_details", []).extend(_details(opaque_state))
            return
        field = field or (opaque_state.label if opaque_state.label in _REASONING_FIELDS else "")
    elif opaque_state and opaque_state.issuer and fitting.owns(opaque_state, "messages"):
        message.setdefault("thinking_blocks", []).append(thinking_block(opaque_state))
        return
    if field and part.text:
        message[field] = message.get(field, "") + part.text


def _details(opaque_state: OpaqueState) -> list[Any]:
    try:
        details = orjson.loads(opaque_state.data)
    except orjson.JSONDecodeError:
        return []
    return details if isinstance(details, list) else []


def _tool(tool: Tool, fitting: Fitting) -> Json:
    schema = schemas.parameters(tool.schema)
    strict = tool.strict and fitting.strict(schema)
    described = present(description=tool.description, strict=strict)
    return {"type": "function", "function": {"name": tool.name, **described, "parameters": schema}}


def _response_format(output: OutputFormat) -> Json:
    if not output.schema:
        return {"type": "json_object"}
    return {"type": "json_schema", "json_schema": write_json_schema(output, output.schema)}


def write_json_schema(output: OutputFormat, schema: Json) -> Json:
    """Returns the fields of a `json_schema` format. Strict mode is kept only if the schema qualifies for it."""
    strict = output.strict and schemas.is_strict(schema)
    return {"name": output.name, **present(description=output.description), "schema": schema, "strict": strict}
