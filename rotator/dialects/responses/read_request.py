"""Reads a Responses request into the neutral form."""

from typing import Any

from rotator.dialects import media, opaque
from rotator.dialects.chat.read_request import read_output_format
from rotator.dialects.fields import as_text, dicts_in
from rotator.dialects.form import (
    HostedTool,
    Json,
    Media,
    Prompt,
    Role,
    Text,
    Thinking,
    Tool,
    ToolChoice,
    ToolResult,
    ToolUse,
)
from rotator.dialects.reading import (
    UnfitError,
    add_call,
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
from rotator.dialects.state import is_reference

TOOL_SEARCH = "tool_search"
NEEDS_STORAGE = ("previous_response_id", "conversation", "prompt")
_SETTINGS = {"max_output_tokens": "max_tokens", "safety_identifier": "user"} | {
    name: name
    for name in (
        *("temperature", "top_p", "frequency_penalty", "presence_penalty"),
        *("parallel_tool_calls", "user", "prompt_cache_key"),
    )
}
_HANDLED = frozenset(
    {"model", "input", "instructions", "stream", "stream_options", "tools", "tool_choice", "text", "reasoning"}
    | {"include", *NEEDS_STORAGE}
)
_ENCRYPTED = "gAAAA"  # the prefix of content that OpenAI has encrypted
_ROLES: dict[str, Role] = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system"}
_HOSTED_STEPS = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_call", "mcp_list_tools")


def refuse_stored_state(body: Json) -> None:
    """Raises UnfitError if the request refers to anything that its provider would have to have stored."""
    for name in NEEDS_STORAGE:
        if body.get(name):
            raise UnfitError(name, "it needs a provider that stores responses", "Send the whole history.")
    for position, item in enumerate(dicts_in(body.get("input"))):
        if item.get("id") and is_reference(item):
            raise UnfitError(f"input[{position}]", "an item_reference to a stored item", "Send the whole history.")


def read_request(body: Json) -> Prompt:
    """Returns the request as a Prompt. Raises UnfitError for content that no other dialect can carry."""
    refuse_stored_state(body)
    prompt = Prompt(stream=bool(body.get("stream")))
    if instructions := string(body, "instructions", ""):
        prompt.add("system", [Text(instructions)])
    for tool, where in objects(body.get("tools"), "tools"):
        _read_tool(prompt, tool, where)
    if isinstance(body.get("input"), str):
        prompt.add("user", [Text(body["input"])])
    else:
        for item, where in objects(body.get("input"), "input"):
            _read_item(prompt, item, where)
    if not prompt.turns:
        raise malformed("input", "a string or a list that is not empty")
    prompt.tool_choice = _tool_choice(body.get("tool_choice"))
    _mark_optional_search(prompt)
    text = member(body, "text", "")
    prompt.output = read_output_format(member(text, "format", "text"), "text.format")
    read_settings(prompt, text, {"verbosity": "verbosity"}, ("format",), "text")
    if asked := member(body, "reasoning", ""):
        shown = bool(asked.get("summary") or asked.get("generate_summary"))
        prompt.thinking = Thinking("reasoning", string(asked, "effort", "reasoning"), shown=shown)
    prompt.echoes_reasoning = "reasoning.encrypted_content" in strings(body, "include", "")
    read_settings(prompt, body, _SETTINGS, _HANDLED)
    return prompt


def _read_item(prompt: Prompt, item: Json, where: str) -> None:
    match item.get("type") or "message":
        case "message":
            if not (role := _ROLES.get(string(item, "role", where))):
                raise malformed(f"{where}.role", "user, assistant, system or developer")
            prompt.add(role, list(_content(item.get("content"), f"{where}.content")))
        case "agent_message":
            prompt.add("user", [*_agent_message(item, where)])
        case "function_call":
            add_call(prompt, _call(item, string(item, "arguments", where) or "{}", where))
        case "custom_tool_call":
            call = _call(item, string(item, "input", where), where)
            call.kind = "custom"
            add_call(prompt, call)
        case "function_call_output" | "custom_tool_call_output":
            parts = _content(item.get("output"), f"{where}.output")
            prompt.add("user", [ToolResult(opaque.plain_id(string(item, "call_id", where)), parts)])
        case "reasoning":
            pieces = dicts_in(item.get("summary")) or dicts_in(item.get("content"))
            text = "\n\n".join(as_text(piece.get("text")) for piece in pieces)
            found = opaque.read(string(item, "encrypted_content", where), "responses", label=as_text(item.get("id")))
            prompt.add("assistant", reasoning(text, found))
        case "tool_search_call":
            if item.get("execution") == "client":
                arguments = json_text(item.get("arguments") or {}, where)
                add_call(prompt, ToolUse(string(item, "call_id", where), TOOL_SEARCH, arguments, "search"))
        case "tool_search_output" | "additional_tools":
            _read_found_tools(prompt, item, where)
        case kind if kind in _HOSTED_STEPS:
            prompt.add("assistant", [hosted_trace(item, where)])
        case _:
            raise unknown_type(item, where)


def is_mislabelled_as_encrypted(part: Json) -> bool:
    """Returns whether a part of an agent's message is labelled `encrypted_content` but holds plain text.

    Codex passes on as `encrypted_content` whatever the sending model wrote, and only OpenAI encrypts that.
    """
    return part.get("type") == "encrypted_content" and not as_text(part.get("encrypted_content")).startswith(_ENCRYPTED)


def _agent_message(item: Json, where: str) -> list[Text | Media]:
    """Returns the parts of a message from one Codex agent to another, after a line that names the sender."""
    parts: list[Text | Media] = [Text(f"A message from the agent {string(item, 'author', where)}:")]
    for part, place in objects(item.get("content"), f"{where}.content"):
        if part.get("type") == "encrypted_content" and not is_mislabelled_as_encrypted(part):
            raise UnfitError(place, "an agent's message that only OpenAI can read")
        parts.append(
            Text(string(part, "encrypted_content", place)) if is_mislabelled_as_encrypted(part) else _part(part, place)
        )
    return parts


def _call(item: Json, arguments: str, where: str) -> ToolUse:
    name, namespace = required(item, "name", where), string(item, "namespace", where)
    return ToolUse(string(item, "call_id", where), name, arguments, namespace=namespace)


def _read_found_tools(prompt: Prompt, item: Json, where: str) -> None:
    """Adds tools that appear in mid-conversation to `prompt.tools`, so that they are offered from the start."""
    known = len(prompt.tools)
    for tool, place in objects(item.get("tools"), f"{where}.tools"):
        _read_tool(prompt, tool, place)
    if item.get("execution") == "client":
        names = ", ".join(tool.name for tool in prompt.tools[known:]) or "none"
        call_id = opaque.plain_id(string(item, "call_id", where))
        prompt.add("user", [ToolResult(call_id, [Text(f"Tools now available: {names}.")])])


def _content(content: Any, where: str) -> list[Text | Media]:
    if isinstance(content, str):
        return [Text(content)]
    return [_part(item, place) for item, place in objects(content, where)]


def _part(item: Json, where: str) -> Text | Media:
    match item.get("type"):
        case "input_text" | "output_text" | "text":
            return Text(string(item, "text", where))
        case "refusal":
            return Text(string(item, "refusal", where), refusal=True)
        case "input_image":
            image = media.located(string(item, "image_url", where), "image", where)
            if isinstance(image, Media):
                image.detail = string(item, "detail", where)
            return image
        case "input_file":
            address = string(item, "file_data", where) or string(item, "file_url", where)
            return media.located(address, "document", where, string(item, "filename", where))
        case "input_audio" if item.get("audio_url") or item.get("file_id"):
            return media.located(string(item, "audio_url", where), "audio", where)
        case "input_audio":  # OpenRouter's form
            audio = member(item, "input_audio", where) or item
            mime = media.audio_mime(required(audio, "format", where))
            return media.inline(mime, required(audio, "data", where), where)
    raise unknown_type(item, where)


def _read_tool(prompt: Prompt, tool: Json, where: str, namespace: str = "") -> None:
    description = string(tool, "description", where)
    match string(tool, "type", where):
        case "function":
            name, schema = required(tool, "name", where), member(tool, "parameters", where)
            prompt.tools.append(Tool(name, description, schema, bool(tool.get("strict")), namespace=namespace))
        case "custom":
            name, grammar = required(tool, "name", where), as_text(member(tool, "format", where).get("definition"))
            prompt.tools.append(Tool(name, description, kind="custom", namespace=namespace, grammar=grammar))
        case "namespace" if not namespace:
            for inner, place in objects(tool.get("tools"), f"{where}.tools"):
                _read_tool(prompt, inner, place, required(tool, "name", where))
        case "tool_search" if tool.get("execution") == "client":
            prompt.tools.append(Tool(TOOL_SEARCH, description, member(tool, "parameters", where), kind="search"))
        case "tool_search":
            prompt.dropped.append(f"{where}.tool_search")  # deferred tools are all offered at once
        case kind if kind.startswith("web_search"):
            _read_web_search(prompt, tool, where)
        case "code_interpreter":
            container = tool.get("container")
            if isinstance(container, str) or member(tool, "container", where).get("file_ids"):
                raise media.stored_file(f"{where}.container")
            prompt.hosted_tools.append(HostedTool("code_execution", where))
        case _:
            raise unknown_type(tool, where)


def _read_web_search(prompt: Prompt, tool: Json, where: str) -> None:
    search = HostedTool("web_search", where, cached_only=tool.get("external_web_access") is False)
    search.allowed_domains = strings(member(tool, "filters", where), "allowed_domains", f"{where}.filters")
    search.location = member(tool, "user_location", where)
    prompt.hosted_tools.append(search)


def _mark_optional_search(prompt: Prompt) -> None:
    """Marks web search as optional if the client also has tools of its own, and does not require a tool call.

    Codex offers search on every turn, whatever the task. If search is the only tool, the task depends on it.
    """
    if not prompt.hosted_tools or (prompt.tool_choice and prompt.tool_choice.mode == "required"):
        return
    has_own_tools = bool(prompt.tools) or any(isinstance(part, ToolUse) for t in prompt.turns for part in t.parts)
    for tool in prompt.hosted_tools:
        tool.optional = has_own_tools and tool.kind == "web_search"


def _tool_choice(choice: Any) -> ToolChoice | None:
    match choice:
        case None:
            return None
        case "auto" | "none" | "required":
            return ToolChoice(choice)
        case {"type": "allowed_tools"}:
            names = [as_text(tool.get("name")) for tool, _ in objects(choice.get("tools"), "tool_choice.tools")]
            return ToolChoice("required" if choice.get("mode") == "required" else "auto", list(filter(None, names)))
        case {"type": "function" | "custom"}:
            return ToolChoice("required", [required(choice, "name", "tool_choice")])
        case {"type": str()}:
            return ToolChoice("required")
    raise malformed("tool_choice", "auto, none, required or a tool")
