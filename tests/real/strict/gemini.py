"""Gemini's own API."""

import base64
import json
import secrets

from pydantic.alias_generators import to_camel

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

FIELDS = names("contents systemInstruction tools toolConfig generationConfig safetySettings cachedContent")
SETTINGS = names(
    "temperature topP topK maxOutputTokens stopSequences candidateCount seed thinkingConfig mediaResolution "
    "responseMimeType responseSchema responseJsonSchema responseModalities"
)
PART_DATA = names("text inlineData fileData functionCall functionResponse")
# `parameters` is a subset of OpenAPI's schemas. `parametersJsonSchema` takes JSON Schema.
SCHEMA_KEYWORDS = names(
    "type format title description nullable enum items minItems maxItems properties required minProperties "
    "maxProperties minLength maxLength pattern example anyOf propertyOrdering default minimum maximum"
)
# What Google says to send for a call that Gemini did not make, as it stands or in base64.
PLACEHOLDERS = {"skip_thought_signature_validator", "context_engineering_is_the_way_to_go"}
PLACEHOLDERS |= {base64.b64encode(placeholder.encode()).decode() for placeholder in PLACEHOLDERS}
STATUSES = {401: "UNAUTHENTICATED", 404: "NOT_FOUND", 429: "RESOURCE_EXHAUSTED"}
USAGE = {"promptTokenCount": 900, "candidatesTokenCount": 40, "thoughtsTokenCount": 20, "totalTokenCount": 960}


