"""A provider with an undeclared limiter behind each model: those of the simulation, on a real clock."""

import asyncio
import random
import sys
import time
from typing import NamedTuple

import orjson
import uvloop
from aiohttp import web

from bench.upstream import HEAD, reply
from tests.pool.limiters import Provider
from tests.pool.saturation import CASES

TOLD = {"told nothing": (False, False), "Retry-After": (True, False), "all headers": (True, True)}


class Row(NamedTuple):
    """A limiter, and what it tells its callers."""

    limiter: str
    told: str

    @property
    def model(self) -> str:
        return f"limited-{list(CASES).index(self.limiter)}-{list(TOLD).index(self.told)}"


class Model:
    def __init__(self, row: Row, keys: list[str], accounts: int):
        self.case, self.began = CASES[row.limiter], 0.0
        self.provider = Provider(self.case.limiter, keys, accounts, *TOLD[row.told])

    async def answer(self, key: str, tokens: int) -> web.Response:
        self.began = self.began or time.monotonic()
        headers, refusal = self.provider.admit(key, tokens, time.monotonic() - self.began)
        if refusal:
            return reply({"error": {"message": refusal}}, 429, headers)
        try:
            await asyncio.sleep(self.case.call_seconds * (1 + self.case.spread * random.uniform(-1, 1)))
        finally:
            self.provider.limiter_of[key].end()
        choice = {"index": 0, "message": {"role": "assistant", "content": "ok"}, "finish_reason": "stop"}
        usage = {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
        return reply(HEAD | {"object": "chat.completion", "choices": [choice], "usage": usage}, headers=headers)


def application(keys: list[str], accounts: int, seconds: float) -> web.Application:
    rows = [Row(limiter, told) for limiter in CASES for told in TOLD]
    models = {row.model: Model(row, keys, accounts) for row in rows}

    async def chat(request: web.Request) -> web.Response:
        body = orjson.loads(await request.read())
        key = request.headers["Authorization"].removeprefix("Bearer ")
        return await models[body["model"]].answer(key, len(body["messages"][0]["content"]) // 4)

    async def stats(request: web.Request) -> web.Response:
        model = models[request.match_info["model"]]
        used = model.provider.share_used(seconds, model.case.call_seconds)
        return reply({"used": used, "refusals": model.provider.refusals_per_answer()})

    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", chat), web.get("/stats/{model}", stats)])
    return app


if __name__ == "__main__":
    app, loop = application(**orjson.loads(sys.argv[2])), uvloop.new_event_loop()
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None, backlog=4096, loop=loop)
