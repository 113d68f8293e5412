"""A tool call with opaque state on each wire, and each dialect's SDK carrying it to the next turn."""

import json

from google import genai
from google.genai import types

from tests.harness import HI, NO_ROOTS
from tests.provider import DONE, USAGE, anthropic_events, chunk, completion, gemini, reply, stream

STATE = "T3BhcXVl+/9zdGF0ZQ=="
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
CITY = {"city": "Oslo"}
WIRES = {"chat": "openai", "responses": "responses", "messages": "anthropic", "gemini": "gemini"}
PATHS = {"chat": "/chat/completions", "responses": "/responses", "messages": "/messages", "gemini": "enerateContent"}
# The path and the body of a short question in each dialect, streamed.
ASKED = {
    "chat": ("/v1/chat/completions", {"model": "mock/m", "messages": HI, "stream": True}),
    "responses": ("/v1/responses", {"model": "mock/m", "input": "hi", "stream": True}),
    "messages": ("/v1/messages", {"model": "mock/m", "messages": HI, "stream": True}),
    "gemini": ("/v1beta/models/mock/m:streamGenerateContent?alt=sse", {"contents": [{"parts": [{"text": "hi"}]}]}),
}


def _chat():
    call = {
        "index": 0,
        "id": "call_1",
        "type": "function",
        "function": {"name": "weather", "arguments": json.dumps(CITY)},
    }
    thoughts = {"reasoning": "Hmm.", "reasoning_details": [{"type": "reasoning.encrypted", "data": STATE}]}
    events = [chunk({"role": "assistant", **thoughts}), chunk({"tool_calls": [call]}, "tool_calls", usage=USAGE), DONE]
    return completion({"content": None, "tool_calls": [call], **thoughts}, "tool_calls"), events


def _responses():
    thoughts = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": STATE}
    call = {
        "type": "function_call",
        "id": "fc_1",
        "call_id": "call_1",
        "name": "weather",
        "arguments": json.dumps(CITY),
    }
    whole = {"id": "resp_1", "object": "response", "model": "m", "status": "completed", "output": [thoughts, call]}
    events = [{"type": "response.created", "response": whole | {"status": "in_progress", "output": []}}]
    for index, item in enumerate(whole["output"]):
        events += [
            {"type": f"response.output_item.{step}", "output_index": index, "item": item} for step in ("added", "done")
        ]
    return whole, [*events, {"type": "response.completed", "response": whole}]


def _messages():
    thoughts = {"type": "thinking", "thinking": "Hmm.", "signature": STATE}
    call = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": CITY}
    start, *_, ending, stop = anthropic_events()
    events = [
        start,
        {"type": "content_block_start", "index": 0, "content_block": thoughts | {"thinking": "", "signature": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": "Hmm."}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "signature_delta", "signature": STATE}},
        {"type": "content_block_stop", "index": 0},
        {"type": "content_block_start", "index": 1, "content_block": call | {"input": {}}},
        {
            "type": "content_block_delta",
            "index": 1,
            "delta": {"type": "input_json_delta", "partial_json": json.dumps(CITY)},
        },
        {"type": "content_block_stop", "index": 1},
        ending | {"delta": {"stop_reason": "tool_use"}},
        stop,
    ]
    return start["message"] | {"content": [thoughts, call], "stop_reason": "tool_use"}, events


def _gemini():
    whole = gemini({"functionCall": {"name": "weather", "args": CITY}, "thoughtSignature": STATE}, finishReason="STOP")
    return whole, [whole]


def calling(wire):
    """A provider's step that thinks, and calls the tool."""
    whole, events = {"chat": _chat, "responses": _responses, "messages": _messages, "gemini": _gemini}[wire]()

    async def step(call):
        return await (stream(*events) if call.body.get("stream") or "stream" in call.path else reply(whole))(call)

    return step


def google_sdk(proxy, stack):
    options = {"base_url": proxy.root, "client_args": {"verify": NO_ROOTS}, "async_client_args": {"ssl": NO_ROOTS}}
    sdk = genai.Client(api_key=proxy.key or "unused", http_options=options).aio
    stack.push_async_callback(sdk.aclose)
    return sdk


class ChatAgent:
    """Each agent's `turn` gives the answer's text and its calls' arguments, and adds to its history."""

    def __init__(self):
        self.history = list(HI)

    async def turn(self, proxy, stack, model, streamed):
        tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
        request = {"model": model, "messages": self.history, "tools": tools, "reasoning_effort": "low"}
        if streamed:
            async with proxy.openai.chat.completions.stream(**request) as streaming:
                message = (await streaming.get_final_completion()).choices[0].message
        else:
            message = (await proxy.openai.chat.completions.create(**request)).choices[0].message
        for call in message.tool_calls or ():  # only the standard fields
            function = {"name": call.function.name, "arguments": call.function.arguments}
            self.history += [
                {"role": "assistant", "tool_calls": [{"id": call.id, "type": "function", "function": function}]},
                {"role": "tool", "tool_call_id": call.id, "content": "mild"},
            ]
        return message.content or "", [json.loads(call.function.arguments) for call in message.tool_calls or ()]


class ResponsesAgent(ChatAgent):
    async def turn(self, proxy, stack, model, streamed):
        tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
        request = {"model": model, "input": self.history, "tools": tools, "include": ["reasoning.encrypted_content"]}
        if streamed:
            async with proxy.openai.responses.stream(**request) as streaming:
                response = await streaming.get_final_response()
        else:
            response = await proxy.openai.responses.create(**request)
        calls = [item for item in response.output if item.type == "function_call"]
        if calls:
            self.history += [item.model_dump(exclude_none=True) for item in response.output]
            self.history += [{"type": "function_call_output", "call_id": c.call_id, "output": "mild"} for c in calls]
        return response.output_text, [json.loads(call.arguments) for call in calls]


class MessagesAgent(ChatAgent):
    async def turn(self, proxy, stack, model, streamed):
        request = {"model": model, "messages": self.history, "tools": [{"name": "weather", "input_schema": SCHEMA}]}
        request |= {"max_tokens": 4000, "thinking": {"type": "enabled", "budget_tokens": 1024}}
        if streamed:
            async with proxy.anthropic.messages.stream(**request) as streaming:
                message = await streaming.get_final_message()
        else:
            message = await proxy.anthropic.messages.create(**request)
        calls = [block for block in message.content if block.type == "tool_use"]
        if results := [{"type": "tool_result", "tool_use_id": call.id, "content": "mild"} for call in calls]:
            self.history += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
        return "".join(block.text for block in message.content if block.type == "text"), [call.input for call in calls]


class GeminiAgent:
    def __init__(self):
        self.history = [types.UserContent("hi")]

    async def turn(self, proxy, stack, model, streamed):
        tools = [{"function_declarations": [{"name": "weather", "parameters_json_schema": SCHEMA}]}]
        models, request = (
            google_sdk(proxy, stack).models,
            {"model": model, "contents": self.history, "config": {"tools": tools}},
        )
        if streamed:
            replies = [piece async for piece in await models.generate_content_stream(**request)]
        else:
            replies = [await models.generate_content(**request)]
        parts = [part for piece in replies for part in piece.candidates[0].content.parts]
        calls = [part.function_call for part in parts if part.function_call]
        if results := [types.Part.from_function_response(name=c.name, response={"output": "mild"}) for c in calls]:
            self.history += [types.ModelContent(parts), types.UserContent(results)]
        return "".join(part.text or "" for part in parts), [call.args for call in calls]


AGENTS = {"chat": ChatAgent, "responses": ResponsesAgent, "messages": MessagesAgent, "gemini": GeminiAgent}
