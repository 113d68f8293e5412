"""A scripted provider on loopback. It speaks OpenAI's, Anthropic's and Gemini's wires."""

import asyncio
import base64
import hashlib
import json
from dataclasses import dataclass

import numpy as np
from aiohttp import web

WORDS = ["Hello", " from", " upstream"]
USAGE = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}


@dataclass
class Seen:
    key: str
    path: str
    body: dict
    headers: dict
    request: web.BaseRequest
    dropped: bool = False

    @property
    def inputs(self):
        return self.body["input"]


class Provider:
    """`script[key]` (or `script["*"]`) is a step, or a list of steps that are used once each.

    A step takes the `Seen` call and gives a response, or None for the ordinary answer.
    """

    def __init__(self):
        self.calls, self.script = [], {}
        self.open, self.most_open = {}, {}

    async def start(self, port=0):
        self._handler = web.Server(self._handle, handler_cancellation=True)
        self._server = await asyncio.get_running_loop().create_server(self._handler, "127.0.0.1", port, backlog=2048)
        self.root = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self.url = self.root + "/v1"
        return self

    async def stop(self):
        self._server.close()
        await self._handler.shutdown(0.01)

    def keys(self):
        return [call.key for call in self.calls]

    async def _handle(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        key = headers.get("x-api-key") or headers.get("x-goog-api-key") or headers.get("api-key")
        key = key or headers.get("authorization", "").removeprefix("Bearer ")
        if request.content_type == "multipart/form-data":
            roomy = request.clone(client_max_size=2**26)
            body = {part.name: bytes(await part.read()) async for part in await roomy.multipart()}
        else:
            body = json.loads(await request.content.read() or "{}")
        call = Seen(key, request.path, body, headers, request)
        self.calls.append(call)
        self.open[key] = self.open.get(key, 0) + 1
        self.most_open[key] = max(self.most_open.get(key, 0), self.open[key])
        try:
            step = self.script.get(key) or self.script.get("*")
            if isinstance(step, list) and call.path.endswith("/models"):
                step = None  # a list of models may be asked for at any time, so it uses up no step
            step = step.pop(0) if isinstance(step, list) and step else step
            response = await step(call) if step else None
            return await answer(call) if response is None else response
        except (asyncio.CancelledError, ConnectionError):
            call.dropped = True
            raise asyncio.CancelledError from None
        finally:
            self.open[key] -= 1


def reply(body, status=200, headers=None):
    async def step(call):
        text = body if isinstance(body, str) else json.dumps(body)
        return web.Response(
            body=text.encode(), status=status, headers={"content-type": "application/json", **(headers or {})}
        )

    return step


def error(status, message="failed", headers=None, **fields):
    return reply({"error": {"message": message, **fields}}, status, headers)


def limited(seconds):
    return error(429, "Rate limit reached", {"retry-after": str(seconds)})


REVOKED = error(401, "Incorrect API key provided", code="invalid_api_key")


def after(delay, then=None):
    """Wait for some seconds, or for an event, and go on."""

    async def step(call):
        await (delay.wait() if isinstance(delay, asyncio.Event) else asyncio.sleep(delay))
        return await then(call) if then else None

    return step


def stream(*events, cut=False):
    """Events are dicts, raw text, seconds to pause, or asyncio events to wait for."""

    async def step(call):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(call.request)
        for event in events:
            if isinstance(event, int | float | asyncio.Event):
                await after(event)(call)
            elif isinstance(event, str):
                await response.write(event.encode())
            else:
                name = f"event: {event['type']}\n" if "type" in event else ""
                await response.write(f"{name}data: {json.dumps(event)}\n\n".encode())
        if cut:
            await asyncio.sleep(0.05)
            call.request.transport.abort()
        return response

    return step


DONE = "data: [DONE]\n\n"


def chunk(delta=None, finish=None, **fields):
    choice = {
        "index": 0,
        "delta": {"content": delta} if isinstance(delta, str) else delta or {},
        "finish_reason": finish,
    }
    return {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice], **fields}


OPENING = chunk({"role": "assistant", "content": ""})


def completion(message, finish="stop", usage=USAGE):
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}
    return {"id": "c1", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice], "usage": usage}


def vector(text, width=8, model="e"):
    seed = int.from_bytes(hashlib.sha256(json.dumps([model, text]).encode()).digest()[:8])
    return np.random.default_rng(seed).standard_normal(width).astype("<f4")


