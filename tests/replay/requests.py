"""What a request in any dialect holds, found by walking its JSON. Shares no code with the translator that it checks."""

import base64
import json
from collections import Counter
from dataclasses import dataclass, field

from tests.replay.replies import parsed

CONVERSATION = ("system", "instructions", "systemInstruction", "system_instruction", "messages", "input", "contents")
WORDS = {"text", "content", "output", "refusal", "system", "instructions", "input"}
FILES = {
    "url",
    "image_url",
    "audio_url",
    "file_url",
    "document_url",
    "fileUri",
    "file_uri",
    "file_data",
    "data",
    "file_id",
}
# Reasoning is for its issuer, and the steps of a provider's own tools cross as a summary.
SKIPPED_TYPES = ("thinking", "reasoning", "server_tool_use", "mcp_", "_tool_result", "_search_call", "interpreter_call")
SKIPPED_FIELDS = {"reasoning_details", "annotations", "citations", "toolCall", "toolResponse", "codeExecutionResult"}
HOSTED = {
    "search": ("web_search", "googleSearch", "google_search"),
    "fetch": ("web_fetch", "urlContext", "url_context"),
    "code": ("code_execution", "code_interpreter", "codeExecution"),
}


@dataclass
class Held:
    words: list = field(default_factory=list)
    files: list = field(default_factory=list)  # addresses, or contents
    calls: list = field(default_factory=list)  # of (id, name, arguments)
    results: list = field(default_factory=list)  # the ids of their calls
    tools: dict = field(default_factory=dict)  # the names of their parameters, by their own
    hosted: set = field(default_factory=set)


def held_in(request):
    held = Held()
    walk(held, {name: request[name] for name in CONVERSATION if name in request})
    find_tools(held, request.get("tools"))
    if request.get("web_search_options") is not None:
        held.hosted.add("search")
    return held


def walk(held, node):
    if isinstance(node, list):
        for item in node:
            walk(held, item)
    if not isinstance(node, dict):
        return
    kind = node.get("type") or ""
    if node.get("thought") or any(mark in kind for mark in SKIPPED_TYPES):
        return
    if "tools" in node:
        find_tools(held, node["tools"])
    elif not note_call(held, node, kind):
        note_result(held, node, kind)
        for name, value in node.items():
            if isinstance(value, str) and name in FILES:
                note_file(held, node, value)
            elif isinstance(value, str) and name in WORDS:
                held.words.append(value)
            elif name == "response":
                sole = next(iter(value.values())) if list(value) in (["output"], ["error"]) else None
                held.words.append(sole if isinstance(sole, str) else compact(value))
            elif name not in SKIPPED_FIELDS:
                walk(held, value)


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def note_call(held, node, kind):
    gemini = node.get("functionCall") or node.get("function_call")
    if gemini:
        call = gemini.get("id"), gemini["name"], gemini.get("args")
    elif kind == "tool_use":
        call = node["id"], node["name"], node["input"]
    elif kind == "function_call":
        call = node["call_id"], node["name"], node["arguments"]
    elif kind == "custom_tool_call":
        call = node["call_id"], node["name"], {"input": node["input"]}
    elif "function" in node:
        call = node.get("id"), node["function"]["name"], node["function"].get("arguments")
    else:
        return False
    held.calls.append((call[0], call[1], parsed(call[2])))
    return True


def note_result(held, node, kind):
    gemini = node.get("functionResponse") or node.get("function_response")
    if gemini:
        held.results.append(gemini.get("id"))
    elif kind == "tool_result" or kind.endswith("_call_output") or node.get("role") == "tool":
        held.results.append(node.get("tool_use_id") or node.get("call_id") or node.get("tool_call_id"))


def note_file(held, node, value):
    if node.get("type") == "text":
        held.words.append(value)
    elif value.startswith(("http", "gs:", "file-", "file_")):
        held.files.append(value)
    else:
        header, _, data = value.rpartition(",")
        content = base64.urlsafe_b64decode(data + "==")
        mime = header or node.get("mimeType") or node.get("mime_type") or node.get("media_type") or ""
        if "text/" in mime:
            held.words.append(content.decode(errors="replace"))
        else:
            held.files.append(content)


def find_tools(held, tools):
    for tool in [tools] if isinstance(tools, dict) else tools or ():
        labels = " ".join([tool.get("type") or "", *tool])
        held.hosted |= {kind for kind, names in HOSTED.items() if any(name in labels for name in names)}
        find_tools(held, tool.get("functionDeclarations") or tool.get("function_declarations") or tool.get("tools"))
        tool = tool.get("function") or tool.get("custom") or tool
        if "name" in tool and tool.get("type") in (None, "function", "custom"):
            names = ("parameters", "input_schema", "parametersJsonSchema", "parameters_json_schema")
            schema = next((tool[name] for name in names if tool.get(name)), {})
            held.tools[tool["name"]] = set(schema.get("properties") or ())


def losses(original, translated):
    """What the original holds and its translation does not."""
    before, after = held_in(original), held_in(translated)
    all_words = "\n".join(after.words)
    lost = [f"text {words[:40]!r}" for words in before.words if words.strip() not in all_words]
    lost += [f"file {file[:40]!r}" for file in Counter(before.files) - Counter(after.files)]
    lost += [f"hosted tool {kind}" for kind in before.hosted - after.hosted]
    for name in allowed_tools(original) or before.tools:
        parameters = before.tools.get(name, set())
        if not any(other.endswith(name) and parameters <= given for other, given in after.tools.items()):
            lost.append(f"tool {name}")
    remaining = iter(after.calls)  # in order
    for _, name, arguments in before.calls:
        if not any(other.endswith(name) and given == arguments for _, other, given in remaining):
            lost.append(f"call of {name}")
    if len(after.results) < len(before.results) or unmatched(after) > unmatched(before):
        lost.append("the result of a call")
    told_to = "JSON object" in str(translated.get("system"))  # Anthropic has no JSON mode without a schema
    if asks_for_json(original) and not (asks_for_json(translated) or told_to):
        lost.append("the output format")
    return lost


def allowed_tools(request):
    """The names that may be called, if the request limits them."""
    choice = request.get("tool_choice")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        return [tool.get("function", tool).get("name") for tool in choice.get("allowed_tools", choice)["tools"]]
    return ((request.get("toolConfig") or {}).get("functionCallingConfig") or {}).get("allowedFunctionNames")


def unmatched(held):
    return len(set(held.results) - {call_id for call_id, _, _ in held.calls})


def asks_for_json(request):
    names = ("response_format", "text", "output_config", "output_format", "generationConfig", "generation_config")
    return "json" in json.dumps([request.get(name) for name in names])
