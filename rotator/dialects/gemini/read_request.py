"""Reads a Gemini request into the neutral form. Its fields may be in camelCase or snake_case."""

from collections import OrderedDict
from typing import Any

from rotator.dialects import media, opaque, schemas
from rotator.dialects.fields import as_count, camel_keys
from rotator.dialects.form import (
    HostedTool,
    Json,
    Media,
    OutputFormat,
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
    restore_opaque_state,
    string,
    strings,
)

SETTINGS = {
    "maxOutputTokens": "max_tokens",
    "temperature": "temperature",
    "topP": "top_p",
    "topK": "top_k",
    "stopSequences": "stop",
    "seed": "seed",
    "presencePenalty": "presence_penalty",
    "frequencyPenalty": "frequency_penalty",
}
_HANDLED = ("model", "stream", "contents", "systemInstruction", "tools", "toolConfig", "generationConfig")
_HANDLED_CONFIG = frozenset(
    {"candidateCount", "responseModalities", "thinkingConfig", "responseMimeType", "responseSchema"}
    | {"responseJsonSchema"}
)
_ROLES: dict[str, Role] = {"": "user", "user": "user", "function": "user", "tool": "user", "model": "assistant"}
HOSTED_STEPS = frozenset({"executableCode", "codeExecutionResult", "toolCall", "toolResponse"})
# Fields of a part that add nothing to its content.
PART_METADATA = frozenset({"thought", "thoughtSignature", "partMetadata", "mediaResolution"})
_PART_FIELDS = frozenset({"text", "inlineData", "fileData"}) | HOSTED_STEPS | PART_METADATA
_FILES_API = "https://generativelanguage.googleapis.com/"


def read_request(request: Json) -> Prompt:
    """Returns the request as a Prompt. Raises UnfitError for content that no other dialect can carry."""
    body = camel_keys(request)
    if body.get("cachedContent"):
        raise UnfitError("cachedContent", "a cache that is stored with Google")
    prompt = Prompt(stream=bool(body.get("stream")), echoes_reasoning=True)
    history = _History(prompt)
    if isinstance(instruction := body.get("systemInstruction"), str):
        prompt.add("system", [Text(instruction)])
    else:
        history.read("system", member(body, "systemInstruction", ""), "systemInstruction")
    for content, where in objects(_listed(body.get("contents")), "contents"):
        if not (role := _ROLES.get(string(content, "role", where).lower())):
            raise malformed(f"{where}.role", "user or model")
        history.read(role, content, where)
    for tools, where in objects(_listed(body.get("tools")), "tools"):
        _read_tools(prompt, camel_keys(tools), where)
    prompt.tool_choice = _tool_choice(_member(_member(body, "toolConfig", ""), "functionCallingConfig", "toolConfig"))
    _read_config(prompt, _member(body, "generationConfig", ""))
    read_settings(prompt, body, {}, _HANDLED)
    return prompt


def _member(holder: Json, name: str, where: str) -> Json:
    return camel_keys(member(holder, name, where))


def _listed(value: Any) -> Any:
    """Wraps a lone object in a list, since Google accepts one in place of a list."""
    return [value] if isinstance(value, dict) else value


class _History:
    """Reads `contents` in order. Gemini's call ids are optional, so a result is matched by id or else by name."""

    def __init__(self, prompt: Prompt) -> None:
        self._prompt = prompt
        self._call_count = 0
        # The ids of the calls that have no result yet, by function name.
        self._unanswered: dict[str, OrderedDict[str, None]] = {}

    def read(self, role: Role, content: Json, where: str) -> None:
        if role == "assistant" and self._prompt.turns and self._prompt.turns[-1].role != "assistant":
            self._unanswered.clear()
        for given, place in objects(_listed(content.get("parts")), f"{where}.parts"):
            part = camel_keys(given)
            signature = string(part, "thoughtSignature", place)
            if part.get("functionCall") is not None:
                add_call(self._prompt, self._call(_member(part, "functionCall", place), f"{place}.functionCall"))
                restore_opaque_state(self._prompt, opaque.read(signature, "gemini", label="call"))
            elif part.get("functionResponse") is not None:
                response = _member(part, "functionResponse", place)
                self._prompt.add("user", [self._result(response, f"{place}.functionResponse")])
            elif part.get("thought"):
                found = opaque.read(signature, "gemini", label="text")
                self._prompt.add("assistant", reasoning(string(part, "text", place), found))
            else:
                self._prompt.add(role, [_part(part, place)])
                if role == "assistant":
                    restore_opaque_state(self._prompt, opaque.read(signature, "gemini", label="text"))

    def _call(self, call: Json, where: str) -> ToolUse:
        self._call_count += 1
        name, call_id = required(call, "name", where), string(call, "id", where) or f"call_{self._call_count}"
        self._unanswered.setdefault(name, OrderedDict())[opaque.plain_id(call_id)] = None
        return ToolUse(call_id, name, json_text(member(call, "args", where), where))

    def _result(self, result: Json, where: str) -> ToolResult:
        call_id = opaque.plain_id(string(result, "id", where))
        waiting = self._unanswered.get(string(result, "name", where))
        if waiting and call_id in waiting:
            del waiting[call_id]
        elif waiting:
            call_id, _ = waiting.popitem(last=False)
        response = member(result, "response", where)
        match list(response.items()):
            case [("output" | "error", str(text))]:
                parts: list[Text | Media] = [Text(text)]
            case _:
                parts = [Text(json_text(response, where))]
        parts += [_part(camel_keys(part), place) for part, place in objects(result.get("parts"), f"{where}.parts")]
        return ToolResult(call_id, parts, is_error=list(response) == ["error"])


