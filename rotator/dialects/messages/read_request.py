"""Reads a Messages request into the neutral form."""

from typing import Any

from rotator.dialects import media, opaque
from rotator.dialects.fields import as_count, as_dict, as_text, dicts_in
from rotator.dialects.form import (
    HostedTool,
    Json,
    Media,
    OutputFormat,
    Prompt,
    Role,
    Setting,
    Text,
    Thinking,
    Tool,
    ToolChoice,
    ToolResult,
    ToolUse,
)
from rotator.dialects.messages.defined_tools import defined_tool
from rotator.dialects.reading import (
    UnfitError,
    add_call,
    cache_marker,
    hosted_trace,
    json_text,
    malformed,
    member,
    objects,
    read_settings,
    reasoning,
    required,
    string,
    strings,
    unknown_type,
)
from rotator.dialects.tuning import only_tunes

MAX_USER_LENGTH = 64  # OpenAI's limit on `user`; Claude Code's ids exceed it, and are dropped
_BILLING_HEADER = "x-anthropic-billing-header:"
_SETTINGS = {"stop_sequences": "stop"} | {name: name for name in ("max_tokens", "temperature", "top_p", "top_k")}
_HANDLED = frozenset(
    {"model", "messages", "system", "stream", "tools", "tool_choice", "thinking", "cache_control", "metadata"}
    | {"output_config", "output_format"}
)
_ANTHROPIC_ONLY = {
    "container": "a container at Anthropic",
    "mcp_servers": "servers for Anthropic to call",
    "thread": "a conversation that is stored with Anthropic",
    "resumption": "an unfinished turn that is stored with Anthropic",
    "compaction": "a summary for Anthropic to make",
    "inference_geo": "a choice among Anthropic's regions",
}


def needs_anthropic(body: Json) -> list[str]:
    """Returns the names of the request's fields that only Anthropic can honour."""
    return [name for name in _ANTHROPIC_ONLY if body.get(name) and not only_tunes(name, body[name])]


def without_billing_header(system: Any) -> Any:
    """Returns the system prompt without Claude Code's billing line, which changes each turn and defeats caching."""
    if isinstance(system, str):
        return system.partition("\n")[2].lstrip() if system.startswith(_BILLING_HEADER) else system
    if isinstance(system, list) and system and as_text(as_dict(system[0]).get("text")).startswith(_BILLING_HEADER):
        rest = without_billing_header(system[0]["text"])
        return [system[0] | {"text": rest}, *system[1:]] if rest else system[1:]
    return system


def read_request(body: Json) -> Prompt:
    """Returns the request as a Prompt. Raises UnfitError for content that no other dialect can carry."""
    if names := needs_anthropic(body):
        raise UnfitError(names[0], _ANTHROPIC_ONLY[names[0]])
    prompt = Prompt(stream=bool(body.get("stream")), asks_for_caching=True)
    _read_content(prompt, "system", without_billing_header(body.get("system")), "system")
    for message, where in objects(body.get("messages"), "messages"):
        role = message.get("role")
        if role not in ("user", "assistant", "system"):
            raise malformed(f"{where}.role", "user, assistant or system")
        _read_content(prompt, role, message.get("content"), f"{where}.content")
    for tool, where in objects(body.get("tools"), "tools"):
        _read_tool(prompt, tool, where)
    _read_tool_choice(prompt, member(body, "tool_choice", ""))
    _read_output_config(prompt, body)
    prompt.cache = cache_marker(prompt, body, "")
    read_settings(prompt, body, _SETTINGS, _HANDLED)
    if user := string(member(body, "metadata", ""), "user_id", "metadata"):
        if len(user) <= MAX_USER_LENGTH:
            prompt.settings["user"] = Setting(user, "metadata.user_id")
        else:
            prompt.dropped.append("metadata.user_id")
    return prompt


def _read_content(prompt: Prompt, role: Role, content: Any, where: str) -> None:
    if isinstance(content, str):
        prompt.add(role, [Text(content)])
        return
    for block, place in objects(content, where):
        match string(block, "type", place):
            case "tool_use":
                arguments = json_text(member(block, "input", place), place)
                call = ToolUse(string(block, "id", place), required(block, "name", place), arguments)
                call.cache = cache_marker(prompt, block, place)
                add_call(prompt, call)
            case "tool_result":
                prompt.add("user", [_result(prompt, block, place)])
            case "thinking":
                text = string(block, "thinking", place)
                found = opaque.read(string(block, "signature", place), "messages", text=text)
                prompt.add("assistant", reasoning(text, found))
            case "redacted_thinking":
                found = opaque.read(string(block, "data", place), "messages", label="redacted")
                prompt.add("assistant", reasoning("", found))
            case "tool_search_tool_result" | "fallback":
                pass  # Anthropic's own bookkeeping: other targets are given every tool from the start
            case "server_tool_use" if as_text(block.get("name")).startswith("tool_search"):
                pass
            case kind if kind.endswith(("_tool_use", "_tool_result")):
                prompt.add(role, [hosted_trace(block, place)])
            case _:
                prompt.add(role, list(_parts(prompt, block, place)))


def _result(prompt: Prompt, block: Json, where: str) -> ToolResult:
    call_id, content = opaque.plain_id(string(block, "tool_use_id", where)), block.get("content")
    result = ToolResult(call_id, [], bool(block.get("is_error")), cache_marker(prompt, block, where))
    if isinstance(content, str):
        result.parts.append(Text(content))
    else:
        for item, place in objects(content, f"{where}.content"):
            result.parts += _parts(prompt, item, place)
    return result


