"""A provider keeps its own bill, under random requests to two replicas. Our count is held against it."""

import asyncio
import contextlib
import json
import random

import aiohttp
import pytest
from aiohttp import web

from tests.harness import until
from tests.limits.support import billing, cut_off, quota
from tests.provider import DONE, chunk, error

BUDGET, TOKEN = 1.0, 1e-5  # dollars
MAX_PROMPT = 2000  # characters


class BillingProvider:
    """It bills the prompt and each token that it makes, whether or not anyone gets to hear of that."""

    def __init__(self, chance, faults, characters_a_token):
        self.tokens, self._chance, self._faults, self._characters = 0, chance, faults, characters_a_token

    async def __call__(self, call):
        body, fault = call.body, self._chance.choice([*self._faults, *[None] * 8])
        if fault in (429, 500):
            return await error(fault, headers={"retry-after": "0"})(call)
        prompt = len(body["messages"][0]["content"]) // self._characters + 1
        output = min(self._chance.choice([10, 500, 3000]), body.get("max_tokens") or 10**6) * body.get("n", 1)
        self.tokens += prompt
        if body.get("stream") and fault != "empty":
            return await self._stream(call, prompt, output, is_cut=fault == "cut")
        self.tokens += output
        await asyncio.sleep(self._chance.uniform(0, 0.03))
        message, finish = ({"content": None}, None) if fault == "empty" else (None, "stop")
        return await billing(prompt, output, message, finish=finish)(call)

    async def _stream(self, call, prompt, output, is_cut):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(call.request)
        for start in range(0, output, 200):
            self.tokens += (tokens := min(200, output - start))
            await response.write(f"data: {json.dumps(chunk('word' * tokens))}\n\n".encode())
            await asyncio.sleep(0.002)
            if is_cut and 2 * start > output:
                call.request.transport.abort()
                return response
        usage = {"prompt_tokens": prompt, "completion_tokens": output}
        for event in chunk(finish="stop"), chunk(choices=[], usage=usage):
            await response.write(f"data: {json.dumps(event)}\n\n".encode())
        await response.write(DONE.encode())
        return response


async def ask_until_refused(proxy, chance, *, may_hang_up):
    """Returns the least that the refused request could have been sent with, in dollars."""
    while True:
        text, is_streamed = "1" * chance.randrange(MAX_PROMPT), chance.random() < 0.5
        body = {"model": "mock/m", "messages": [{"role": "user", "content": text}], "stream": is_streamed}
        body |= chance.choice([{}, {"max_tokens": 300}, {"max_tokens": 4000}, {} if is_streamed else {"n": 3}])
        patience = chance.uniform(0.002, 0.03) if may_hang_up and chance.random() < 0.1 else 60
        with contextlib.suppress(TimeoutError):
            answer = await proxy.post("/v1/chat/completions", body, timeout=aiohttp.ClientTimeout(patience))
            if "client_limit_exceeded" in answer.text:
                return (len(json.dumps(body)) / 4 + body.get("max_tokens", 3)) * TOKEN


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("is_reported", [True, False], ids=["usage is reported", "cuts, hang-ups and a kill"])
async def test_we_count_the_bill_and_it_never_passes_the_budget(metered, provider, quick_expiry, seed, is_reported):
    chance = random.Random(seed)
    theirs = BillingProvider(
        chance, [429, 500, "empty", *([] if is_reported else ["cut"] * 2)], 1 if is_reported else 4
    )
    provider.script = {"*": theirs}
    one, two = [await metered(usd_per_day=BUDGET) for _ in range(2)]

    def callers(proxy):
        asking = (
            ask_until_refused(proxy, random.Random(chance.random()), may_hang_up=not is_reported) for _ in range(4)
        )
        return asyncio.gather(*asking)

    on_one, on_two = callers(one), callers(two)
    if not is_reported:
        await until(lambda: theirs.tokens * TOKEN > BUDGET / 20)
        cut_off(two)
        two.services.pool.close()
        on_two.cancel()
        await asyncio.gather(on_two, return_exceptions=True)
        on_two = callers(await metered(usd_per_day=BUDGET))
    refused = [*await on_one, *await on_two]

    async def has_settled():
        return not any(provider.open.values()) and not (await quota(one)).get("reserved")

    await until(has_settled)
    bill, left = theirs.tokens * TOKEN, (await quota(one))["left"]
    assert bill <= BUDGET + (MAX_PROMPT * 3 / 4 * TOKEN if is_reported else 0)
    assert BUDGET - left >= min(bill, BUDGET) - 1e-6
    assert left < min(refused)
    if is_reported:
        await until(lambda: not two.services.store._committer.unsaved() and not two.services.observers._timer)
        [row] = (await one.get("/admin/usage")).json["usage"]
        assert row["cost"] == pytest.approx(bill, rel=0.001)