def _part(part: Json, where: str) -> Text | Media:
    if unknown := [name for name, value in part.items() if value and name not in _PART_FIELDS]:
        raise UnfitError(where, f"{unknown[0][:64]}, which other APIs lack")
    if blob := _member(part, "inlineData", where):
        mime, data = required(blob, "mimeType", f"{where}.inlineData"), required(blob, "data", f"{where}.inlineData")
        return media.inline(mime, data, where, string(blob, "displayName", where))
    if file := _member(part, "fileData", where):
        address = required(file, "fileUri", f"{where}.fileData")
        if address.startswith(_FILES_API) or not address.startswith(("http://", "https://")):
            raise media.stored_file(where)
        mime = string(file, "mimeType", where) or media.guess_mime(address)
        return Media(media.kind_of(mime), where, mime, url=address)
    if steps := HOSTED_STEPS.intersection(part):
        return hosted_trace({name: part[name] for name in sorted(steps)}, where)
    return Text(string(part, "text", where))


def _read_tools(prompt: Prompt, tools: Json, where: str) -> None:
    for name, value in tools.items():
        place = f"{where}.{name[:64]}"
        match name:
            case _ if value is None:
                pass
            case "functionDeclarations":
                prompt.tools += [_function(camel_keys(function), inner) for function, inner in objects(value, place)]
            case "googleSearch" | "googleSearchRetrieval":
                blocked = strings(_member(tools, name, where), "excludeDomains", place)
                prompt.hosted_tools.append(HostedTool("web_search", place, blocked_domains=blocked))
            case "urlContext":
                prompt.hosted_tools.append(HostedTool("web_fetch", place))
            case "codeExecution":
                prompt.hosted_tools.append(HostedTool("code_execution", place))
            case _:
                raise UnfitError(place, "a tool that other APIs lack")


def _function(function: Json, where: str) -> Tool:
    schema = _schema(function, "parametersJsonSchema", "parameters", where)
    return Tool(required(function, "name", where), string(function, "description", where), schema)


def _schema(holder: Json, json_name: str, openapi_name: str, where: str) -> Json | None:
    return member(holder, json_name, where) or schemas.from_openapi(member(holder, openapi_name, where)) or None


def _tool_choice(config: Json) -> ToolChoice | None:
    where = "toolConfig.functionCallingConfig"
    names = strings(config, "allowedFunctionNames", where)
    match string(config, "mode", where).upper():
        case "ANY":
            return ToolChoice("required", names)
        case "NONE":
            return ToolChoice("none")
    return ToolChoice("auto", names) if config else None


def _read_config(prompt: Prompt, config: Json) -> None:
    where = "generationConfig"
    if config.get("candidateCount") not in (None, 1):
        raise UnfitError(f"{where}.candidateCount", "several answers at once")
    modalities = [name.upper() for name in strings(config, "responseModalities", where)]
    if "AUDIO" in modalities:
        raise UnfitError(f"{where}.responseModalities", "an answer in audio")
    prompt.image_output = f"{where}.responseModalities" if "IMAGE" in modalities else ""
    match string(config, "responseMimeType", where):
        case "application/json":
            prompt.output = OutputFormat(_schema(config, "responseJsonSchema", "responseSchema", where))
        case "" | "text/plain":
            pass
        case _:
            raise UnfitError(f"{where}.responseMimeType", "a format that other APIs lack")
    if asked := _member(config, "thinkingConfig", where):
        place, budget = f"{where}.thinkingConfig", asked.get("thinkingBudget")
        effort = "none" if budget == 0 else string(asked, "thinkingLevel", place).lower()
        prompt.thinking = Thinking(place, effort, as_count(budget), bool(asked.get("includeThoughts")))
    read_settings(prompt, config, SETTINGS, _HANDLED_CONFIG, where)
