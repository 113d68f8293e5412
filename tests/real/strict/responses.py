"""OpenAI's Responses API."""

import json
import secrets

from tests.real.strict.openai_rules import check_function, check_gpt_5, image_data
from tests.real.strict.provider import Call, Conversation, Result, StrictProvider, matches, names, pieces, require

# `client_metadata` is not in the SDK, but Codex sends it to OpenAI.
FIELDS = names(
    "model input instructions stream stream_options include max_output_tokens metadata parallel_tool_calls reasoning "
    "prompt_cache_key prompt_cache_retention prompt_cache_options safety_identifier service_tier store temperature "
    "text tool_choice tools top_p truncation user client_metadata context_management"
)
ITEMS = {
    "message": names("role content phase"),
    "reasoning": names("summary content encrypted_content"),
    "function_call": names("call_id name namespace arguments"),
    "function_call_output": names("call_id output name namespace"),
    "custom_tool_call": names("call_id name namespace input"),
    "custom_tool_call_output": names("call_id output name namespace"),
    "additional_tools": names("role tools"),
}
ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}
USAGE = {
    "input_tokens": 900,
    "input_tokens_details": {"cached_tokens": 0},
    "output_tokens": 60,
    "output_tokens_details": {"reasoning_tokens": 20},
    "total_tokens": 960,
}


def new_id(prefix):
    return f"{prefix}_{secrets.token_hex(25)}"


def full_name(namespace, name):
    return f"{namespace}.{name}" if namespace else name


def tools_of(body):
    """Every tool that the request declares, by its full name."""
    declared = list(body.get("tools", []))
    if isinstance(body["input"], list):
        declared += [tool for item in body["input"] for tool in item.get("tools", [])]
    tools = {}
    for tool in declared:
        if tool["type"] == "namespace":
            tools |= {full_name(tool["name"], inner["name"]): inner for inner in tool["tools"]}
        else:
            tools[tool.get("name", tool["type"])] = tool
    return tools


def call_item(call, tool):
    item = {"status": "completed", "call_id": "call_" + secrets.token_hex(12), "name": tool["name"]}
    if namespace := call.name.rpartition(".")[0]:
        item["namespace"] = namespace
    if tool["type"] == "custom":
        return item | {"id": new_id("ctc"), "type": "custom_tool_call", "input": call.arguments["input"]}
    return item | {"id": new_id("fc"), "type": "function_call", "arguments": json.dumps(call.arguments)}


