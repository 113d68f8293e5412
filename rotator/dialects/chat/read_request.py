"""Reads a Chat Completions request into the neutral form."""

from typing import Any

from rotator.dialects import media, opaque
from rotator.dialects.fields import as_count, as_dict, as_text, dicts_in
from rotator.dialects.form import (
    HostedTool,
    Json,
    Media,
    OutputFormat,
    Part,
    Prompt,
    Text,
    Thinking,
    Tool,
    ToolChoice,
    ToolResult,
    ToolUse,
)
from rotator.dialects.opaque import OpaqueState
from rotator.dialects.reading import (
    UnfitError,
    add_call,
    cache_marker,
    json_text,
    malformed,
    member,
    objects,
    read_settings,
    reasoning,
    required,
    restore_opaque_state,
    string,
    strings,
    unknown_type,
)

_SETTINGS = {"max_completion_tokens": "max_tokens", "random_seed": "seed", "safety_identifier": "user"} | {
    name: name
    for name in (
        *("max_tokens", "temperature", "top_p", "top_k", "stop", "seed", "frequency_penalty", "presence_penalty"),
        *("parallel_tool_calls", "user", "prompt_cache_key", "verbosity"),
    )
}
_HANDLED = frozenset(
    {"model", "messages", "stream", "stream_options", "n", "modalities", "response_format", "cache_control"}
    | {"tools", "tool_choice", "web_search_options", "reasoning_effort", "reasoning", "thinking"}
)


def read_request(body: Json) -> Prompt:
    """Returns the request as a Prompt. Raises UnfitError for content that no other dialect can carry."""
    if body.get("n") not in (None, 1):
        raise UnfitError("n", "several answers at once")
    if body.get("functions"):
        raise UnfitError("functions", "the retired form of 'tools'")
    prompt = Prompt(stream=bool(body.get("stream")))
    for message, where in objects(body.get("messages"), "messages"):
        _read_message(prompt, message, where)
    for tool, where in objects(body.get("tools"), "tools"):
        _read_tool(prompt, tool, where)
    if body.get("web_search_options") is not None:
        place = member(member(body, "web_search_options", ""), "user_location", "web_search_options")
        location = member(place, "approximate", "web_search_options.user_location")
        prompt.hosted_tools.append(HostedTool("web_search", "web_search_options", location=location))
    modalities = strings(body, "modalities", "")
    if "audio" in modalities:
        raise UnfitError("modalities", "an answer in audio")
    prompt.image_output = "modalities" if "image" in modalities else ""
    prompt.tool_choice = _tool_choice(body.get("tool_choice"))
    prompt.output = read_output_format(member(body, "response_format", ""), "response_format")
    prompt.thinking = _thinking(body)
    prompt.cache = cache_marker(prompt, body, "")
    read_settings(prompt, body, _SETTINGS, _HANDLED)
    return prompt


def _read_message(prompt: Prompt, message: Json, where: str) -> None:
    role = message.get("role")
    parts = _content(prompt, message.get("content"), f"{where}.content")
    if parts and (marker := cache_marker(prompt, message, where)):
        parts[-1].cache = marker
    if message.get("name") and role != "tool" and "messages.name" not in prompt.dropped:
        prompt.dropped.append("messages.name")
    if role == "assistant":
        _read_assistant(prompt, message, parts, where)
    elif role == "tool":
        result = ToolResult(opaque.plain_id(string(message, "tool_call_id", where)), parts)
        for part in parts:
            result.cache, part.cache = part.cache or result.cache, None
        prompt.add("user", [result])
    elif role in ("system", "developer", "user"):
        prompt.add("user" if role == "user" else "system", list(parts))
    elif role == "function":
        raise UnfitError(where, "the retired form of a tool's result")
    else:
        raise malformed(f"{where}.role", "system, developer, user, assistant or tool")


def _read_assistant(prompt: Prompt, message: Json, content: list[Text | Media], where: str) -> None:
    if as_dict(message.get("audio")).get("id"):
        raise media.stored_file(f"{where}.audio")
    thoughts = as_text(message.get("reasoning_content")) or as_text(message.get("reasoning"))
    signed = [
        opaque_state for block in dicts_in(message.get("thinking_blocks")) if (opaque_state := thinking_state(block))
    ]
    parts: list[Part] = [*reasoning(thoughts, signed), *content]
    if refusal := string(message, "refusal", where):
        parts.append(Text(refusal, refusal=True))
    prompt.add("assistant", parts)
    for call, place in objects(message.get("tool_calls"), f"{where}.tool_calls"):
        add_call(prompt, _call(call, place))
        if signature := thought_signature(call):
            restore_opaque_state(prompt, [OpaqueState("gemini", signature, label="call")])


def thinking_state(block: Json, issuer: str = "") -> OpaqueState | None:
    """Returns the opaque state in an Anthropic thinking block, if any. litellm puts these in `thinking_blocks`."""
    if data := as_text(block.get("data")):
        return OpaqueState("messages", data, issuer, label="redacted")
    signature = as_text(block.get("signature"))
    return OpaqueState("messages", signature, issuer, text=as_text(block.get("thinking"))) if signature else None