def _parts(prompt: Prompt, block: Json, where: str) -> list[Text | Media]:
    parts: list[Text | Media]
    match block.get("type"):
        case "text":
            parts = [Text(string(block, "text", where))]
        case "image" | "document":
            parts = _source(block, where)
        case "search_result":
            passages = [as_text(item.get("text")) for item in dicts_in(block.get("content"))]
            parts = [Text("\n".join([string(block, "title", where), string(block, "source", where), *passages]))]
        case "tool_reference":
            parts = [Text(f"The tool {string(block, 'tool_name', where)} is now available.")]
        case "tool_addition":
            parts = [Text(f"The tool {_added_tool(prompt, block, where)} is now available.")]
        case "tool_removal":
            parts = [Text(f"The tool {string(member(block, 'tool', where), 'name', where)} is no longer available.")]
        case "compaction":
            for change, place in objects(block.get("tool_changes"), f"{where}.tool_changes"):
                _added_tool(prompt, change, place)
            parts = [Text(string(block, "content", where))]
        case _:
            raise unknown_type(block, where)
    if parts:
        parts[-1].cache = cache_marker(prompt, block, where)
    return parts


def _added_tool(prompt: Prompt, block: Json, where: str) -> str:
    """Returns the name of a tool added in mid-conversation. If the block defines it, it joins `prompt.tools`."""
    tool, place = member(block, "tool", where), f"{where}.tool"
    if definition := member(tool, "definition", place):
        _read_tool(prompt, definition, f"{place}.definition")
    return string(definition or tool, "name", place)


def _source(block: Json, where: str) -> list[Text | Media]:
    source, place = member(block, "source", where), f"{where}.source"
    title, context = string(block, "title", where), string(block, "context", where)
    parts: list[Text | Media] = [Text(context)] if context else []
    match source.get("type"):
        case "base64":
            mime, data = required(source, "media_type", place), required(source, "data", place)
            parts.append(media.inline(mime, data, where, title))
        case "url":
            parts.append(media.located(required(source, "url", place), block["type"], where, title))
        case "text":
            parts.append(media.document_text(string(source, "data", place), title))
        case "content" if isinstance(source.get("content"), str):
            parts.append(media.document_text(source["content"], title))
        case "content" if block["type"] == "document":
            parts += [Text(title)] if title else []
            for item, inner in objects(source.get("content"), f"{place}.content"):
                parts += _source(item, inner) if item.get("type") == "image" else [Text(required(item, "text", inner))]
        case _:
            raise media.stored_file(where)
    return parts


def _read_tool(prompt: Prompt, tool: Json, where: str) -> None:
    kind = string(tool, "type", where)
    if kind in ("", "custom"):
        name, schema = required(tool, "name", where), member(tool, "input_schema", where)
        read = Tool(name, string(tool, "description", where), schema, bool(tool.get("strict")))
        read.cache = cache_marker(prompt, tool, where)
        prompt.tools.append(read)
    elif kind.startswith("tool_search_tool"):
        prompt.dropped.append(f"{where}.tool_search")  # deferred tools are all offered at once
    elif kind.startswith(("web_search", "web_fetch")):
        hosted = HostedTool("web_search" if kind.startswith("web_search") else "web_fetch", where)
        hosted.allowed_domains = strings(tool, "allowed_domains", where)
        hosted.blocked_domains = strings(tool, "blocked_domains", where)
        hosted.location = member(tool, "user_location", where)
        prompt.hosted_tools.append(hosted)
    elif kind.startswith("code_execution"):
        prompt.hosted_tools.append(HostedTool("code_execution", where))
    elif defined := defined_tool(kind, string(tool, "name", where)):
        prompt.tools.append(defined)
    else:
        raise unknown_type(tool, where)


def _read_tool_choice(prompt: Prompt, choice: Json) -> None:
    match choice.get("type"):
        case None:
            return
        case "auto" | "none" as mode:
            prompt.tool_choice = ToolChoice(mode)
        case "any":
            prompt.tool_choice = ToolChoice("required")
        case "tool":
            name = required(choice, "name", "tool_choice")
            is_hosted = any(tool.kind == name for tool in prompt.hosted_tools)
            prompt.tool_choice = ToolChoice("required", [] if is_hosted else [name])
        case _:
            raise malformed("tool_choice.type", "auto, any, tool or none")
    if choice.get("disable_parallel_tool_use"):
        prompt.settings["parallel_tool_calls"] = Setting(False, "tool_choice.disable_parallel_tool_use")


def _read_output_config(prompt: Prompt, body: Json) -> None:
    config, thinking = member(body, "output_config", ""), member(body, "thinking", "")
    if output_format := member(config, "format", "output_config") or member(body, "output_format", ""):
        prompt.output = OutputFormat(member(output_format, "schema", "output_config.format") or None)
    effort = string(config, "effort", "output_config")
    if thinking.get("type") in ("disabled", "between_tools"):
        prompt.thinking = Thinking("thinking", "none")
    elif thinking:
        budget, shown = as_count(thinking.get("budget_tokens")), thinking.get("display") != "omitted"
        prompt.thinking = Thinking("thinking", effort, budget, shown)
        prompt.echoes_reasoning = True
    elif effort:
        prompt.thinking = Thinking("output_config.effort", effort, shown=False)
    read_settings(prompt, config, {}, ("format", "effort"), "output_config")