class OpenAIResponses(StrictProvider):
    """GPT-5 for an account that stores nothing: reasoning comes back encrypted, or not at all."""

    name, model, wire = "openai", "gpt-5", "responses"
    route = "/v1/responses"
    named_events = True

    def read(self, body, headers):
        self.only(body, FIELDS)
        reasoning = body.get("reasoning") or {}
        self.only(reasoning, names("effort summary context"), "reasoning")
        check_gpt_5(body, reasoning.get("effort"), body.get("max_output_tokens"))
        require((body.get("max_output_tokens") or 16) >= 16, "Invalid 'max_output_tokens': expected a value >= 16.")
        for name in ("user", "safety_identifier", "prompt_cache_key"):
            require(len(body.get(name) or "") <= 64, f"Invalid '{name}': string too long.", param=name)
        choice = body.get("tool_choice")
        conversation = Conversation(must_call=choice == "required" or isinstance(choice, dict))
        conversation.texts.append(body.get("instructions") or "")
        for name, tool in tools_of(body).items():
            self._read_tool(name, tool, conversation)
        items = body["input"]
        self._read_items([{"role": "user", "content": items}] if isinstance(items, str) else items, conversation)
        return conversation

    def _read_tool(self, name, tool, conversation):
        kind = tool["type"]
        require(kind in names("function custom web_search tool_search"), f"Invalid tool type '{kind}'.")
        if kind == "function":
            self.only(tool, names("type name description parameters strict defer_loading"), "tools")
            check_function(tool, tool.get("strict"))
            conversation.tools[name] = tool["parameters"]
        elif kind == "custom":
            conversation.tools[name] = {"properties": {"input": {"type": "string"}}}

    def _read_items(self, items, conversation):
        waiting = {}
        for index, item in enumerate(items):
            kind, where = item.get("type", "message"), f"input[{index}]"
            require(kind in ITEMS, f"Invalid value for '{where}.type': '{kind}'.")
            self.only(item, ITEMS[kind] | {"type", "id", "status"}, where)
            if item.get("id") is not None:
                prefix = ID_PREFIXES.get(kind, "")
                require(matches(r"[\w-]{1,64}", item["id"]), f"Invalid '{where}.id': too long, or bad characters.")
                require(item["id"].startswith(prefix), f"Invalid '{where}.id'. Expected an ID that begins '{prefix}'.")
            if kind == "message":
                require(item["role"] in names("user assistant system developer"), f"Invalid '{where}.role'.")
                conversation.texts.append(self._read_content(item["content"], item["role"], conversation, where))
            elif kind == "reasoning":
                self._read_reasoning(item, items[index + 1 :], conversation)
            elif kind.endswith("_call"):
                require(matches(".{1,64}", item["call_id"]), f"Invalid '{where}.call_id': the maximum length is 64.")
                arguments = json.loads(item["arguments"]) if kind == "function_call" else {"input": item["input"]}
                waiting[item["call_id"]] = Call(full_name(item.get("namespace"), item["name"]), arguments)
            elif kind.endswith("_output"):
                call = waiting.pop(item["call_id"], None)
                require(call, f"No tool call found for function call output with call_id {item['call_id']}.")
                output = self._read_content(item["output"], "tool", conversation, where)
                conversation.results.append(Result(call, output))
        require(not waiting, f"No tool output found for function call {list(waiting)}.")

    def _read_content(self, content, role, conversation, where):
        if isinstance(content, str):
            return content
        allowed = names("output_text refusal") if role == "assistant" else names("input_text input_image input_file")
        for part in content:
            require(part["type"] in allowed, f"Invalid value in '{where}': '{part['type']}'.", code="invalid_value")
            require("cache_control" not in part, f"Unknown parameter: '{where}.cache_control'.")
            if part["type"] == "input_image":
                conversation.images.append(image_data(part["image_url"]))
        return "".join(part.get("text", "") for part in content)

    def _read_reasoning(self, item, later, conversation):
        require(isinstance(item.get("summary"), list), "Missing required parameter: 'summary'.")
        require(not item.get("content"), "Invalid 'content': array too long. Expected maximum length 0.")
        encrypted = item.get("encrypted_content")
        require(encrypted, f"Item with id '{item.get('id')}' not found. Items are not persisted.", status=404)
        message = "The encrypted content could not be verified."
        require(encrypted in self.issued, message, code="invalid_encrypted_content")
        require(item.get("id") in (None, self.issued[encrypted]), message, code="invalid_encrypted_content")
        following = later[0] if later else {}
        followed = following.get("role") == "assistant" or following.get("type", "").endswith(("reasoning", "_call"))
        require(followed, "Item of type 'reasoning' was provided without its required following item.")
        conversation.signatures.add(encrypted)

    def whole(self, turn, body):
        reasoning = {"id": new_id("rs"), "type": "reasoning", "summary": []}
        if (body.get("reasoning") or {}).get("summary"):
            reasoning["summary"].append({"type": "summary_text", "text": turn.reasoning})
        if "reasoning.encrypted_content" in body.get("include", []):
            reasoning["encrypted_content"] = self.sign(reasoning["id"])
        output = [reasoning]
        if turn.text:
            content = [{"type": "output_text", "text": turn.text, "annotations": [], "logprobs": []}]
            message = {"id": new_id("msg"), "type": "message", "role": "assistant", "content": content}
            output.append(message | {"status": "completed"})
        output += [call_item(call, tools_of(body)[call.name]) for call in turn.calls]
        head = {"id": new_id("resp"), "object": "response", "created_at": 1790000000, "model": self.model}
        return head | {"status": "completed", "error": None, "output": output, "usage": USAGE}

    def events(self, turn, body):
        response = self.whole(turn, body)
        begun = response | {"status": "in_progress", "output": [], "usage": None}
        events = [("created", {"response": begun}), ("in_progress", {"response": begun})]
        for index, item in enumerate(response["output"]):
            events += [(kind, fields | {"output_index": index}) for kind, fields in item_events(item)]
        events.append(("completed", {"response": response}))
        for number, (kind, fields) in enumerate(events):
            yield {"type": f"response.{kind}", "sequence_number": number} | fields


def item_events(item):
    place = {"item_id": item["id"]}
    if item["type"] == "reasoning":
        yield "output_item.added", {"item": {"id": item["id"], "type": "reasoning", "summary": []}}
        for part in item["summary"]:
            yield from part_events(
                "reasoning_summary_part", "reasoning_summary_text", part, place | {"summary_index": 0}
            )
    elif item["type"] == "message":
        yield "output_item.added", {"item": item | {"status": "in_progress", "content": []}}
        yield from part_events("content_part", "output_text", item["content"][0], place | {"content_index": 0})
    else:
        field = "arguments" if item["type"] == "function_call" else "input"
        yield "output_item.added", {"item": item | {"status": "in_progress", field: ""}}
        for piece in pieces(item[field]):
            yield f"{item['type']}_{field}.delta", place | {"delta": piece}
        yield f"{item['type']}_{field}.done", place | {field: item[field]}
    yield "output_item.done", {"item": item}


def part_events(part_name, text_name, part, place):
    yield f"{part_name}.added", place | {"part": part | {"text": ""}}
    for piece in pieces(part["text"]):
        yield f"{text_name}.delta", place | {"delta": piece}
    yield f"{text_name}.done", place | {"text": part["text"]}
    yield f"{part_name}.done", place | {"part": part}
