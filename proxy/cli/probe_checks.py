"""The checks that `rotator probe` runs. Each returns if it passes, or raises FailedError or UnsupportedError."""

import asyncio
import base64
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

Json = dict[str, Any]

CHAT, LEGACY = "chat/completions", "completions"
# Counting has one right continuation and runs well past the token limit.
COUNT: dict[str, Json] = {
    CHAT: {"messages": [{"role": "user", "content": "Continue this list up to 100: 1, 2, 3, 4, 5,"}]},
    LEGACY: {"prompt": "1, 2, 3, 4, 5,"},
}
ROOMY = 64  # tokens, for replies that should end by themselves
SHORT: Json = {
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "max_tokens": ROOMY,
}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": CITY}
WEATHER: Json = {
    "messages": [{"role": "user", "content": "Request get_weather for Paris."}],
    "tools": [{"type": "function", "function": TOOL}],
    "max_tokens": ROOMY,
}
WITH_USAGE: Json = {"stream": True, "stream_options": {"include_usage": True}}
# The lengths differ, to expose a server that includes padding tokens when it pools a batch.
TEXTS = ["A cat.", "Interest rates rose again in the third quarter, to the surprise of nobody.", "Déjà vu"]
TOLERANCE = 0.02  # of a vector's length: above half-precision noise, far below the gap between two texts


class FailedError(Exception):
    """The endpoint did something wrong."""


class UnsupportedError(Exception):
    """The endpoint or the model does not offer what the check needs."""


class RefusedError(FailedError):
    """The endpoint answered 400 or 422. That is a failure for a plain request, but fair for an optional feature."""


@dataclass
class ProbeReply:
    """One successful reply from the endpoint."""

    body: Json  # assembled, if it was streamed
    chunks: list[tuple[float, Json]] = field(default_factory=list)  # (seconds since the request, chunk), if streamed


@dataclass
class ProbeTarget:
    """The endpoint under test, with the models to ask for and the requests already sent."""

    send: Callable[[str, Json], Awaitable[ProbeReply]]
    model: str
    embedding_model: str | None
    chat_fields: Json
    _calls: dict[str, asyncio.Future[ProbeReply]] = field(default_factory=dict)

    async def post(self, route: str, body: Json, *, again: bool = False) -> ProbeReply:
        """Sends a request, or reuses the outcome of an identical one, since requests cost money.

        With `again`, the request is sent a second time, and that outcome is remembered separately.
        """
        name = json.dumps([route, body, again], sort_keys=True)
        if name not in self._calls:
            self._calls[name] = asyncio.ensure_future(self.send(route, body))
        return await self._calls[name]


def checks(endpoint: ProbeTarget) -> dict[str, Callable[[], Awaitable[object]]]:
    """Returns every check by name, in the order in which they run."""
    table: dict[str, Callable[[], Awaitable[object]]] = {}
    for name, route in (("chat", CHAT), ("completions", LEGACY)):
        for suffix, check in _GENERATION.items():
            table[f"{name} {suffix}".strip()] = partial(check, endpoint, route)
    return table | {name: partial(other, endpoint) for name, other in _OTHERS.items()}


async def speed(endpoint: ProbeTarget) -> tuple[float, float | None]:
    """Returns a chat stream's seconds to first output, and its tokens per second after that, if known.

    Call it only after the "chat stream" check has passed.
    """
    reply = await _stream(endpoint, CHAT)
    times = [at for at, chunk in reply.chunks if any(map(_output, chunk.get("choices") or ()))]
    usage, span = reply.body.get("usage"), times[-1] - times[0]
    tokens = usage.get("completion_tokens") if isinstance(usage, dict) else None
    return round(times[0], 3), round((tokens - 1) / span, 1) if isinstance(tokens, int) and span else None


def _expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise FailedError(otherwise)


def _choice(reply: ProbeReply) -> Any:
    return reply.body["choices"][0]


def _output(choice: Json) -> Any:
    """Returns a choice's text, or else its reasoning, on which a thinking model may spend all of its few tokens."""
    message = choice.get("message") or choice.get("delta") or choice
    return next(filter(None, map(message.get, ("content", "text", "reasoning_content", "reasoning"))), "")


async def _optional(call: Awaitable[ProbeReply]) -> ProbeReply:
    """Awaits a request for an optional feature, for which a 400 or 422 means unsupported and not failed."""
    try:
        return await call
    except RefusedError as error:
        raise UnsupportedError(str(error)) from None


