"""Runs the library's chat, rerank and model list calls on the client's own loop."""

import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import orjson

from rotator.errors import ProviderError
from rotator.library import structured
from rotator.library.arguments import encode, take_options
from rotator.library.chunks import Chunks, Feed, StreamOwner
from rotator.library.engine import Engine
from rotator.library.objects import Completion, Fields, Ranking, wrap
from rotator.model.caller import DEFAULT_CALLER
from rotator.model.record import Record
from rotator.model.request import Request
from rotator.pipeline.context import Context
from rotator.pipeline.serve import serve
from rotator.pipeline.services import Services
from rotator.pipeline.stream import Stream

RERANK = "rerank"


class PreparedCall:
    """A request that is ready to send. It is made in its caller's thread, where the arguments are safe to read."""

    def __init__(self, route: str, parameters: Mapping[str, Any]) -> None:
        self._options, body = take_options(parameters)
        self._shape = None
        if structured.is_pydantic_class(shape := body.get("response_format")):
            self._shape, body["response_format"] = shape, structured.response_format(shape)
        if isinstance(bias := body.get("logit_bias"), Mapping):  # numpy's token ids cannot be keys in JSON
            body["logit_bias"] = {str(token): weight for token, weight in bias.items()}
        if not body.get("stream"):
            body.pop("stream", None)
        self._route, self._content = route, encode(body)

    async def complete(self, engine: Engine, owner: StreamOwner) -> Completion | Chunks:
        answer = await self._answer(engine)
        if isinstance(answer, Feed):
            engine.feeds.add(answer)
            return Chunks(answer, owner)
        completion = Completion(wrap(orjson.loads(answer)))
        if self._shape:
            structured.add_parsed(completion, self._shape)
        return completion

    async def rank(self, engine: Engine) -> Ranking:
        answer = await self._answer(engine)
        assert not isinstance(answer, Feed)
        return _ranking(answer)

    async def _answer(self, engine: Engine) -> bytes | Feed:
        services = await engine.open()  # the client's start-up does not count against the timeout
        return await self._options.apply(partial(self._send, services))

    async def _send(self, services: Services) -> bytes | Feed:
        request = Request(self._route, orjson.loads(self._content), self._options.headers, len(self._content))
        with contextlib.ExitStack() as cleanup:
            context = cleanup.enter_context(Context(services, Record(route=self._route)))
            answer = await serve(context, request)
            if isinstance(answer, Stream):
                cleanup.pop_all()  # the feed owns the request from here on
                return Feed(context, answer, self._options)
            return answer.body


async def list_models(engine: Engine) -> list[Fields]:
    services = await engine.open()
    await services.catalog.fetch_lists(engine.snapshot.remote)
    return [Fields(model) for model in await services.catalog.models(engine.snapshot, DEFAULT_CALLER, {})]


def _ranking(reply: bytes) -> Ranking:
    with contextlib.suppress(orjson.JSONDecodeError):
        answer = orjson.loads(reply)
        if isinstance(answer, dict) and isinstance(answer.get("results"), list):
            return Ranking(wrap(answer))
    raise ProviderError("The provider's reply holds no ranking.")