class Gemini(StrictProvider):
    """Gemini 3, which signs the first call of each step and wants the signature back on that call."""

    name, model, wire = "gemini", "gemini-3-pro-preview", "gemini"
    route = "/v1beta/models/{model}:{method:generateContent|streamGenerateContent}"
    key_header = "x-goog-api-key"

    @property
    def base_path(self):
        return "/v1beta" if self.unknown_to_proxy else "/v1beta/openai"

    def streams(self, request, body):
        return request.match_info["method"] == "streamGenerateContent" and request.query.get("alt") == "sse"

    def fields(self, given, known, where=""):
        """Google takes each name in either case."""
        fields = {to_camel(name) if "_" in name else name: value for name, value in given.items()}
        self.only(fields, known, where)
        return fields

    def read(self, body, headers):
        body = self.fields(body, FIELDS | {"model"})
        self._thinking(body)
        config = self.fields(
            body.get("toolConfig", {}), names("functionCallingConfig includeServerSideToolInvocations")
        )
        conversation = Conversation(must_call=config.get("functionCallingConfig", {}).get("mode") == "ANY")
        for tool in body.get("tools", []):
            tool = self.fields(tool, names("functionDeclarations googleSearch urlContext codeExecution"), "tools")
            for function in tool.get("functionDeclarations", []):
                self._read_function(function, conversation)
        for part in body.get("systemInstruction", {}).get("parts", []):
            conversation.texts.append(self.fields(part, {"text"}, "system_instruction.parts")["text"])
        self._read_contents(body.get("contents"), conversation)
        return conversation

    def _thinking(self, body):
        given = body.get("generationConfig") or body.get("generation_config") or {}
        settings = self.fields(given, SETTINGS, "generation_config")
        require(settings.get("maxOutputTokens", 1) <= 65536, "maxOutputTokens must be from 1 to 65536.")
        known = names("includeThoughts thinkingBudget thinkingLevel")
        thinking = self.fields(settings.get("thinkingConfig", {}), known, "generation_config.thinking_config")
        both = {"thinkingBudget", "thinkingLevel"} <= thinking.keys()
        require(not both, "You can only set only one of thinking budget and thinking level.")
        require(thinking.get("thinkingBudget") != 0, "Budget 0 is invalid. This model only works in thinking mode.")
        level = thinking.get("thinkingLevel", "high")
        require(level.lower() in ("low", "high"), f"Thinking level {level} is not supported for this model.")
        return thinking

    def _read_function(self, function, conversation):
        known = names("name description parameters parametersJsonSchema response responseJsonSchema")
        function = self.fields(function, known, "function_declarations")
        require(matches(r"[a-zA-Z_][\w.:-]{0,63}", function["name"]), "Invalid function name.")
        require(not {"parameters", "parametersJsonSchema"} <= function.keys(), "Only one schema may be set.")
        if "parameters" in function:
            self._check_schema(function["parameters"])
        conversation.tools[function["name"]] = function.get("parameters") or function.get("parametersJsonSchema", {})

    def _check_schema(self, schema):
        schema = self.fields(schema, SCHEMA_KEYWORDS, "function_declarations.parameters")
        require(isinstance(schema.get("type", ""), str), "Proto field is not repeating, cannot start list.")
        require(schema.get("type", "").lower() != "array" or "items" in schema, "parameters.items: missing field.")
        for inner in (*schema.get("properties", {}).values(), *schema.get("anyOf", [])):
            self._check_schema(inner)
        if "items" in schema:
            self._check_schema(schema["items"])

    def _read_contents(self, contents, conversation):
        require(contents, "contents is not specified")
        waiting, unsigned = [], []
        for index, content in enumerate(contents):
            where, role = f"contents[{index}]", content.get("role", "user")
            self.only(content, names("role parts"), where)
            require(role in ("user", "model"), "Please use a valid role: user, model.")
            require(content["parts"], f"{where}.parts: contents.parts must not be empty.")
            parts = [self._read_part(part, conversation, f"{where}.parts") for part in content["parts"]]
            responses = [part["functionResponse"] for part in parts if "functionResponse" in part]
            if role == "user":
                self._read_responses(responses, waiting, conversation)
                waiting = []
            calls = [part for part in parts if "functionCall" in part]
            if calls:
                require(index > 0, "Please ensure that function call turn comes after a user turn.")
                if not calls[0].get("thoughtSignature"):
                    unsigned.append(where)
            elif role == "user" and not responses:
                unsigned.clear()  # only the turn under way is checked
            waiting += [part["functionCall"] for part in calls]
        self._read_responses([], waiting, conversation)
        require(not unsigned, f"Function call is missing a thought_signature in functionCall parts: {unsigned}")

    def _read_part(self, part, conversation, where):
        part = self.fields(part, PART_DATA | {"thought", "thoughtSignature"}, where)
        require(len(part.keys() & PART_DATA) == 1, f"{where}: oneof field 'data' must have one initialized field")
        signature = part.get("thoughtSignature")
        if signature and signature not in PLACEHOLDERS:
            require(signature in self.issued, "Corrupted thought signature.")
            conversation.signatures.add(signature)
        if "text" in part:
            conversation.texts.append(part["text"])
        elif "inlineData" in part:
            conversation.images.append(self.fields(part["inlineData"], names("mimeType data"), where)["data"])
        elif "functionCall" in part:
            self.only(part["functionCall"], names("id name args"), f"{where}.function_call")
            require(isinstance(part["functionCall"].get("args", {}), dict), f"Invalid value at '{where}.args'")
        return part

    def _read_responses(self, responses, calls, conversation):
        message = "Please ensure that the number of function response parts is equal to the number of call parts."
        require(len(responses) == len(calls), message)
        by_id = {call["id"]: call for call in calls if "id" in call}
        for response, call_in_order in zip(responses, calls, strict=True):
            self.only(response, names("id name response parts"), "function_response")
            require(isinstance(response["response"], dict), "Invalid value at 'function_response.response'")
            call = by_id.get(response.get("id"), call_in_order)
            require(response["name"] == call["name"], "function_response.name does not match the function call.")
            for part in response.get("parts", []):
                self._read_part(part, conversation, "function_response.parts")
            output = json.dumps(response["response"], ensure_ascii=False)
            conversation.results.append(Result(Call(call["name"], call.get("args", {})), output))

    def unknown(self, path):
        where, _, name = path.rpartition(".")
        place = f" at '{where}'" if where else ""
        return Refused(f'Invalid JSON payload received. Unknown name "{name}"{place}: Cannot find field.')

    def error(self, refused):
        status = STATUSES.get(refused.status, "INVALID_ARGUMENT")
        return {"error": {"code": refused.status, "message": refused.message, "status": status}}

    def whole(self, turn, body):
        parts = [{"text": turn.reasoning, "thought": True}] if self._thinking(body).get("includeThoughts") else []
        if turn.text:
            parts.append({"text": turn.text})
        calls = [{"functionCall": {"name": call.name, "args": call.arguments}} for call in turn.calls]
        signed = calls[0] if calls else parts[-1]
        signed["thoughtSignature"] = self.sign(turn.reasoning)
        return self._reply(secrets.token_urlsafe(16), parts + calls, finishReason="STOP")

    def events(self, turn, body):
        reply = self.whole(turn, body)
        reply_id, last = reply["responseId"], {"text": ""}
        for part in reply["candidates"][0]["content"]["parts"]:
            if "functionCall" in part:
                yield self._reply(reply_id, [part])
                continue
            if "thoughtSignature" in part:  # a text's signature comes after it, on an empty part
                last["thoughtSignature"] = part.pop("thoughtSignature")
            for piece in pieces(part["text"]):
                yield self._reply(reply_id, [part | {"text": piece}])
        yield self._reply(reply_id, [last], finishReason="STOP")

    def _reply(self, reply_id, parts, **finish):
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0} | finish
        return {"candidates": [candidate], "usageMetadata": USAGE, "modelVersion": self.model, "responseId": reply_id}
