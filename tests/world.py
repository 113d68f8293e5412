"""The whole pipeline on the virtual clock, with a provider that is only a function."""

import asyncio
import json

from rotator import Settings
from rotator.clock import Clock
from rotator.failures.verdicts import Failure
from rotator.model.record import Record
from rotator.model.request import CHAT, Reply, Request
from rotator.pipeline.context import Context
from rotator.pipeline.serve import serve
from rotator.pipeline.services import Services
from rotator.pool.pool import Pool
from rotator.pool.state import State
from rotator.routing.snapshot import Snapshot
from tests import clock


def refusal(status, wait=None, message="no", **fields):
    body = json.dumps({"error": {"message": message, **fields}}).encode()
    return Failure(status, body, {"retry-after": str(wait)} if wait else {})


class FakeTransports:
    """Every request goes to `answer(request, target, key)`, which returns the reply's headers or raises Failure."""

    http = None

    def __init__(self, answer):
        self._answer = answer

    async def choose(self, provider, route):
        return self

    async def send(self, request, target, key):
        headers = await self._answer(request, target, key)
        choice = {"message": {"content": key.secret}, "finish_reason": "stop"}
        usage = {"prompt_tokens": request.size // 4, "completion_tokens": 0}
        return Reply(headers or {}, json.dumps({"choices": [choice], "usage": usage}).encode())


def services_for(settings, answer):
    return Services(Pool(State(Clock(clock.now)), Snapshot(settings)), FakeTransports(answer))


async def ask(services, model, text="hi", tokens=1, client="default", max_wait=None):
    """The key that answered."""
    with Context(services, Record(route=CHAT)) as context:
        context.identify(context.snapshot.callers[client])
        if max_wait is not None:
            context.settings = context.settings.model_copy(update={"max_wait": max_wait})
        body = {"model": model, "messages": [{"role": "user", "content": text}]}
        reply = await serve(context, Request(CHAT, body, size=4 * tokens))
    return json.loads(reply.body)["choices"][0]["message"]["content"]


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
        self.asking = request.body["messages"][0]["content"]  # true until `upstream` first waits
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
