"""A batcher on the virtual clock, with a provider that is only a function."""

import asyncio
import functools
import json
from types import SimpleNamespace

from rotator import Settings
from rotator.clock import Clock
from rotator.embeddings.batcher import Coalescer
from rotator.failures.classify import Failure
from rotator.model.record import Record
from rotator.model.request import EMBEDDINGS, Reply, Request
from rotator.pipeline.context import Context
from rotator.pipeline.services import Services
from rotator.pool.pool import Pool
from rotator.pool.state import State
from rotator.routing.snapshot import Snapshot
from tests import clock
from tests.provider import embedded, vector


def virtual(test):
    """Run a test on the virtual clock, and let the batches that it leaves behind end."""

    @functools.wraps(test)
    async def run(**arguments):
        await test(**arguments)
        await asyncio.sleep(1)

    return clock.virtual(run)


def refusal(status, message="Nope", headers=None):
    return Failure(status, json.dumps({"error": {"message": message}}).encode(), headers)


class Simulated:
    """`upstream(call)` may wait or raise a refusal. It may also return another body for the call to be answered by."""

    http = None

    def __init__(self, upstream=None, keys="ab", batch=None, limits=(), **settings):
        section = {"api_base": "http://127.0.0.1:1", "named_keys": {key: key for key in keys}, "embed_batch": batch}
        clients = {name: {"key": f"key-{name}"} for name in ("one", "two")}
        snapshot = Snapshot(Settings(providers={"p": section | dict(limits)}, clients=clients, **settings))
        self.services = Services(Pool(State(Clock(clock.now)), snapshot), self)
        self.batcher, self.upstream, self.calls = Coalescer(), upstream, []

    async def choose(self, provider, route):
        return self

    async def send(self, request, target, key):
        call = SimpleNamespace(key=key.secret, body=request.body, inputs=request.body["input"], answered=False)
        self.calls.append(call)
        await asyncio.sleep(0.05)
        body = (await self.upstream(call) if self.upstream else None) or request.body
        call.answered = True
        return Reply({}, json.dumps(embedded(body | {"model": "e"})).encode())

    async def embed(self, texts, client="default", **parameters):
        with Context(self.services, Record(route=EMBEDDINGS)) as context:
            context.identify(context.snapshot.callers[client])
            request = Request(EMBEDDINGS, {"model": "p/e", "input": texts, **parameters})
            return (await self.batcher.embed(context, request)).vectors

    async def right(self, texts, width=8, **options):
        return await self.embed(texts, **options) == [vector(text, width).tobytes() for text in texts]

    async def each(self, texts, **options):
        """One caller for each text: True for the right vector, or its error."""
        return await asyncio.gather(*(self.right([text], **options) for text in texts), return_exceptions=True)

    async def sizes(self, texts, **options):
        """Of the calls that it takes to embed these."""
        self.calls.clear()
        assert await self.right(texts, **options)
        return [len(call.inputs) for call in self.calls]