def embedded(body, floats=False):
    width = body.get("dimensions") or body.get("output_dimension") or 8
    packed = not floats and "base64" in (body.get("encoding_format"), body.get("embedding_type"))
    vectors = [vector(text, width, body["model"]) for text in body["input"]]
    data = [
        {"object": "embedding", "index": i, "embedding": base64.b64encode(v).decode() if packed else v.tolist()}
        for i, v in enumerate(vectors)
    ]
    tokens = sum(len(text) + 1 for text in body["input"])
    return {
        "object": "list",
        "data": data,
        "model": body["model"],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def anthropic_events(words=WORDS, usage=None):
    usage = usage or {"input_tokens": 7, "output_tokens": 3}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": [], "stop_reason": None}
    return [
        {"type": "message_start", "message": message | {"usage": usage | {"output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": word}} for word in words),
        {"type": "content_block_stop", "index": 0},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "end_turn"},
            "usage": {"output_tokens": usage["output_tokens"]},
        },
        {"type": "message_stop"},
    ]


def response_events(call):
    tag = hashlib.sha256(f"{call.key}{id(call)}".encode()).hexdigest()[:12]
    text = {"type": "output_text", "text": "".join(WORDS), "annotations": []}
    reasoning = {"type": "reasoning", "id": f"rs_{tag}", "summary": [], "encrypted_content": f"sealed-{tag}"}
    message = {"type": "message", "id": f"msg_{tag}", "role": "assistant", "status": "completed", "content": [text]}
    base = {"id": f"resp_{tag}", "object": "response", "created_at": 1, "model": "m", "error": None, "output": []}
    usage = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}
    place = {"item_id": message["id"], "output_index": 1, "content_index": 0}
    events = [
        {"type": "response.created", "response": base | {"status": "in_progress"}},
        {"type": "response.output_item.added", "output_index": 0, "item": reasoning},
        {"type": "response.output_item.added", "output_index": 1, "item": message | {"content": []}},
        {"type": "response.content_part.added", **place, "part": text | {"text": ""}},
        *({"type": "response.output_text.delta", **place, "delta": word, "logprobs": []} for word in WORDS),
        {
            "type": "response.completed",
            "response": base | {"status": "completed", "output": [reasoning, message], "usage": usage},
        },
    ]
    return [event | {"sequence_number": number} for number, event in enumerate(events)]


def gemini(*parts, **fields):
    usage = {"promptTokenCount": 7, "candidatesTokenCount": 3, "totalTokenCount": 10}
    return {"candidates": [{"content": {"role": "model", "parts": list(parts)}, **fields}], "usageMetadata": usage}


async def answer(call):
    path, body, text = call.path, call.body, "".join(WORDS)
    if path.endswith("/chat/completions"):
        whole = completion({"content": text})
        usage = [chunk(choices=[], usage=USAGE)] if (body.get("stream_options") or {}).get("include_usage") else []
        events = [OPENING, *map(chunk, WORDS), chunk(finish="stop"), *usage, DONE]
    elif path.endswith("/completions"):
        base = {"id": "c1", "object": "text_completion", "created": 1, "model": "m"}
        pieces = [*((word, None) for word in WORDS), ("", "stop")]
        events = [*(base | {"choices": [{"index": 0, "text": t, "finish_reason": f}]} for t, f in pieces), DONE]
        whole = base | {"choices": [{"index": 0, "text": text, "finish_reason": "stop"}], "usage": USAGE}
    elif path.endswith("/messages"):
        events = anthropic_events()
        content = {"content": [{"type": "text", "text": text}], "usage": {"input_tokens": 7, "output_tokens": 3}}
        whole = events[0]["message"] | content | {"stop_reason": "end_turn"}
    elif path.endswith("/responses"):
        events = response_events(call)
        whole = events[-1]["response"]
    elif "enerateContent" in path:
        events = [*(gemini({"text": word}) for word in WORDS), gemini({"text": ""}, finishReason="STOP")]
        return await (stream(*events) if "stream" in path else reply(gemini({"text": text}, finishReason="STOP")))(call)
    elif path.endswith("/embeddings"):
        return await reply(embedded(body))(call)
    elif path.endswith("/count_tokens"):
        return await reply({"input_tokens": 4242})(call)
    elif path.endswith("/models"):
        return await reply({"data": [{"id": "m", "created": 5}, {"id": "e"}]})(call)
    else:
        return await error(404, "Unknown URL")(call)
    return await (stream(*events) if body.get("stream") else reply(whole))(call)
