"""A scripted provider, for the work that a static nginx reply cannot do."""

import asyncio
import math
import random
import sys
import time
from base64 import b64encode
from collections import Counter, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial

import orjson
import uvloop
from aiohttp import web

from bench import agent_turn, answers

USAGE = {"prompt_tokens": 250, "completion_tokens": 20, "total_tokens": 270}
KEY_HEADERS = ("Authorization", "x-api-key", "x-goog-api-key")
HEAD = {"id": "chatcmpl-1", "created": 1700000000, "model": answers.CHAT_MODEL}


def reply(body: dict, status: int = 200, headers: dict | None = None) -> web.Response:
    data = orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
    return web.Response(body=data, status=status, headers=headers, content_type="application/json")


def error(status: int, code: str, message: str, wait: int = 0) -> web.Response:
    body = {"error": {"message": message, "type": code, "code": code}}
    return reply(body, status, {"Retry-After": str(wait)} if wait else None)


def event(delta: dict | None, finish: str | None = None, **more: object) -> bytes:
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    return b"data: %b\n\n" % orjson.dumps(HEAD | {"object": "chat.completion.chunk", "choices": choices} | more)


def ending(usage: bool) -> list[bytes]:
    return [event({}, "stop"), *[event(None, usage=USAGE)] * usage, b"data: [DONE]\n\n"]


@cache
def whole_stream(count: int, usage: bool) -> bytes:
    return http_chunks([event({"content": answers.WORD})] * count + ending(usage))


@cache
def agent_stream(wire: str) -> bytes:
    return http_chunks(agent_turn.DIALECTS[wire].answer(agent_turn.ANSWER))


def http_chunks(events: list[bytes]) -> bytes:
    return b"".join(b"%x\r\n%b\r\n" % (len(data), data) for data in events)


