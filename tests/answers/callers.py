"""Each dialect's own SDK, assembling one streamed answer."""

import json
from typing import NamedTuple

import anthropic
import openai
from google.genai import errors

from tests.answers.scripted import Said
from tests.api.agents import SCHEMA, google_sdk
from tests.harness import HI

FAILURES = (openai.APIError, anthropic.APIError, errors.APIError, RuntimeError)  # the last, if no response completed


class Heard(NamedTuple):
    said: Said
    ids: set  # of the reply, as its events name it
    input_tokens: int | None


def _calls(arguments):
    return tuple(json.dumps(json.loads(one) if isinstance(one, str) else one) for one in arguments)


async def chat(proxy, model, **fields):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    request = {"model": model, "messages": HI, "tools": tools, "stream_options": {"include_usage": True}} | fields
    async with proxy.openai.chat.completions.stream(**request) as streaming:
        ids = {event.chunk.id async for event in streaming if event.type == "chunk"}
        completion = await streaming.get_final_completion()
    message, finish = completion.choices[0].message, completion.choices[0].finish_reason
    assert message.role == "assistant" and finish == ("tool_calls" if message.tool_calls else "stop")
    calls = _calls(call.function.arguments for call in message.tool_calls or ())
    said = Said(getattr(message, "reasoning_content", None) or "", message.content or "", calls)
    return Heard(said, ids, completion.usage and completion.usage.prompt_tokens)


async def responses(proxy, model, **fields):
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
    request = {"model": model, "input": "hi", "tools": tools, "reasoning": {"summary": "auto"}} | fields
    async with proxy.openai.responses.stream(**request) as streaming:
        events = [event async for event in streaming]
        response = await streaming.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for subject in ("output_item", "content_part", "reasoning_summary_part"):
        kinds = [event.type for event in events if event.type.startswith(f"response.{subject}.")]
        assert kinds == [f"response.{subject}.added", f"response.{subject}.done"] * (len(kinds) // 2)
    added = [event.item.id for event in events if event.type == "response.output_item.added"]
    assert added == [item.id for item in response.output]
    assert (
        "".join(event.delta for event in events if event.type == "response.output_text.delta") == response.output_text
    )
    thoughts = "".join(part.text for item in response.output if item.type == "reasoning" for part in item.summary)
    calls = _calls(item.arguments for item in response.output if item.type == "function_call")
    ids = {event.response.id for event in events if hasattr(event, "response")}
    return Heard(Said(thoughts, response.output_text, calls), ids, response.usage.input_tokens)


async def messages(proxy, model, **fields):
    request = {"model": model, "messages": HI, "tools": [{"name": "weather", "input_schema": SCHEMA}]}
    request |= {"max_tokens": 4000, "thinking": {"type": "enabled", "budget_tokens": 1024}} | fields
    async with proxy.anthropic.messages.stream(**request) as streaming:
        events = [event async for event in streaming]
        message = await streaming.get_final_message()
    frame = [event.type for event in events if event.type.endswith(("_start", "_stop"))]
    blocks = ["content_block_start", "content_block_stop"] * len(message.content)
    assert frame == ["message_start", *blocks, "message_stop"]
    thoughts, text = (
        "".join(getattr(one, kind) for one in message.content if one.type == kind) for kind in ("thinking", "text")
    )
    calls = _calls(block.input for block in message.content if block.type == "tool_use")
    assert message.stop_reason == ("tool_use" if calls else "end_turn")
    return Heard(Said(thoughts, text, calls), {message.id}, message.usage.input_tokens)


async def gemini(proxy, model, **fields):
    tools = [{"function_declarations": [{"name": "weather", "parameters_json_schema": SCHEMA}]}]
    config = {"tools": tools, "thinking_config": {"include_thoughts": True}} | fields
    replies = [
        one
        async for one in await proxy.google.models.generate_content_stream(model=model, contents="hi", config=config)
    ]
    assert [one.candidates[0].finish_reason for one in replies] == [None] * (len(replies) - 1) + ["STOP"]
    parts = [part for one in replies if one.candidates[0].content for part in one.candidates[0].content.parts]
    thoughts, text = (
        "".join(part.text or "" for part in parts if bool(part.thought) is kind) for kind in (True, False)
    )
    calls = _calls(part.function_call.args for part in parts if part.function_call)
    return Heard(
        Said(thoughts, text, calls), {one.response_id for one in replies}, replies[-1].usage_metadata.prompt_token_count
    )


CALLERS = {"chat": chat, "responses": responses, "messages": messages, "gemini": gemini}


def with_every_sdk(proxy, stack):
    proxy.google = google_sdk(proxy, stack)
    return proxy