async def _ask(endpoint: ProbeTarget, route: str, *, again: bool = False, **fields: Any) -> ProbeReply:
    body = {"model": endpoint.model, "temperature": 0, "max_tokens": 24} | COUNT[route] | fields
    if route == LEGACY:
        return await _optional(endpoint.post(route, body, again=again))
    body = {key: value for key, value in (body | endpoint.chat_fields).items() if value is not None}
    return await endpoint.post(route, body, again=again)


async def _whole(endpoint: ProbeTarget, route: str) -> ProbeReply:
    reply = await _ask(endpoint, route)
    _expect(_output(_choice(reply)), "the reply has no text")
    _expect(route == LEGACY or _choice(reply)["message"].get("role") == "assistant", "no assistant role")
    return reply


async def _stream(endpoint: ProbeTarget, route: str) -> ProbeReply:
    try:
        reply = await _optional(_ask(endpoint, route, **WITH_USAGE))
    except UnsupportedError:  # some hosts stream, but refuse stream_options
        reply = await _ask(endpoint, route, stream=True)
    pieces = [piece for _, chunk in reply.chunks for piece in chunk.get("choices") or ()]
    _expect(any(map(_output, pieces)), "the stream has no text")
    roles = [(piece.get("delta") or {}).get("role") for piece in pieces]
    _expect(route == LEGACY or "assistant" in roles, "no assistant role, which the Node SDK needs")
    return reply


async def _same(endpoint: ProbeTarget, route: str) -> None:
    replies = await _whole(endpoint, route), await _stream(endpoint, route)
    # Servers often trim a whole reply, and cannot trim a stream.
    whole, streamed = (str(_output(_choice(reply))).strip() for reply in replies)
    if whole != streamed:
        if str(_output(_choice(await _ask(endpoint, route, again=True)))).strip() != whole:
            raise UnsupportedError("two whole replies differ too, so the model is not repeatable")
        raise FailedError(f'whole "{whole}", streamed "{streamed}"')


def _tokens(reply: ProbeReply) -> tuple[int, int]:
    usage = reply.body.get("usage") or {}
    counts: list[Any] = [usage.get(f"{kind}_tokens") for kind in ("prompt", "completion", "total")]
    _expect(all(type(n) is int and n > 0 for n in counts), f"token counts are missing or zero: {counts}")
    # Some providers count reasoning in the total alone.
    _expect(counts[2] >= counts[0] + counts[1], f"the total is less than its parts: {counts}")
    return counts[0], counts[1]


async def _usage(endpoint: ProbeTarget, route: str) -> None:
    _tokens(await _ask(endpoint, route))


async def _stream_usage(endpoint: ProbeTarget, route: str) -> None:
    whole = await _ask(endpoint, route)
    streamed = await _optional(_ask(endpoint, route, **WITH_USAGE))
    ours, theirs = _tokens(whole), _tokens(streamed)
    same_text = _output(_choice(whole)) == _output(_choice(streamed))
    _expect(ours == theirs if same_text else ours[0] == theirs[0], f"whole {ours}, streamed {theirs}")


def _finished(reply: ProbeReply, wanted: str) -> None:
    got, kind = _choice(reply).get("finish_reason"), "streamed" if reply.chunks else "whole"
    _expect(got == wanted, f"the {kind} reply's finish_reason is {got}, not {wanted}")


async def _length(endpoint: ProbeTarget, route: str) -> None:
    _finished(await _ask(endpoint, route), "length")
    _finished(await _stream(endpoint, route), "length")


def _not_cut_short(reply: ProbeReply) -> None:
    if _choice(reply).get("finish_reason") == "length" and _tokens(reply)[1] >= ROOMY:
        raise UnsupportedError("the model used all its tokens before it finished")


async def _stop(endpoint: ProbeTarget) -> None:
    whole = await _ask(endpoint, CHAT, **SHORT)
    _not_cut_short(whole)
    _finished(whole, "stop")
    _finished(await _ask(endpoint, CHAT, stream=True, **SHORT), "stop")


def _calls(reply: ProbeReply) -> Any:
    calls = _choice(reply)["message"].get("tool_calls")
    _expect(calls, "the reply holds no tool call")
    for call in calls:
        _expect(call.get("id"), "a tool call has no id")
        _expect(call["function"].get("name") == TOOL["name"], "a tool call has the wrong name")
        _expect(isinstance(json.loads(call["function"]["arguments"]), dict), "arguments are not an object")
    return calls


