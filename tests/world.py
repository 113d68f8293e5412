"""The whole pipeline on the virtual clock, with a provider that is only a function."""

import asyncio
import contextlib
import json

from rotator import Settings
from rotator.clock import Clock
from rotator.failures.classify import Failure
from rotator.model.record import Record
from rotator.model.request import CHAT, Reply, Request
from rotator.pipeline.context import Context
from rotator.pipeline.serve import serve
from rotator.pipeline.services import Services
from rotator.pool.pool import Pool
from rotator.pool.state import State
from rotator.routing.snapshot import Snapshot
from rotator.store.changes import decode_entries
from tests import clock


def refusal(status, wait=None, message="no", **fields):
    body = json.dumps({"error": {"message": message, **fields}}).encode()
    return Failure(status, body, {"retry-after": str(wait)} if wait else {})


CUT = {"cut": "after one word"}  # returned in place of a reply's headers, it makes a stream break off
STORE_DELAY = (0.002, 0.015)  # seconds for a change to reach the other replicas


class FakeStream:
    """One word, and a moment later either the finish or the end of the connection."""

    def __init__(self, word, is_cut):
        deltas = [{"delta": {"content": word}}, *([] if is_cut else [{"delta": {}, "finish_reason": "stop"}])]
        self._events = [b"data: %s\n\n" % json.dumps({"choices": [{"index": 0, **delta}]}).encode() for delta in deltas]
        self._pause = 0

    async def read(self):
        await asyncio.sleep(self._pause)
        self._pause = 0.01
        return self._events.pop(0) if self._events else b""

    def close(self):
        self._events = []


class FakeTransports:
    """Every request goes to `answer(request, target, key)`, which returns the reply's headers or raises Failure."""

    http = None

    def __init__(self, answer):
        self._answer = answer

    async def choose(self, provider, route):
        return self

    async def send(self, request, target, key):
        headers = await self._answer(request, target, key)
        if request.body.get("stream"):
            return Reply(headers or {}, source=FakeStream(key.secret, headers is CUT))
        choice = {"message": {"content": key.secret}, "finish_reason": "stop"}
        usage = {"prompt_tokens": request.size // 4, "completion_tokens": 0}
        return Reply(headers or {}, json.dumps({"choices": [choice], "usage": usage}).encode())


def services_for(settings, answer, skew=0):
    """One replica, whose clock is `skew` seconds ahead."""
    return Services(Pool(State(Clock(lambda: clock.now() + skew)), Snapshot(settings)), FakeTransports(answer))


async def gossip(replicas, chance):
    """Do what a store does with changes, until cancelled: every replica hears them, their author too."""

    async def carry(journal):
        while await journal.urgent.wait():
            await asyncio.sleep(chance.uniform(*STORE_DELAY))
            texts = [entry.encode() for entry in journal.take().entries.values()]
            for listener in replicas:
                listener.pool.state.receive(decode_entries(texts))

    await asyncio.gather(*(carry(replica.pool.state.journal) for replica in replicas))


async def ask(services, model, text="hi", tokens=1, client="default", max_wait=None, **fields):
    """The key that answered."""
    with Context(services, Record(route=CHAT)) as context:
        context.identify(context.snapshot.callers[client])
        if max_wait is not None:
            context.settings = context.settings.model_copy(update={"max_wait": max_wait})
        body = {"model": model, "messages": [{"role": "user", "content": text}], **fields}
        reply = await serve(context, Request(CHAT, body, size=4 * tokens))
        if isinstance(reply, Reply):
            return json.loads(reply.body)["choices"][0]["message"]["content"]
        with contextlib.closing(reply):
            opening = await reply.read()
            while await reply.read():
                pass
        return json.loads(opening.removeprefix(b"data: "))["choices"][0]["delta"]["content"]


def provider(names, **section):
    return {"api_base": "http://127.0.0.1:1", "named_keys": {name: name for name in names}, **section}


class World:
    """One provider, `p`, whose keys are named after themselves. `upstream(key)` plays it."""

    def __init__(self, names, upstream=None, max_waiting=10_000, clients=(), **section):
        clients = {name: {"key": f"key-{name}"} for name in clients}
        settings = Settings(providers={"p": provider(names, **section)}, max_waiting=max_waiting, clients=clients)
        self.services = services_for(settings, self._answer)
        self.pool = self.services.pool
        self.upstream, self.calls, self.began = upstream or (lambda key: asyncio.sleep(0.1)), [], clock.now()

    async def _answer(self, request, target, key):
        self.calls.append((clock.now(), key.secret, request.size // 4))
        # These are true until `upstream` first waits.
        self.asking, self.body, self.tokens = request.body["messages"][0]["content"], request.body, request.size // 4
        return await self.upstream(key.secret)

    async def ask(self, tokens=1, model="m", **options):
        return await ask(self.services, f"p/{model}", tokens=tokens, **options)

    async def crowd(self, callers, each, **options):
        async def caller():
            return [await self.ask(**options) for _ in range(each)]

        return await asyncio.gather(*(caller() for _ in range(callers)))

    @property
    def elapsed(self):
        return clock.now() - self.began
