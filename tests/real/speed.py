"""The local model: texts a second against sentence-transformers in process, and a query's wait during a bulk job."""

import asyncio
import os
import random
import statistics
import time
from pathlib import Path

from sentence_transformers import SentenceTransformer

from tests.real.programs import LOCAL, MODELS, ORIGINAL, running_proxy

CALLERS, TEXTS, ROUNDS = 64, 640, 5
PROSE = """a proxy holds many keys and sends each request through one that still has room while the others rest
until their limits reset so callers see one address with steady answers about search weather music or history"""


def sentences(number):
    """Of 5 to 40 words. No two are the same, within a round or between rounds."""
    chance = random.Random(number)
    return [
        " ".join([str(number), str(i), *chance.choices(PROSE.split(), k=chance.randint(3, 38))]) for i in range(TEXTS)
    ]


async def query_waits(proxy):
    """Seconds for each of the queries that are sent, one at a time, while one request of long passages is embedded."""
    passages = [" ".join(sentences(100 + number)[:8]) for number in range(TEXTS)]
    job, waits = asyncio.create_task(proxy.embed(passages, LOCAL, encoding_format="base64")), []
    while not job.done():
        await asyncio.sleep(0.2)
        started = time.perf_counter()
        answer = await proxy.embed(f"which key has room, {len(waits)}", LOCAL)
        assert answer.status == 200, answer.text
        waits.append(time.perf_counter() - started)
    assert job.result().status == 200
    return waits


async def main():
    model = SentenceTransformer(ORIGINAL, device="cpu")

    async def caller(queue):
        for text in queue:
            answer = await proxy.embed(text, LOCAL, encoding_format="base64")
            assert answer.status == 200 and answer.json["usage"]["total_tokens"], answer.text

    async def through_the_proxy(texts):
        queue = iter(texts)
        await asyncio.gather(*(caller(queue) for _ in range(CALLERS)))

    async def once_per_text(texts):
        for text in texts:
            model.encode(text)

    async def batched(texts):
        model.encode(texts)

    rates = {through_the_proxy: [], once_per_text: [], batched: []}
    async with running_proxy(Path.home() / "state", **MODELS) as proxy:
        for way in rates:
            await way(sentences(ROUNDS)[:CALLERS])
        for number in range(ROUNDS):
            texts = sentences(number)
            for way, found in rates.items():
                started = time.perf_counter()
                await way(texts)
                found.append(TEXTS / (time.perf_counter() - started))
        waits = await query_waits(proxy)

    print(f"{ORIGINAL}, {os.cpu_count()} cores, {ROUNDS} rounds of {TEXTS} texts. Median texts a second (range):")
    names = (f"The proxy, {CALLERS} callers", "sentence-transformers, once per text", "sentence-transformers, batched")
    for name, found in zip(names, rates.values(), strict=True):
        print(f"  {name:38}{statistics.median(found):5.0f} ({min(found):.0f} to {max(found):.0f})")
    ours, single, batch = map(statistics.median, rates.values())
    print(f"The proxy is {ours / single:.2f}x once per text and {ours / batch:.2f}x batched.")
    print(
        f"A query during a bulk job: {statistics.median(waits):.2f} s; the slowest of {len(waits)}, {max(waits):.2f} s."
    )


if __name__ == "__main__":
    asyncio.run(main())