@dataclass
class Provider:
    delay: float = 0  # seconds before each answer
    pace: float = 0  # seconds between a stream's chunks
    burst: bool = False  # a stream is one write, each event still its own HTTP chunk
    stepped: bool = False  # each chunk after a stream's first waits for a call to /step
    quota: tuple[int, float] | None = None  # calls for each key in any window of so many seconds
    cap: int = 2048  # inputs in one call
    floats_only: bool = False
    faults: float = 0  # share of calls that fail
    agent: bool = False  # answer a coding agent's turn, on all four wires

    def __post_init__(self):
        self.counts, self.keys, self.struck, self.wires = Counter(), Counter(), Counter(), Counter()
        self.recent = defaultdict(deque)
        self.steps, self.stepping = 0, asyncio.Event()

    def fault(self, texts: list[str]) -> bool:
        """No text fails more than twice, so some key can always answer."""
        if random.random() >= self.faults or any(self.struck[text] >= 2 for text in texts):
            return False
        self.struck.update(texts)
        self.counts["faults"] += 1
        return True

    def cuts(self, prompt: str) -> bool:
        """Whether this stream is to be cut half way."""
        if not self.faults or not answers.may_be_cut(prompt) or self.struck[prompt]:
            return False
        self.struck[prompt] = 2
        return True

    async def refusal(self, request: web.Request, texts: list[str]) -> web.Response | None:
        key = next(request.headers[name] for name in KEY_HEADERS if name in request.headers).removeprefix("Bearer ")
        self.counts["calls"] += 1
        self.keys[key] += 1
        if self.quota:
            (calls, window), recent, now = self.quota, self.recent[key], time.monotonic()
            while recent and recent[0] <= now - window:
                recent.popleft()
            if len(recent) >= calls:
                self.counts["refused"] += 1
                return error(429, "rate_limit_exceeded", "Rate limit", math.ceil(recent[0] + window - now))
            recent.append(now)
        if self.delay:
            await asyncio.sleep(self.delay)
        if not self.fault(texts):
            return None
        if random.random() < 0.5:
            return error(429, "rate_limit_exceeded", "Rate limit", wait=1)
        return error(random.choice([500, 502, 503]), "server_error", "The server had an error")

    async def chat(self, request: web.Request) -> web.StreamResponse:
        body = orjson.loads(await request.read())
        prompt, count = body["messages"][-1]["content"], body["max_tokens"]
        if (refused := await self.refusal(request, [prompt])) is not None:
            return refused
        if not body.get("stream"):
            message = {"role": "assistant", "content": "".join(answers.words(prompt, count))}
            choice = {"index": 0, "message": message, "finish_reason": "stop"}
            return reply(HEAD | {"object": "chat.completion", "choices": [choice], "usage": USAGE})
        usage = bool(body.get("stream_options", {}).get("include_usage"))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError):  # the gateway closes a stream when its caller leaves
            await response.prepare(request)
            await response.write(event({"role": "assistant", "content": ""}))
            if self.burst:  # a write for each event would make this server the slowest part
                request.transport.write(whole_stream(count, usage))
            elif await self.send_words(response, prompt, count):
                for data in ending(usage):
                    await response.write(data)
            elif request.transport:
                request.transport.close()
        return response

    async def send_words(self, response: web.StreamResponse, prompt: str, count: int) -> bool:
        """False if the stream is to be cut here, before its first word or half way."""
        if self.fault([prompt]):
            return False
        for index, word in enumerate(answers.words(prompt, count)):
            while self.stepped and self.steps < index:
                await self.stepping.wait()
            if index == count // 2 and self.cuts(prompt):
                return False
            await response.write(event({"content": word}))
            await asyncio.sleep(self.pace)
        return True

    async def agent_answer(self, wire: str, request: web.Request) -> web.StreamResponse:
        """A turn that lost a tool's result on the way is refused."""
        body = await request.read()
        if body.count(agent_turn.END_OF_FILE.encode()) != agent_turn.CALLS:
            return error(400, "invalid_request_error", "The turn did not arrive whole")
        self.wires[wire] += 1
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        if self.burst:
            await response.prepare(request)
            request.transport.write(agent_stream(wire))
            return response
        mark = agent_turn.mark_in(body)
        if (refused := await self.refusal(request, [mark])) is not None:
            return refused
        events = agent_turn.DIALECTS[wire].answer(answers.words(mark, agent_turn.SHORT_ANSWER))
        with suppress(ConnectionError):
            await response.prepare(request)
            for index, data in enumerate(events):
                if index == len(events) // 2 and self.cuts(mark) and request.transport:
                    request.transport.close()
                await response.write(data)
                await asyncio.sleep(self.pace)
        return response

    async def embeddings(self, request: web.Request) -> web.Response:
        body = orjson.loads(await request.read())
        texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
        if (refused := await self.refusal(request, texts)) is not None:
            return refused
        if len(texts) > self.cap:
            return error(400, "invalid_request_error", f"Too many inputs: the maximum is {self.cap}")
        if bad := [text for text in texts if text.startswith(answers.BAD)]:
            return error(400, "invalid_request_error", f"Invalid input: {bad[0]}")
        vectors = [answers.vector(body["model"], t, body.get("dimensions", answers.WIDTH)) for t in texts]
        if body.get("encoding_format") == "base64" and not self.floats_only:
            vectors = [b64encode(vector).decode() for vector in vectors]
        data = [{"object": "embedding", "index": i, "embedding": vector} for i, vector in enumerate(vectors)]
        tokens = sum(len(text) // 4 + 1 for text in texts)
        self.counts["billed"] += tokens
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return reply({"object": "list", "data": data, "model": body["model"], "usage": usage})

    async def step(self, _: web.Request) -> web.Response:
        self.steps += 1
        self.stepping.set()
        self.stepping.clear()
        return reply({})

    async def stats(self, _: web.Request) -> web.Response:
        counts = {name: self.counts[name] for name in ("calls", "refused", "faults", "billed")}
        return reply(counts | {"keys": self.keys, "wires": self.wires})


if __name__ == "__main__":
    provider = Provider(**orjson.loads(sys.argv[2]))
    app = web.Application(client_max_size=2**28)
    if provider.agent:
        for wire, dialect in agent_turn.DIALECTS.items():
            app.router.add_post(dialect.path.partition("?")[0], partial(provider.agent_answer, wire))
    else:
        app.router.add_post("/v1/chat/completions", provider.chat)
    app.router.add_post("/v1/embeddings", provider.embeddings)
    app.router.add_get("/step", provider.step)
    app.router.add_get("/stats", provider.stats)
    loop = uvloop.new_event_loop()
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None, backlog=4096, loop=loop)
