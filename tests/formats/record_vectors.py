"""Writes fixtures/vectors-v1.db with release 0.2: `PYTHONPATH=CHECKOUT python THIS_FILE`, at commit 9d42fc0.

A vector's place in the cache depends on the provider's address and the model's folder. So the provider is the
simulated one, whose address is fixed, and the folder's name is relative.
"""

import asyncio
import contextlib
import shutil
import tempfile
from pathlib import Path

import orjson

from rotator.model.request import Reply
from rotator.transports.local import LocalModels
from tests import tiny_model
from tests.embeddings.checks import numbered
from tests.embeddings.simulated import Simulated

FIXTURE = Path(__file__).resolve().parent / "fixtures" / "vectors-v1.db"
GOOD, ZERO = numbered(20, "good"), ["sick"]  # of p/e
BEFORE, AFTER = numbered(20, "before"), ["after"]  # of p/changed, which began to shout between them
SHORT, LONG = "red green blue cat", "red green blue cat dog dog"  # of local/tiny, which reads four words


class WithDisk(Simulated):
    """A simulated provider beside a real local model, with the model and the cache in the working folder."""

    def __init__(self):
        tiny_model.build("tiny", files={"sentence_bert_config.json": {"max_seq_length": 6}})
        super().__init__(state_dir=Path.cwd(), local_models=["tiny"])
        self.local, self.sick = LocalModels(), False

    async def choose(self, provider, route):
        return self.local if provider.wire == "local" else self

    async def send(self, request, target, key):
        if self.sick:
            return Reply({}, orjson.dumps({"data": [{"embedding": [0.0] * 8}]}))
        return await super().send(request, target, key)

    async def aclose(self):
        await self.batcher.aclose()
        await self.local.aclose()


async def shouting(call):
    return call.body | {"input": [text.upper() for text in call.inputs]}


async def record():
    async with contextlib.aclosing(WithDisk()) as world:
        await world.embed(GOOD)
        await world.embed(BEFORE, model="p/changed")
        world.upstream = shouting
        await world.embed(AFTER, model="p/changed")
        await world.embed([SHORT, LONG], model="local/tiny")
        await world.embed([LONG], model="local/tiny", truncate=True)
        world.sick = True
        await world.embed(ZERO)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        asyncio.run(record())
        shutil.copyfile("vectors.db", FIXTURE)
