"""Writes the neutral form as a Gemini request. `model` and `stream` stay in the body until they move to the URL."""

import re

from rotator.dialects import effort, media, schemas
from rotator.dialects.fields import present
from rotator.dialects.fitting import Fitting
from rotator.dialects.form import Json, Media, Part, Prompt, Reasoning, Text, Thinking, Tool, ToolResult, ToolUse
from rotator.dialects.gemini.read_request import SETTINGS
from rotator.dialects.writing import alternate, arguments_object, callable_tools, has_cache_markers, split_system

MAX_BUDGET = 24576  # the largest thinking budget that all models with budgets accept
_SETTINGS = {neutral: name for name, neutral in SETTINGS.items()}
_HOSTED_NAMES = {"web_search": "googleSearch", "web_fetch": "urlContext", "code_execution": "codeExecution"}
_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
_DEFAULT_MIME_TYPES = {"image": "image/jpeg", "audio": "audio/mpeg", "video": "video/mp4", "document": media.PDF}
_TAKES_LEVELS = re.compile(r"gemini-([3-9]|\d\d|[a-z-]+-latest)")


def write_request(prompt: Prompt, fitting: Fitting) -> Json:
    if has_cache_markers(prompt):
        fitting.drop("cache_control")
    system, turns = split_system(prompt)
    names: dict[str, str] = {}  # function names by call id, since a result must name its function
    contents: list[Json] = []
    for turn in alternate(turns):
        role = "model" if turn.role == "assistant" else "user"
        if not (parts := _parts(turn.parts, names, fitting)):
            continue
        if contents and contents[-1]["role"] == role:
            contents[-1]["parts"] += parts
        else:
            contents.append({"role": role, "parts": parts})
    if not contents or contents[0]["role"] != "user":
        contents.insert(0, {"role": "user", "parts": [{"text": "."}]})
    return {"contents": contents} | present(
        systemInstruction=present(parts=[{"text": part.text} for part in system]),
        **_tools(prompt, fitting),
        generationConfig=_config(prompt, fitting),
        stream=prompt.stream,
    )


def _parts(parts: list[Part], names: dict[str, str], fitting: Fitting) -> list[Json]:
    written: list[Json] = []
    attached: list[Json] = []  # media from tool results; it follows them, as only newer models take it inside
    signatures: dict[str, str] = {}  # by the kind of part that each belongs on: "call" or "text"
    for part in parts:
        match part:
            case Text() if part.text:
                written.append({"text": part.text})
            case Media():
                written.append(media_part(part))
                fitting.drop_detail(part)
            case Reasoning(opaque_state=opaque_state) if opaque_state and fitting.owns(opaque_state, "gemini"):
                signatures[opaque_state.label] = opaque_state.data
            case ToolUse():
                names[part.id] = part.name
                call = {"id": part.id, "name": part.name, "args": arguments_object(part.arguments)}
                written.append({"functionCall": call} | present(thoughtSignature=signatures.pop("call", "")))
            case ToolResult():
                response = {"error" if part.is_error else "output": part.text}
                result = {"id": part.call_id, "name": names.get(part.call_id, "unknown"), "response": response}
                written.append({"functionResponse": result})
                attached += map(media_part, part.media)
    other_parts = [part for part in written if "functionCall" not in part]
    if other_parts and "text" in signatures:
        other_parts[-1]["thoughtSignature"] = signatures["text"]
    result_count = sum("functionResponse" in part for part in written)
    return written[:result_count] + attached + written[result_count:]


def media_part(part: Media) -> Json:
    mime = part.mime or _DEFAULT_MIME_TYPES[part.kind]
    if part.url:
        return {"fileData": {"mimeType": mime, "fileUri": part.url}}
    return {"inlineData": {"mimeType": mime, "data": part.data}}


def _tools(prompt: Prompt, fitting: Fitting) -> Json:
    """Returns the request's `tools` and `toolConfig` fields.

    Most models reject a hosted tool alongside functions, and none can restrict a search by domain.
    """
    hosted = fitting.hosted_tools(
        prompt, lambda tool: not (prompt.tools or tool.allowed_domains or tool.blocked_domains)
    )
    if not prompt.tools:
        return {"tools": [{_HOSTED_NAMES[tool.kind]: {}} for tool in hosted]}
    choice, functions = prompt.tool_choice, prompt.tools
    config: Json = {}
    if choice:
        config["mode"] = _MODES[choice.mode]
        if choice.names and choice.mode == "required":
            config["allowedFunctionNames"] = choice.names
        elif choice.names:
            functions = callable_tools(prompt)
    if any(tool.strict for tool in functions):
        fitting.drop("tools.strict")
    declarations = [_declaration(tool) for tool in functions]
    return {"tools": [{"functionDeclarations": declarations}], "toolConfig": present(functionCallingConfig=config)}


def _declaration(tool: Tool) -> Json:
    """Returns a function declaration. It uses `parametersJsonSchema`, as `parameters` takes few schema keywords."""
    return {"name": tool.name, "description": tool.description, "parametersJsonSchema": schemas.parameters(tool.schema)}


def _config(prompt: Prompt, fitting: Fitting) -> Json:
    config = fitting.settings(prompt, _SETTINGS)
    if prompt.output:
        config["responseMimeType"] = "application/json"
        config |= present(responseJsonSchema=prompt.output.schema)
    if prompt.image_output:
        config["responseModalities"] = ["TEXT", "IMAGE"]
    if thinking := fitting.thinking(prompt):
        config |= present(thinkingConfig=_thinking_config(thinking, fitting))
    return config


def _thinking_config(thinking: Thinking, fitting: Fitting) -> Json:
    takes_levels = _TAKES_LEVELS.search(fitting.model)
    if thinking.effort == "none":
        if not takes_levels and "pro" not in fitting.model:
            return {"thinkingBudget": 0}
        fitting.drop(thinking.where)  # these models always think
        return {}
    config = present(includeThoughts=thinking.shown)
    if takes_levels:
        return config | present(thinkingLevel=fitting.effort(thinking).upper())
    if thinking.effort or thinking.budget:
        config["thinkingBudget"] = min(effort.budget(thinking), MAX_BUDGET)
    return config
