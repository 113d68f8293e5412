"""Anthropic's Messages API."""

import json
import secrets

from tests.real.strict.provider import (
    Call,
    Conversation,
    Refused,
    Result,
    StrictProvider,
    matches,
    names,
    pieces,
    require,
)

FIELDS = names(
    "model messages max_tokens system stream stop_sequences temperature top_p top_k thinking tools tool_choice "
    "metadata output_config cache_control service_tier context_management"
)
TOOL_FIELDS = names("type name description input_schema cache_control strict defer_loading eager_input_streaming")
BLOCKS = {
    "text": names("text citations cache_control"),
    "image": names("source cache_control"),
    "document": names("source title context citations cache_control"),
    "thinking": names("thinking signature"),
    "tool_use": names("id name input caller cache_control"),
    "tool_result": names("tool_use_id content is_error cache_control"),
    "tool_reference": names("tool_name cache_control"),
}
ERRORS = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
USAGE = {"input_tokens": 900, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, "output_tokens": 60}


def blocks_of(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def cache_markers(body):
    marked = [body, *body.get("tools", []), *blocks_of(body.get("system", []))]
    for message in body["messages"]:
        marked += blocks_of(message["content"])
    return sum(1 for part in marked if part.get("cache_control"))


class Messages(StrictProvider):
    """The rules of every Claude model. A subclass adds its own in `check_model`."""

    name, wire = "anthropic", "anthropic"
    route = "/v1/messages"
    key_header = "x-api-key"
    named_events = True
    roles = names("user assistant")
    most_tokens: int

    def read(self, body, headers):
        require("anthropic-version" in headers, "anthropic-version: header is required")
        self.only(body, FIELDS)
        if "context_management" in body and "context-management" not in headers.get("anthropic-beta", ""):
            raise self.unknown("context_management")
        self.only(body.get("metadata", {}), {"user_id"}, "metadata")
        require(1 <= body["max_tokens"] <= self.most_tokens, f"max_tokens: the maximum is {self.most_tokens}")
        require(cache_markers(body) <= 4, "A maximum of 4 blocks with cache_control may be provided.")
        conversation = Conversation(
            must_call=body.get("tool_choice", {}).get("type") in ("any", "tool"),
            has_reasoning=body.get("thinking", {}).get("type") in ("enabled", "adaptive"),
        )
        for edit in body.get("context_management", {}).get("edits", []):
            needs_thinking = edit["type"].startswith("clear_thinking")
            require(
                conversation.has_reasoning or not needs_thinking, f"`{edit['type']}` requires `thinking` to be enabled"
            )
        for index, tool in enumerate(body.get("tools", [])):
            if tool.get("type", "custom") == "custom":
                self._read_tool(tool, conversation, f"tools.{index}.custom")
        conversation.texts.append(self._read_blocks(body.get("system") or [], conversation, "system"))
        self._read_messages(body["messages"], conversation)
        self.check_model(body, conversation)
        return conversation

    def _read_tool(self, tool, conversation, where):
        self.only(tool, TOOL_FIELDS, where)
        require(matches(r"[\w-]{1,128}", tool["name"]), f"{where}.name: String should match pattern")
        require(tool["name"] not in conversation.tools, "tools: Tool names must be unique.")
        schema = tool["input_schema"]
        require(schema.get("type") == "object", f"{where}.input_schema.type: Input should be 'object'")
        require(not schema.keys() & {"oneOf", "allOf", "anyOf"}, f"{where}.input_schema: no union at the top level")
        conversation.tools[tool["name"]] = schema

    def _read_messages(self, messages, conversation):
        require(messages, "messages: at least one message is required")
        waiting = {}
        for index, message in enumerate(messages):
            where, blocks = f"messages.{index}", blocks_of(message["content"])
            self.only(message, names("role content"), where)
            require(message["role"] in self.roles, f'{where}: Unexpected role "{message["role"]}".')
            require(blocks, f"{where}: all messages must have non-empty content")
            conversation.texts.append(self._read_blocks(blocks, conversation, f"{where}.content"))
            for block in blocks:
                if block["type"] == "tool_result":
                    call = waiting.pop(block["tool_use_id"], None)
                    require(call, f"{where}: unexpected `tool_use_id` found in `tool_result` blocks")
                    output = self._read_blocks(block.get("content") or [], conversation, f"{where}.content")
                    conversation.results.append(Result(call, output))
                elif message["role"] != "assistant":
                    require(not waiting, f"{where}: `tool_use` ids were found without `tool_result` blocks after")
                elif block["type"] == "tool_use":
                    require(matches(r"[a-zA-Z0-9_-]+", block["id"]), f"{where}: tool_use.id should match pattern")
                    require(block["id"] not in waiting, f"{where}: `tool_use` ids must be unique")
                    require(isinstance(block["input"], dict), f"{where}: tool_use.input should be a dictionary")
                    waiting[block["id"]] = Call(block["name"], block["input"])
        require(not waiting, "`tool_use` ids were found without `tool_result` blocks after")

    def _read_blocks(self, content, conversation, where):
        text = ""
        for index, block in enumerate(blocks_of(content)):
            kind = block["type"]
            require(kind in BLOCKS, f"{where}.{index}: Input tag '{kind}' does not match any of the expected tags")
            self.only(block, BLOCKS[kind] | {"type"}, f"{where}.{index}.{kind}")
            if kind == "text":
                require(block["text"].strip(), f"{where}: text content blocks must contain non-whitespace text")
                text += block["text"]
            elif kind == "image":
                conversation.images.append(block["source"].get("data", ""))
            elif kind == "thinking":
                signed = self.issued.get(block["signature"])
                require(signed == block["thinking"], f"{where}.{index}: Invalid `signature` in `thinking` block")
                conversation.signatures.add(block["signature"])
        return text

    def unknown(self, path):
        return Refused(f"{path}: Extra inputs are not permitted")

    def error(self, refused):
        kind = ERRORS.get(refused.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": refused.message}}

    def whole(self, turn, body):
        content = []
        if turn.reasoning:
            shown = turn.reasoning if self.shows_thinking(body["thinking"]) else ""
            content.append({"type": "thinking", "thinking": shown, "signature": self.sign(shown)})
        if turn.text:
            content.append({"type": "text", "text": turn.text})
        for call in turn.calls:
            call_id = "toolu_" + secrets.token_hex(12)
            content.append({"type": "tool_use", "id": call_id, "name": call.name, "input": call.arguments})
        head = {"id": "msg_" + secrets.token_hex(12), "type": "message", "role": "assistant", "model": self.model}
        stop = {"stop_reason": "tool_use" if turn.calls else "end_turn", "stop_sequence": None}
        return head | stop | {"content": content, "usage": USAGE}

    def events(self, turn, body):
        message = self.whole(turn, body)
        begun = message | {"content": [], "stop_reason": None, "usage": USAGE | {"output_tokens": 1}}
        yield {"type": "message_start", "message": begun}
        yield {"type": "ping"}
        for index, block in enumerate(message["content"]):
            empty, deltas = split_block(block)
            yield {"type": "content_block_start", "index": index, "content_block": empty}
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        stop = {"stop_reason": message["stop_reason"], "stop_sequence": None}
        yield {"type": "message_delta", "delta": stop, "usage": USAGE}
        yield {"type": "message_stop"}


def split_block(block):
    """A block as it starts, and the deltas that fill it."""
    if block["type"] == "text":
        return block | {"text": ""}, [{"type": "text_delta", "text": piece} for piece in pieces(block["text"])]
    if block["type"] == "thinking":
        deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces(block["thinking"])]
        deltas.append({"type": "signature_delta", "signature": block["signature"]})
        return block | {"thinking": "", "signature": ""}, deltas
    arguments = ["", *pieces(json.dumps(block["input"]))]
    return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": piece} for piece in arguments]


class Sonnet(Messages):
    """A model that thinks within a budget, and knows nothing of effort."""

    model = "claude-sonnet-4-5"
    most_tokens = 64_000

    def check_model(self, body, conversation):
        require("effort" not in body.get("output_config", {}), "This model does not support the effort parameter.")
        require(not {"temperature", "top_p"} <= body.keys(), "`temperature` and `top_p` cannot both be specified")
        if not conversation.has_reasoning:
            return
        require(body["thinking"]["type"] == "enabled", "adaptive thinking is not supported on this model")
        budget = body["thinking"]["budget_tokens"]
        require(budget >= 1024, "thinking.enabled.budget_tokens: Input should be greater than or equal to 1024")
        require(budget < body["max_tokens"], "`max_tokens` must be greater than `thinking.budget_tokens`")
        require(body.get("temperature", 1) == 1, "`temperature` may only be set to 1 when thinking is enabled")
        require(body.get("top_p", 1) >= 0.95, "`top_p` must be at least 0.95 when thinking is enabled")
        require("top_k" not in body, "`top_k` must be unset when thinking is enabled")
        require(not conversation.must_call, "Thinking may not be enabled when tool_choice forces tool use.")
        opening = first_block_of_turn(body["messages"])
        require(opening in (None, "thinking"), f"Expected `thinking` or `redacted_thinking`, but found `{opening}`.")

    def shows_thinking(self, thinking):
        return thinking.get("display") != "omitted"


def first_block_of_turn(messages):
    """The type of the block that opened the assistant's unfinished turn, which may span several tool calls."""
    opening = None
    for message in messages:
        first = blocks_of(message["content"])[0]["type"]
        if message["role"] == "assistant":
            opening = opening or first
        elif first != "tool_result":
            opening = None
    return opening


class Opus(Messages):
    """A model that thinks adaptively, hides its thinking unless asked, and takes no sampling settings."""

    model = "claude-opus-4-8"
    most_tokens = 128_000
    roles = names("user assistant system")

    def check_model(self, body, conversation):
        require(body.get("thinking", {}).get("type") != "enabled", '"thinking.type.enabled" is not supported')
        effort = body.get("output_config", {}).get("effort", "high")
        require(effort in names("low medium high xhigh max"), f"This model does not support effort level '{effort}'.")
        require(body.get("temperature", 1) == 1, "`temperature` is deprecated for this model.")
        require(not body.keys() & {"top_p", "top_k"}, "`top_p` and `top_k` are deprecated for this model.")
        require(body["messages"][0]["role"] != "system", "messages.0: use the top-level `system` parameter")

    def shows_thinking(self, thinking):
        return thinking.get("display") == "summarized"
