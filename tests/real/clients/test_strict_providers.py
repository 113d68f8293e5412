"""The strict providers can refuse. Each answers a sound conversation, and refuses it once one thing is spoiled."""

import aiohttp
import pytest

from tests.real.strict.chat import Groq, Mistral, OpenAIChat
from tests.real.strict.gemini import Gemini
from tests.real.strict.messages import Opus, Sonnet
from tests.real.strict.provider import Call, Turn
from tests.real.strict.responses import OpenAIResponses

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
QUESTION = {"role": "user", "content": "Weather?"}
GONE = object()


def ask_for_weather(conversation):
    return Turn("I must look it up.", calls=[Call("weather", {"city": "Oslo"})])


async def post(provider, body):
    path = provider.route.partition("{")[0]
    if isinstance(provider, Gemini):
        path += f"{provider.model}:generateContent"
    headers = {provider.key_header: provider.key, "anthropic-version": "2023-06-01"}
    async with aiohttp.request("POST", provider.root + path, json=body, headers=headers) as reply:
        return reply.status, await reply.json()


async def chat_turn(provider):
    tool = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
    body = {"model": provider.model, "messages": [QUESTION], "tools": [tool]}
    _, reply = await post(provider, body)
    said = reply["choices"][0]["message"]
    body["messages"] += [said, {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "Sun"}]
    return body


async def responses_turn(provider):
    tool = {"type": "function", "name": "weather", "parameters": SCHEMA}
    body = {"model": provider.model, "input": [QUESTION], "tools": [tool], "include": ["reasoning.encrypted_content"]}
    _, reply = await post(provider, body)
    reasoning, call = reply["output"]
    body["input"] += [reasoning, call, {"type": "function_call_output", "call_id": call["call_id"], "output": "Sun"}]
    return body


async def messages_turn(provider):
    body = {"model": provider.model, "messages": [QUESTION], "tools": [{"name": "weather", "input_schema": SCHEMA}]}
    thinking = {"type": "adaptive"} if isinstance(provider, Opus) else {"type": "enabled", "budget_tokens": 2000}
    body |= {"max_tokens": 4000, "thinking": thinking}
    _, reply = await post(provider, body)
    result = {"type": "tool_result", "tool_use_id": reply["content"][1]["id"], "content": "Sun"}
    body["messages"] += [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [result]}]
    return body


async def gemini_turn(provider):
    tool = {"functionDeclarations": [{"name": "weather", "parameters": SCHEMA}]}
    body = {"contents": [{"role": "user", "parts": [{"text": "Weather?"}]}], "tools": [tool]}
    _, reply = await post(provider, body)
    result = {"functionResponse": {"name": "weather", "response": {"output": "Sun"}}}
    body["contents"] += [reply["candidates"][0]["content"], {"role": "user", "parts": [result]}]
    return body


SECOND_TURNS = {"openai": chat_turn, "responses": responses_turn, "anthropic": messages_turn, "gemini": gemini_turn}


def spoiled(value, path, new):
    """A copy of `value` with `new` at `path`. An index just past a list's end adds to the list."""
    step, _, rest = path.partition(".")
    if isinstance(value, list):
        index = int(step)
        inner = spoiled(value[index], rest, new) if rest else new
        return [item for item in (*value[:index], inner, *value[index + 1 :]) if item is not GONE]
    inner = spoiled(value[step], rest, new) if rest else new
    return {name: item for name, item in (value | {step: inner}).items() if item is not GONE}


