"""Chat completions, as OpenAI, Groq and Mistral each speak it."""

import json
import secrets
import uuid
from typing import ClassVar

from tests.real.strict.openai_rules import check_function, check_gpt_5, image_data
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

COMMON = names(
    "model messages stream temperature top_p max_tokens stop n tools tool_choice parallel_tool_calls response_format "
    "frequency_penalty presence_penalty logprobs top_logprobs metadata reasoning_effort service_tier"
)
USAGE = {"prompt_tokens": 900, "completion_tokens": 60, "total_tokens": 960}


class Chat(StrictProvider):
    """The rules of every chat route. A subclass adds its own in `check_model`."""

    wire = "openai"
    route = "/v1/chat/completions"
    fields: frozenset[str]
    roles: ClassVar[dict[str, frozenset[str]]]  # the fields of a message, by its role
    call_ids = ".+"
    call_fields = names("id type function")
    default_tool_type = None
    message_defaults: ClassVar = {}
    usage: ClassVar = USAGE | {"completion_tokens_details": {"reasoning_tokens": 20}}

    @property
    def variables(self):
        # The real ones speak Responses too, which the proxy might prefer.
        return super().variables | {f"{self.name.upper()}_DIALECTS": ","}

    def read(self, body, headers):
        self.only(body, self.fields)
        require(body.get("stream") or "stream_options" not in body, "'stream_options' needs 'stream' to be true.")
        for name in ("tool_choice", "parallel_tool_calls"):
            require(body.get("tools") or body.get(name) in (None, "none"), f"'{name}' needs 'tools'.")
        choice = body.get("tool_choice")
        conversation = Conversation(must_call=choice in ("required", "any") or isinstance(choice, dict))
        for index, tool in enumerate(body.get("tools", [])):
            require(tool.get("type", self.default_tool_type) == "function", f"tools[{index}].type must be 'function'.")
            self.only(tool, names("type function"), f"tools[{index}]")
            function = tool["function"]
            self.only(function, names("name description parameters strict"), f"tools[{index}].function")
            check_function(function, function.get("strict"))
            conversation.tools[function["name"]] = function.get("parameters", {})
        self._read_messages(body["messages"], conversation)
        self.check_model(body)
        return conversation

    def _read_messages(self, messages, conversation):
        require(messages, "'messages' must not be empty.")
        waiting = {}
        for index, message in enumerate(messages):
            role, where = message["role"], f"messages[{index}]"
            require(role in self.roles, f"{where}: invalid role '{role}'.")
            self.only(message, self.roles[role] | {"role", "content"}, where)
            text = self._read_content(message, conversation, where)
            if role == "tool":
                call = waiting.pop(message["tool_call_id"], None)
                require(call, f"{where}: a message with role 'tool' must answer a preceding message with 'tool_calls'.")
                conversation.results.append(Result(call, text))
                continue
            require(not waiting, f"These tool_call_ids did not have response messages: {list(waiting)}")
            conversation.texts.append(text)
            waiting = self._read_calls(message.get("tool_calls") or [], where)
        require(not waiting, f"These tool_call_ids did not have response messages: {list(waiting)}")

    def _read_content(self, message, conversation, where):
        content = message.get("content")
        require(content is not None or message.get("tool_calls"), f"{where}.content: expected a string, got null.")
        if not isinstance(content, list):
            return content or ""
        text = ""
        for part in content:
            kind = part["type"]
            require(kind in self.parts(message["role"]), f"{where}.content: no '{kind}' part is allowed here.")
            self.only(part, {"type", kind, "closed"}, f"{where}.content")
            if kind == "text":
                text += part["text"]
            elif kind == "image_url":
                conversation.images.append(image_data(part["image_url"]["url"]))
        return text

    def _read_calls(self, tool_calls, where):
        calls = {}
        for call in tool_calls:
            self.only(call, self.call_fields, f"{where}.tool_calls")
            require(matches(self.call_ids, call["id"]), f"Tool call id was {call['id']} but must be {self.call_ids}")
            require(call["id"] not in calls, f"{where}: duplicate tool call id.")
            calls[call["id"]] = Call(call["function"]["name"], json.loads(call["function"]["arguments"]))
        return calls

    def parts(self, role):
        return {"text", "image_url"} if role == "user" else {"text"}

    def reasoning(self, text):
        """The fields of a message or a delta that carry it."""
        return {}

    def whole(self, turn, body):
        message = {"role": "assistant", "content": turn.text or None} | self.message_defaults
        message |= self.reasoning(turn.reasoning)
        if turn.calls:
            message["tool_calls"] = [self._call(call, json.dumps(call.arguments)) for call in turn.calls]
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": self._finish(turn)}
        return self._head("chat.completion") | {"choices": [choice], "usage": self.usage}

    def events(self, turn, body):
        head = self._head("chat.completion.chunk")

        def chunk(delta, finish=None):
            return head | {"choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}]}

        yield chunk({"role": "assistant", "content": ""})
        for piece in pieces(turn.reasoning):
            if delta := self.reasoning(piece):
                yield chunk(delta)
        for piece in pieces(turn.text):
            yield chunk({"content": piece})
        for delta in self.call_deltas(turn.calls):
            yield chunk(delta)
        yield from self.last_chunks(chunk({}, self._finish(turn)), body)
        yield "[DONE]"

    def call_deltas(self, calls):
        for index, call in enumerate(calls):
            yield {"tool_calls": [self._call(call, json.dumps(call.arguments)) | {"index": index}]}

    def last_chunks(self, finish, body):
        yield finish | {"usage": self.usage}

    def _call(self, call, arguments):
        return {"id": self.new_call_id(), "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _finish(self, turn):
        return "tool_calls" if turn.calls else "stop"

    def _head(self, kind):
        return {"id": f"chatcmpl-{secrets.token_hex(12)}", "object": kind, "created": 1790000000, "model": self.model}


class OpenAIChat(Chat):
    """GPT-5 on chat: no `max_tokens` or sampling, hidden reasoning, and arguments that come in pieces."""

    name, model = "openai", "gpt-5"
    fields = COMMON | names(
        "max_completion_tokens stream_options seed store user prompt_cache_key prompt_cache_retention "
        "prompt_cache_options safety_identifier verbosity modalities prediction"
    )
    roles: ClassVar = {
        "system": names("name"),
        "developer": names("name"),
        "user": names("name"),
        "assistant": names("name tool_calls refusal audio annotations function_call"),
        "tool": names("tool_call_id name"),
    }
    call_ids = ".{1,40}"
    message_defaults: ClassVar = {"refusal": None, "annotations": []}

    def check_model(self, body):
        message = "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens'."
        require("max_tokens" not in body, message, param="max_tokens", code="unsupported_parameter")
        require(body.get("store") or not body.get("metadata"), "'metadata' is only allowed when 'store' is enabled.")
        for name in ("user", "safety_identifier", "prompt_cache_key"):
            require(len(body.get(name) or "") <= 64, f"Invalid '{name}': string too long.", param=name)
        check_gpt_5(body, body.get("reasoning_effort"), body.get("max_completion_tokens"))

    def new_call_id(self):
        return "call_" + secrets.token_hex(12)

    def call_deltas(self, calls):
        for index, call in enumerate(calls):
            yield {"tool_calls": [self._call(call, "") | {"index": index}]}
            for piece in pieces(json.dumps(call.arguments)):
                yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}

    def last_chunks(self, finish, body):
        yield finish
        if body.get("stream_options", {}).get("include_usage"):
            yield finish | {"choices": [], "usage": self.usage}


class Compatible(OpenAIChat):
    """A server that the proxy has never heard of. It follows OpenAI's specification, and shows its reasoning."""

    name, model = "acme", "reasoner"
    roles: ClassVar = OpenAIChat.roles | {"assistant": OpenAIChat.roles["assistant"] | {"reasoning_content"}}

    def check_model(self, body):
        pass

    def reasoning(self, text):
        return {"reasoning_content": text}


class Groq(Chat):
    """A reasoning model on Groq, which takes its reasoning back as `reasoning` and under no other name."""

    name, model = "groq", "openai/gpt-oss-120b"
    base_path, route = "/openai/v1", "/openai/v1/chat/completions"
    fields = COMMON | names("max_completion_tokens stream_options seed store user include_reasoning reasoning_format")
    roles: ClassVar = {
        "system": names("name"),
        "developer": names("name"),
        "user": names("name"),
        "assistant": names("name tool_calls reasoning function_call"),
        "tool": names("tool_call_id name"),
    }

    def check_model(self, body):
        effort = body.get("reasoning_effort")
        require(effort in (None, "low", "medium", "high"), "`reasoning_effort` must be one of `low`, `medium`, `high`")
        cap = body.get("max_completion_tokens") or body.get("max_tokens") or 0
        require(cap <= 65536, "`max_completion_tokens` must be less than or equal to `65536`")

    def unknown(self, path):
        return Refused(f"property '{path}' is unsupported")

    def reasoning(self, text):
        return {"reasoning": text}

    def new_call_id(self):
        return f"fc_{uuid.uuid4()}"


class Mistral(Chat):
    """Mistral: ids of nine characters, a fixed order of roles, and reasoning as a part of `content`."""

    name, model = "mistral", "magistral-medium-latest"
    fields = COMMON | names("random_seed prediction prompt_mode prompt_cache_key safe_prompt top_k")
    roles: ClassVar = {
        "system": names(""),
        "user": names(""),
        "assistant": names("tool_calls prefix"),
        "tool": names("tool_call_id name"),
    }
    call_ids = "[a-zA-Z0-9]{9}"
    call_fields = names("id type function index")
    default_tool_type = "function"
    usage = USAGE

    def check_model(self, body):
        previous = {"role": None}
        for message in body["messages"]:
            role, before = message["role"], previous["role"]
            misplaced = (before, role) in {("tool", "user"), ("tool", "system"), ("assistant", "system")}
            require(not misplaced, f"Unexpected role '{role}' after role '{before}'")
            empty = role == "assistant" and not message.get("content") and not message.get("tool_calls")
            require(not empty, "Assistant message must have either content or tool_calls, but not none.")
            previous = message
        require(previous["role"] in ("user", "tool") or previous.get("prefix"), "Expected last role User or Tool")

    def parts(self, role):
        return {"text", "thinking"} if role == "assistant" else super().parts(role)

    def unknown(self, path):
        return Refused("Extra inputs are not permitted", 422, param=path)

    def error(self, refused):
        message = refused.message
        if refused.status == 422:
            where = ["body", *refused.param.split(".")]
            message = {"detail": [{"type": "extra_forbidden", "loc": where, "msg": message}]}
        return {"object": "error", "message": message, "type": "invalid_request_error", "param": None, "code": None}

    def reasoning(self, text):
        return {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": text}]}]}

    def whole(self, turn, body):
        reply = super().whole(turn, body)
        if turn.text:
            reply["choices"][0]["message"]["content"].append({"type": "text", "text": turn.text})
        return reply

    def call_deltas(self, calls):
        if calls:
            yield {"tool_calls": [delta["tool_calls"][0] for delta in super().call_deltas(calls)]}

    def new_call_id(self):
        return secrets.token_hex(5)[:9]