def thought_signature(call: Json) -> str:
    """Returns the Gemini thought signature in a tool call's `extra_content`, or an empty string."""
    return as_text(as_dict(as_dict(call.get("extra_content")).get("google")).get("thought_signature"))


def _call(call: Json, where: str) -> ToolUse:
    call_id = string(call, "id", where)
    if call.get("type") == "custom":
        custom, where = member(call, "custom", where), f"{where}.custom"
        return ToolUse(call_id, required(custom, "name", where), string(custom, "input", where), "custom")
    function, where = member(call, "function", where), f"{where}.function"
    arguments = function.get("arguments") or "{}"
    text = arguments if isinstance(arguments, str) else json_text(arguments, where)
    return ToolUse(call_id, required(function, "name", where), text)


def _content(prompt: Prompt, content: Any, where: str) -> list[Text | Media]:
    if isinstance(content, str):
        return [Text(content)]
    parts = []
    for item, place in objects(content, where):
        if item.get("type") != "thinking":  # Mistral's reasoning parts are of no use to other providers
            parts.append(part := _part(item, place))
            part.cache = cache_marker(prompt, item, place)
    return parts


def _part(item: Json, where: str) -> Text | Media:
    match item.get("type"):
        case "text":
            return Text(string(item, "text", where))
        case "refusal":
            return Text(string(item, "refusal", where), refusal=True)
        case "image_url":
            image = media.located(_url(item, "image_url", where), "image", where)
            if isinstance(image, Media):
                image.detail = as_text(as_dict(item["image_url"]).get("detail"))
            return image
        case "video_url":
            return media.located(_url(item, "video_url", where), "video", where)
        case "audio_url":
            return media.located(_url(item, "audio_url", where), "audio", where)
        case "document_url":
            return media.located(_url(item, "document_url", where), "document", where)
        case "input_audio":
            audio, place = member(item, "input_audio", where), f"{where}.input_audio"
            mime = media.audio_mime(required(audio, "format", place))
            return media.inline(mime, required(audio, "data", place), where)
        case "file":
            file, place = member(item, "file", where), f"{where}.file"
            return media.located(string(file, "file_data", place), "document", where, string(file, "filename", place))
    raise unknown_type(item, where)


def _url(item: Json, name: str, where: str) -> str:
    if isinstance(item.get(name), str):
        return required(item, name, where)
    return required(member(item, name, where), "url", f"{where}.{name}")


def _read_tool(prompt: Prompt, tool: Json, where: str) -> None:
    match tool.get("type"):
        case "function" | None:
            function, place = member(tool, "function", where), f"{where}.function"
            read = Tool(required(function, "name", place), string(function, "description", place))
            read.schema, read.strict = member(function, "parameters", place), bool(function.get("strict"))
        case "custom":
            custom, place = member(tool, "custom", where), f"{where}.custom"
            read = Tool(required(custom, "name", place), string(custom, "description", place), kind="custom")
            read.grammar = as_text(as_dict(member(custom, "format", place).get("grammar")).get("definition"))
        case "openrouter:web_search":
            prompt.hosted_tools.append(HostedTool("web_search", where))
            return
        case _:
            raise unknown_type(tool, where)
    read.cache = cache_marker(prompt, tool, where)
    prompt.tools.append(read)


def _tool_choice(choice: Any) -> ToolChoice | None:
    match choice:
        case None:
            return None
        case "auto" | "none" | "required":
            return ToolChoice(choice)
        case "any":
            return ToolChoice("required")
        case {"allowed_tools": dict(allowed)}:
            names = [_named(tool) for tool, _ in objects(allowed.get("tools"), "tool_choice.allowed_tools.tools")]
            return ToolChoice("required" if allowed.get("mode") == "required" else "auto", names)
        case dict():
            return ToolChoice("required", [_named(choice)])
    raise malformed("tool_choice", "auto, none, required or a tool")


def _named(tool: Json) -> str:
    return required(as_dict(tool.get("function") or tool.get("custom")), "name", "tool_choice.function")


def read_output_format(fields: Json, where: str) -> OutputFormat | None:
    """Returns the JSON format that chat's `response_format` or Responses' `text.format` asks for, if any.

    Chat nests a schema's fields under `json_schema`, and Responses does not.
    """
    match fields.get("type"):
        case None | "text":
            return None
        case "json_object":
            return OutputFormat()
        case "json_schema":
            fields = member(fields, "json_schema", where) or fields
            name, description = string(fields, "name", where) or "output", string(fields, "description", where)
            return OutputFormat(member(fields, "schema", where) or None, name, description, bool(fields.get("strict")))
    raise unknown_type(fields, where)


def _thinking(body: Json) -> Thinking | None:
    """Returns the reasoning settings from OpenAI's field, or else OpenRouter's or Anthropic's: clients use all."""
    if effort := string(body, "reasoning_effort", ""):
        return Thinking("reasoning_effort", effort)
    if asked := member(body, "reasoning", ""):
        effort = "none" if asked.get("enabled") is False else string(asked, "effort", "reasoning")
        return Thinking("reasoning", effort, as_count(asked.get("max_tokens")))
    if asked := member(body, "thinking", ""):
        effort = "none" if asked.get("type") == "disabled" else ""
        return Thinking("thinking", effort, as_count(asked.get("budget_tokens")))
    return None
