"""Single requests, each checked against its own right answer."""

import asyncio
from base64 import b64decode
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

import numpy as np
import orjson

from bench import answers
from bench.rig import Rig, Server


class Wrong(Exception):
    """A 200 that is not the answer to this request."""


class Failed(Exception):
    """Any other status. Its arguments are the status and the body."""


class Broken(Exception):
    """A stream that ended with an error event."""


def chat_body(prompt: str, words: int = 20, model: str = answers.CHAT_MODEL, **more: object) -> dict:
    return {"model": model, "messages": [{"role": "user", "content": prompt}], "max_tokens": words} | more


def encode(server: Server, body: dict) -> bytes:
    return orjson.dumps(body | {"model": server.prefix + body["model"]})


async def post(rig: Rig, server: Server, path: str, data: bytes) -> list[bytes]:
    """The reply in pieces: joining a large one here would stall whatever else is being timed."""
    async with rig.http.post(f"{server.url}/v1/{path}", data=data, headers=server.headers) as reply:
        if reply.status != 200:
            raise Failed(reply.status, await reply.text())
        return [piece async for piece in reply.content.iter_any()]


def check_chat(pieces: list[bytes], expected: str) -> None:
    if (said := orjson.loads(b"".join(pieces))["choices"][0]["message"]["content"]) != expected:
        raise Wrong(f"{said!r} for {expected!r}")


def check_vectors(pieces: list[bytes], body: dict) -> int:
    """Returns the tokens charged."""
    reply = orjson.loads(b"".join(pieces))
    if [item["index"] for item in reply["data"]] != list(range(len(body["input"]))):
        raise Wrong("vectors are missing or out of order")
    for item, text in zip(reply["data"], body["input"], strict=True):
        got, packed = item["embedding"], body["encoding_format"] == "base64"
        if isinstance(got, str) != packed:
            raise Wrong("not the encoding asked for")
        got = np.frombuffer(b64decode(got), "<f4") if packed else np.array(got, "<f4")
        if not np.array_equal(got, answers.vector(body["model"], text, body.get("dimensions", answers.WIDTH))):
            raise Wrong(f"not the vector of {text!r}")
    return reply["usage"]["prompt_tokens"]


async def chat(rig: Rig, server: Server, prompt: str) -> None:
    pieces = await post(rig, server, "chat/completions", encode(server, chat_body(prompt)))
    check_chat(pieces, "".join(answers.words(prompt, 20)))


async def embed(rig: Rig, server: Server, texts: list[str], **options: object) -> int:
    body = {"model": answers.EMBED_MODEL, "input": texts, "encoding_format": "base64"} | options
    return check_vectors(await post(rig, server, "embeddings", encode(server, body)), body)


async def stream(rig: Rig, server: Server, prompt: str, count: int) -> AsyncIterator[str]:
    """Yields each word as it arrives."""
    due, done = answers.words(prompt, count)[::-1], False
    data = encode(server, chat_body(prompt, count, stream=True))
    async with rig.http.post(f"{server.url}/v1/chat/completions", data=data, headers=server.headers) as reply:
        if reply.status != 200:
            raise Failed(reply.status, await reply.text())
        async for line in reply.content:
            if not line.startswith(b"data: ") or (done := line.startswith(b"data: [DONE]")):
                continue
            if "error" in (event := orjson.loads(line[6:])):
                raise Broken(event["error"]) if len(due) < count else Failed(200, event["error"])
            if word := event["choices"] and event["choices"][0]["delta"].get("content"):
                if not due or word != due.pop():
                    raise Wrong(f"{word!r} in the answer to {prompt!r}")
                yield word
    if due or not done:
        raise Wrong("the stream ended early, with no error event")


async def crowd(callers: int, call: Callable[..., Awaitable], items: Iterable) -> list:
    """Work through `items` with so many callers. A call's exception is its result."""
    queue, outcomes = enumerate(items), {}

    async def caller() -> None:
        for index, item in queue:
            try:
                outcomes[index] = await call(item)
            except Exception as problem:
                outcomes[index] = problem

    await asyncio.gather(*(caller() for _ in range(callers)))
    return [outcomes[index] for index in range(len(outcomes))]


def successes(outcomes: list) -> int:
    problems = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    if problems:
        print(f"  first of {len(problems)} problems: {problems[0]!r:.300}")
    return len(outcomes) - len(problems)
