"""One turn of a coding agent in each dialect: a request of 120 KB, and an answer of 200 chunks."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import orjson

CALLS = 30
ANSWER = [f"word{index} " for index in range(200)]  # LiteLLM breaks off a stream that repeats itself
SHORT_ANSWER = 20  # words in an answer that is paced, and follows from its request
END_OF_FILE = "end-of-file"

# In the proportions of a real agent's turn: 12 KB of instructions, 20 tools in 36 KB, and 30 results in the rest.
SYSTEM = "Work in small steps, and run the tests after each change.\n" * 205
SCHEMA = {
    "type": "object",
    "properties": {
        name: {"type": "string", "description": f"The {name} to use. Leave it out to keep the last call's."}
        for name in ("path", "pattern", "folder", "encoding", "reason")
    },
    "required": ["path"],
    "additionalProperties": False,
}
TOOLS = [
    {"name": f"tool_{index}", "description": "Reads a file and returns it with numbered lines.\n" * 24}
    for index in range(20)
]
REMARK = "I will read the next file."
ARGUMENTS = {"path": "src/parser.py"}
FILE = '    if line.startswith("#"):\n        continue\n' * 43 + END_OF_FILE
CALL_IDS = [f"call_{index:024}" for index in range(CALLS)]


def task(mark: str) -> str:
    """The mark makes a turn unlike any other."""
    return f"Ticket {mark}. Find out why the parser drops the last line, and mend it."


def mark_in(request: bytes) -> str:
    return re.search(rb"Ticket (\w+)\.", request)[1].decode()


def chat_request(model: str, prompt: str) -> dict:
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
    function = {"name": "tool_0", "arguments": orjson.dumps(ARGUMENTS).decode()}
    for call_id in CALL_IDS:
        call = {"id": call_id, "type": "function", "function": function}
        messages.append({"role": "assistant", "content": REMARK, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call_id, "content": FILE})
    tools = [{"type": "function", "function": tool | {"parameters": SCHEMA}} for tool in TOOLS]
    return {"model": model, "messages": messages, "tools": tools, "stream": True}


def responses_request(model: str, prompt: str) -> dict:
    items = [{"role": "user", "content": prompt}]
    call = {"type": "function_call", "name": "tool_0", "arguments": orjson.dumps(ARGUMENTS).decode()}
    for call_id in CALL_IDS:
        items.append({"role": "assistant", "content": REMARK})
        items.append(call | {"call_id": call_id})
        items.append({"type": "function_call_output", "call_id": call_id, "output": FILE})
    tools = [tool | {"type": "function", "parameters": SCHEMA, "strict": False} for tool in TOOLS]
    return {"model": model, "instructions": SYSTEM, "input": items, "tools": tools, "store": False, "stream": True}


def messages_request(model: str, prompt: str) -> dict:
    messages = [{"role": "user", "content": prompt}]
    for call_id in CALL_IDS:
        call = {"type": "tool_use", "id": call_id, "name": "tool_0", "input": ARGUMENTS}
        messages.append({"role": "assistant", "content": [{"type": "text", "text": REMARK}, call]})
        messages.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": FILE}]})
    tools = [tool | {"input_schema": SCHEMA} for tool in TOOLS]
    return {"model": model, "system": SYSTEM, "messages": messages, "tools": tools, "max_tokens": 4096, "stream": True}


def gemini_request(model: str, prompt: str) -> dict:
    contents = [{"role": "user", "parts": [{"text": prompt}]}]
    for call_id in CALL_IDS:
        call = {"id": call_id, "name": "tool_0"}
        contents.append({"role": "model", "parts": [{"text": REMARK}, {"functionCall": call | {"args": ARGUMENTS}}]})
        contents.append({"role": "user", "parts": [{"functionResponse": call | {"response": {"output": FILE}}}]})
    tools = [{"functionDeclarations": [tool | {"parametersJsonSchema": SCHEMA} for tool in TOOLS]}]
    return {"systemInstruction": {"parts": [{"text": SYSTEM}]}, "contents": contents, "tools": tools}


def data_event(data: dict) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(data)


def named_event(kind: str, **fields: object) -> bytes:
    return b"event: %b\n%b" % (kind.encode(), data_event({"type": kind} | fields))


def chat_answer(words: list[str]) -> list[bytes]:
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1700000000, "model": "m"}

    def chunk(delta: dict, finish: str | None = None) -> bytes:
        return data_event(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})

    usage = {"prompt_tokens": 30_000, "completion_tokens": len(words), "total_tokens": 30_000 + len(words)}
    ending = [chunk({}, "stop"), data_event(head | {"choices": [], "usage": usage}), b"data: [DONE]\n\n"]
    return [chunk({"role": "assistant", "content": ""}), *(chunk({"content": word}) for word in words), *ending]


def responses_answer(words: list[str]) -> list[bytes]:
    text = "".join(words)
    part = {"type": "output_text", "text": text, "annotations": []}
    item = {"id": "msg_1", "type": "message", "role": "assistant", "status": "completed", "content": [part]}
    head = {"id": "resp_1", "object": "response", "created_at": 1700000000, "model": "m"}
    usage = {"input_tokens": 30_000, "output_tokens": len(words), "total_tokens": 30_000 + len(words)}
    place = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
    events = [
        ("created", {"response": head | {"status": "in_progress", "output": []}}),
        ("output_item.added", {"output_index": 0, "item": item | {"status": "in_progress", "content": []}}),
        ("content_part.added", place | {"part": part | {"text": ""}}),
        *(("output_text.delta", place | {"delta": word, "logprobs": []}) for word in words),
        ("output_text.done", place | {"text": text}),
        ("content_part.done", place | {"part": part}),
        ("output_item.done", {"output_index": 0, "item": item}),
        ("completed", {"response": head | {"status": "completed", "output": [item], "usage": usage}}),
    ]
    return [
        named_event(f"response.{kind}", sequence_number=number, **fields)
        for number, (kind, fields) in enumerate(events)
    ]


def messages_answer(words: list[str]) -> list[bytes]:
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": []}
    return [
        named_event("message_start", message=message | {"usage": {"input_tokens": 30_000, "output_tokens": 1}}),
        named_event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
        *(named_event("content_block_delta", index=0, delta={"type": "text_delta", "text": word}) for word in words),
        named_event("content_block_stop", index=0),
        named_event("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": len(words)}),
        named_event("message_stop"),
    ]


def gemini_answer(words: list[str]) -> list[bytes]:
    def chunk(count: int, word: str) -> bytes:
        candidate = {"content": {"role": "model", "parts": [{"text": word}]}, "index": 0}
        if count == len(words):
            candidate["finishReason"] = "STOP"
        usage = {"promptTokenCount": 30_000, "candidatesTokenCount": count, "totalTokenCount": 30_000 + count}
        return data_event({"candidates": [candidate], "usageMetadata": usage, "modelVersion": "m", "responseId": "1"})

    return [chunk(count, word) for count, word in enumerate(words, 1)]


def chat_text(event: dict) -> str:
    return "".join(choice["delta"].get("content") or "" for choice in event["choices"])


def responses_text(event: dict) -> str:
    return event["delta"] if event["type"] == "response.output_text.delta" else ""


def messages_text(event: dict) -> str:
    return event["delta"]["text"] if event["type"] == "content_block_delta" else ""


def gemini_text(event: dict) -> str:
    parts = event["candidates"][0].get("content", {}).get("parts", [])
    return "".join(part.get("text", "") for part in parts)


@dataclass(frozen=True)
class Dialect:
    """How the turn is asked, answered and read back in one API."""

    path: str
    request: Callable[[str, str], dict]
    answer: Callable[[list[str]], list[bytes]]
    text: Callable[[dict], str]  # what one event adds to the answer
    ending: bytes  # only a finished answer has this


GEMINI_PATH = "/v1beta/models/{model}:streamGenerateContent?alt=sse"
DIALECTS = {
    "chat": Dialect("/v1/chat/completions", chat_request, chat_answer, chat_text, b"[DONE]"),
    "Responses": Dialect("/v1/responses", responses_request, responses_answer, responses_text, b"response.completed"),
    "Messages": Dialect("/v1/messages", messages_request, messages_answer, messages_text, b"message_stop"),
    "Gemini": Dialect(GEMINI_PATH, gemini_request, gemini_answer, gemini_text, b'"STOP"'),
}
