"""A chat provider on a bad day: a share of its calls are refused, stall, or are cut.

Usage: python -m bench.faulty PORT '{"shares": {"503": 0.03, "429": 0.05, "stall": 0.03, "cut": 0.03}}'
"""

import asyncio
import json
import random
import sys
from collections import Counter

import orjson
from aiohttp import web

MEDIAN_SECONDS, SPREAD = 0.4, 0.4  # to the first output, which is log-normal
STALL_SECONDS = 30
WORDS_A_CHUNK, CHUNK_SECONDS = 8, 0.05


def words_for(question: str) -> list[str]:
    """The one right answer to a question, which begins with a seed and the answer's length."""
    seed, length = map(int, question.split(maxsplit=2)[:2])
    chance = random.Random(seed)
    return [f"{chance.randrange(4096):03x} " for _ in range(length - 1)] + ["end."]


def reply_to(messages: list[dict]) -> list[str]:
    """The model obeys: asked to go on, it repeats the end of its own turn that the user has quoted."""
    words = words_for(messages[0]["content"])
    if len(messages) == 1:
        return words
    written, asking = messages[1]["content"], messages[2]["content"] if messages[2:] else ""
    start = next(at for at in range(len(written) + 1) if written[at:] in asking)
    return ["".join(words)[start : len(written) + -len(written) % 4], *words[-(-len(written) // 4) :]]


def event(delta: dict, finish: str | None = None) -> bytes:
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    chunk = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}
    return b"data: %s\n\n" % orjson.dumps(chunk)


class Provider:
    def __init__(self, shares: dict[str, float]):
        self.shares, self.chance, self.calls = shares | {"none": 1 - sum(shares.values())}, random.Random(1), Counter()

    async def chat(self, request: web.Request) -> web.StreamResponse:
        words = reply_to(orjson.loads(await request.read())["messages"])
        (fault,) = self.chance.choices(list(self.shares), list(self.shares.values()))
        self.calls[fault] += 1
        if fault.isdigit():
            message = "Rate limit reached" if fault == "429" else "The server is overloaded"
            return web.json_response({"error": {"message": message}}, status=int(fault))
        chunks = ["".join(words[at : at + WORDS_A_CHUNK]) for at in range(0, len(words), WORDS_A_CHUNK)]
        cut_after = self.chance.randrange(len(chunks)) if fault == "cut" else None
        await asyncio.sleep(
            STALL_SECONDS if fault == "stall" else MEDIAN_SECONDS * self.chance.lognormvariate(0, SPREAD)
        )
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(event({"role": "assistant", "content": ""}))
        for number, text in enumerate(chunks):
            await response.write(event({"content": text}))
            await asyncio.sleep(CHUNK_SECONDS)
            if number == cut_after:
                request.transport.abort()
                return response
        await response.write(event({}, "stop") + b"data: [DONE]\n\n")
        return response

    async def stats(self, request: web.Request) -> web.Response:
        return web.json_response(self.calls)


if __name__ == "__main__":
    provider, app = Provider(**json.loads(sys.argv[2])), web.Application()
    app.add_routes([web.post("/v1/chat/completions", provider.chat), web.get("/stats", provider.stats)])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), print=None, handler_cancellation=True)