async def _tool_reply(endpoint: ProbeTarget) -> ProbeReply:
    await _ask(endpoint, CHAT)  # a 400 can be blamed on tools only if plain chat works
    reply = await _optional(_ask(endpoint, CHAT, **WEATHER))
    if not _choice(reply)["message"].get("tool_calls") and _choice(reply)["finish_reason"] != "tool_calls":
        raise UnsupportedError("the model did not call the tool")
    _not_cut_short(reply)
    return reply


async def _tool_call(endpoint: ProbeTarget) -> None:
    reply = await _tool_reply(endpoint)
    _calls(reply)
    _finished(reply, "tool_calls")


async def _tool_stream(endpoint: ProbeTarget) -> None:
    await _tool_reply(endpoint)
    reply = await _optional(_ask(endpoint, CHAT, stream=True, **WEATHER))
    _calls(reply)
    deltas = [piece.get("delta") or {} for _, chunk in reply.chunks for piece in chunk.get("choices") or ()]
    indexes = [call.get("index") for delta in deltas for call in delta.get("tool_calls") or ()]
    _expect(None not in indexes, "a tool-call delta has no index, which the SDKs need")
    _finished(reply, "tool_calls")


async def _tool_result(endpoint: ProbeTarget) -> None:
    reply = await _tool_reply(endpoint)
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Sunny"} for call in _calls(reply)]
    # The message goes back untouched, with any reasoning and signatures in it.
    history = [*WEATHER["messages"], _choice(reply)["message"], *results]
    answer = _choice(await _ask(endpoint, CHAT, messages=history, tools=WEATHER["tools"], max_tokens=ROOMY))
    _expect(_output(answer) or answer["message"].get("tool_calls"), "no answer to the tool's result")


async def _embed(endpoint: ProbeTarget, texts: list[str], packed: bool = False) -> NDArray[np.float64]:
    if not endpoint.embedding_model:
        raise UnsupportedError("no --embedding-model was given")
    body = {"model": endpoint.embedding_model, "input": texts}
    if packed:
        reply = await _optional(endpoint.post("embeddings", body | {"encoding_format": "base64"}))
    else:
        reply = await endpoint.post("embeddings", body)
    indexes = [item.get("index") for item in reply.body["data"]]
    _expect(indexes == list(range(len(texts))), f"{len(texts)} inputs gave the indexes {indexes}")
    rows = [item["embedding"] for item in reply.body["data"]]
    # The Node SDK decodes whatever comes as base64, and makes a wrong vector of a list.
    kind, name = (str, "base64") if packed else (list, "lists")
    _expect(all(isinstance(row, kind) for row in rows), f"the vectors are not {name}")
    if packed:
        rows = [np.frombuffer(base64.b64decode(row, validate=True), "<f4") for row in rows]
    _expect(len({len(row) for row in rows}) == 1, "the vectors differ in width")
    vectors = np.array(rows, dtype=np.float64)
    _expect(np.isfinite(vectors).all() and vectors.any(axis=1).all(), "a vector is zero or not finite")
    return vectors


def _agree(ours: NDArray[np.float64], theirs: NDArray[np.float64]) -> None:
    _expect(ours.shape == theirs.shape, f"the widths are {ours.shape[1]} and {theirs.shape[1]}")
    gap = (np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(ours, axis=1)).max()
    _expect(gap <= TOLERANCE, f"a text's two vectors differ by {gap:.0%} of their length")


async def _embeddings(endpoint: ProbeTarget) -> None:
    vectors = await _embed(endpoint, TEXTS)
    _expect(len(np.unique(vectors, axis=0)) == len(TEXTS), "different texts have the same vector")


async def _batched(endpoint: ProbeTarget) -> None:
    _agree(await _embed(endpoint, TEXTS), np.vstack([await _embed(endpoint, [text]) for text in TEXTS]))


async def _base64(endpoint: ProbeTarget) -> None:
    _agree(await _embed(endpoint, TEXTS), await _embed(endpoint, TEXTS, packed=True))


_GENERATION: dict[str, Callable[[ProbeTarget, str], Awaitable[object]]] = {
    "": _whole,
    "stream": _stream,
    "same text": _same,
    "usage": _usage,
    "stream usage": _stream_usage,
    "length": _length,
}
_OTHERS = {
    "chat stop": _stop,
    "tool call": _tool_call,
    "tool call stream": _tool_stream,
    "tool result": _tool_result,
    "embeddings": _embeddings,
    "embeddings batched": _batched,
    "embeddings base64": _base64,
}