FAULTS = [
    (OpenAIChat, "max_tokens", 100, "max_completion_tokens"),
    (OpenAIChat, "temperature", 0, "'temperature' is not supported"),
    (OpenAIChat, "top_k", 5, "Unknown parameter"),
    (OpenAIChat, "reasoning_effort", "max", "Unsupported value"),
    (OpenAIChat, "messages.1.tool_calls.0.id", "c" * 41, "Tool call id"),
    (OpenAIChat, "messages.1", GONE, "must answer a preceding"),
    (OpenAIChat, "messages.2", QUESTION, "did not have response"),
    (OpenAIChat, "messages.2.content", [{"type": "image_url", "image_url": {}}], "no 'image_url' part"),
    (OpenAIChat, "tools.0.function.name", "sky.weather", "Invalid function name"),
    (OpenAIChat, "tools.0.function.strict", True, "must be required"),
    (Groq, "messages.1.reasoning_content", "Hm", "unsupported"),
    (Groq, "messages.1.thinking_blocks", [], "unsupported"),
    (Groq, "prompt_cache_key", "a", "unsupported"),
    (Groq, "reasoning_effort", "minimal", "must be one of"),
    (Mistral, "messages.1.tool_calls.0.id", "call_12345", "Tool call id"),
    (Mistral, "messages.0.name", "ann", "extra_forbidden"),
    (Mistral, "messages.0.role", "developer", "invalid role"),
    (Mistral, "messages.3", QUESTION, "after role 'tool'"),
    (Mistral, "max_completion_tokens", 100, "extra_forbidden"),
    (OpenAIResponses, "max_tokens", 100, "Unknown parameter"),
    (OpenAIResponses, "input.0.content", [{"type": "text", "text": "Hi"}], "Invalid value"),
    (OpenAIResponses, "input.1.encrypted_content", "Zm9yZWlnbg==", "invalid_encrypted_content"),
    (OpenAIResponses, "input.1.encrypted_content", GONE, "not persisted"),
    (OpenAIResponses, "input.1.id", "rs_another", "invalid_encrypted_content"),
    (OpenAIResponses, "input.1.summary", GONE, "'summary'"),
    (OpenAIResponses, "input.2", QUESTION, "required following item"),
    (OpenAIResponses, "input.2.id", "toolu_1", "begins 'fc'"),
    (OpenAIResponses, "input.2.call_id", "c" * 65, "maximum length"),
    (OpenAIResponses, "input.3", GONE, "No tool output"),
    (Sonnet, "frequency_penalty", 0, "Extra inputs"),
    (Sonnet, "context_management", {}, "Extra inputs"),
    (Sonnet, "max_tokens", GONE, "missing"),
    (Sonnet, "max_tokens", 1000, "greater than `thinking.budget_tokens`"),
    (Sonnet, "temperature", 0.2, "only be set to 1"),
    (Sonnet, "thinking", {"type": "adaptive"}, "not supported"),
    (Sonnet, "tool_choice", {"type": "any"}, "forces tool use"),
    (Sonnet, "system", [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}] * 5, "maximum of 4"),
    (Sonnet, "messages.0.role", "system", "Unexpected role"),
    (Sonnet, "messages.0.content", " ", "non-whitespace"),
    (Sonnet, "messages.1.content.0", GONE, "Expected `thinking`"),
    (Sonnet, "messages.1.content.0.signature", "", "Invalid `signature`"),
    (Sonnet, "messages.1.content.0.thinking", "Other words.", "Invalid `signature`"),
    (Sonnet, "messages.1.content.1.id", "call|1", "should match pattern"),
    (Sonnet, "messages.2", QUESTION, "without `tool_result`"),
    (Opus, "thinking", {"type": "enabled", "budget_tokens": 2000}, "not supported"),
    (Opus, "top_k", 5, "deprecated"),
    (Opus, "messages.1.content.0.signature", "Zm9yZWlnbg==", "Invalid `signature`"),
    (Gemini, "stream", True, "Unknown name"),
    (Gemini, "generationConfig", {"thinkingConfig": {"thinkingBudget": 9, "thinkingLevel": "low"}}, "only one of"),
    (Gemini, "tools.0.functionDeclarations.0.parameters.additionalProperties", False, "Unknown name"),
    (Gemini, "tools.0.functionDeclarations.0.parameters.properties.city.const", "Oslo", "Unknown name"),
    (Gemini, "contents.1.role", "assistant", "valid role"),
    (Gemini, "contents.1.parts.0.thoughtSignature", GONE, "missing a thought_signature"),
    (Gemini, "contents.1.parts.0.thoughtSignature", "Zm9yZWlnbg==", "Corrupted"),
    (Gemini, "contents.2", GONE, "number of function response parts"),
    (Gemini, "contents.2.parts.0.functionResponse.response", "Sun", "Invalid value"),
]


@pytest.mark.parametrize(("kind", "path", "value", "complaint"), FAULTS)
async def test_a_spoiled_request_is_refused(kind, path, value, complaint):
    async with kind(ask_for_weather) as provider:
        body = await SECOND_TURNS[provider.wire](provider)
        status, reply = await post(provider, body)
        assert status == 200, reply
        status, reply = await post(provider, spoiled(body, path, value))
    assert status in (400, 404, 422) and complaint in str(reply)
    assert len(provider.refusals) == 1
