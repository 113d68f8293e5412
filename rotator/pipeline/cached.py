"""Answers a request from the reply cache, or serves it and caches the answer."""

import asyncio
import contextlib
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from rotator.cache.replies import MAX_REPLY_BYTES, CachedReply, Flight
from rotator.dialects import requests, state
from rotator.dialects.apis import INSPECTORS
from rotator.dialects.inspector import Inspector
from rotator.dialects.reshaping import reshaped
from rotator.dialects.side_effects import has_side_effects
from rotator.encryption import Cipher
from rotator.errors import RotatorError
from rotator.model.request import Reply, Request, to_json
from rotator.pipeline.context import Context
from rotator.pipeline.draft import Draft
from rotator.pipeline.phases import Serve
from rotator.pipeline.resolve import ResolvedModel, resolve
from rotator.pipeline.stream import Stream

_MAX_AGE = re.compile(r'\bmax-age="?(\d{1,10})')
_STREAM_FIELDS = ("stream", "stream_options")
_ANSWER_HEADERS = ("anthropic-version", "anthropic-beta", "anthropic-workspace-id", "openai-beta")


class _Ciphers(NamedTuple):
    """A request's two cache keys: for the form that it asks for (streamed or not), and for the other form."""

    asked: Cipher
    other: Cipher


async def serve_with_cache(context: Context, request: Request, serve: Serve) -> Reply | Stream:
    """Returns a cached reply if Cache-Control and the settings allow, or else calls `serve` and caches its answer."""
    directives = request.headers.get("cache-control", "").lower()
    max_age = int(found[1]) if (found := _MAX_AGE.search(directives)) else context.settings.reply_cache
    is_on = bool(max_age or context.settings.reply_cache) and "no-store" not in directives
    if not is_on or has_side_effects(request) or state.stored(request.body):
        return await serve(context, request)
    requests.check(request)
    # `resolve` raises if the caller may not use the model, so the cache cannot bypass that check.
    cache, resolved = context.services.replies, await resolve(context, request)
    context.services.tiers.configure(context.services.pool.snapshot.settings)
    make_ciphers = partial(_ciphers, context, request, resolved)
    ciphers = await asyncio.to_thread(make_ciphers) if request.size > requests.LARGE else make_ciphers()
    if max_age and "no-cache" not in directives and (reply := await _find(context, request, ciphers, max_age)):
        return _replayed(context, request, reply)
    context.record.missed_cache = True
    flight = cache.begin_flight(ciphers.asked, context.caller.identity)
    end_flight = partial(_end_flight, context, ciphers.asked, flight)
    try:
        answer = await serve(context, request)
    except BaseException as error:
        flight.error = error if isinstance(error, RotatorError) else None
        end_flight(None)
        raise
    if isinstance(answer, Stream):
        return _RecordedStream(answer, INSPECTORS[request.route], end_flight)
    end_flight(bytes(answer.body) if len(answer.body) <= MAX_REPLY_BYTES else None)
    return answer


def _ciphers(context: Context, request: Request, resolved: ResolvedModel) -> _Ciphers:
    """Derives the request's cache keys. Besides the body, they cover the targets and their configured field edits."""
    body, caller, alias = request.body, context.caller, context.snapshot.named(context.record.model)
    places = [
        (str(target), target.provider.base, repr(target.provider.field_edits(target.model).set))
        for target in resolved.targets
    ]
    choices = [getattr(alias, "written", ()), caller.models] if resolved.choices is not None else []
    headers = [request.headers.get(name) for name in _ANSWER_HEADERS]
    fields = sorted((name, value) for name, value in body.items() if name not in _STREAM_FIELDS)
    common = to_json([caller.cache_owner, request.route, places, choices, headers, fields])
    whole = Cipher(b"reply", common)
    if body.get("stream"):
        return _Ciphers(Cipher(b"reply", common, to_json(body.get("stream_options"))), whole)
    return _Ciphers(whole, Cipher(b"reply", common, to_json(None)))


async def _find(context: Context, request: Request, ciphers: _Ciphers, max_age: float) -> CachedReply | None:
    """Returns the cached reply, or waits for that of an identical request in progress. Returns None on a miss."""
    cache = context.services.replies
    was_under_way = cache.flights.get(ciphers.asked.name)
    if not was_under_way and (
        reply := await cache.find(ciphers.asked, max_age) or await _reshaped(context, request, ciphers, max_age)
    ):
        return reply
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(context.settings.first_output_timeout):
            while flight := cache.flights.get(ciphers.asked.name):
                await flight.ended.wait()
                if flight.reply:  # it can be old, since a flight lasts until its reply is saved
                    return cache.if_fresh(flight.reply, max_age)
                # Another client's error may be specific to that client, so it is not shared.
                if flight.error and flight.client == context.caller.identity:
                    raise flight.error
    return None


async def _reshaped(context: Context, request: Request, ciphers: _Ciphers, max_age: float) -> CachedReply | None:
    """Returns the reply that is cached in the other form (streamed or not), converted to the form asked for."""
    wanted = Draft(request, 0).wanted
    if not (wanted and (other := await context.services.replies.find(ciphers.other, max_age))):
        return None
    content = await asyncio.to_thread(reshaped, other.content, wanted, other.target.partition("/")[2], int(other.made))
    return other._replace(content=content) if content else None


def _replayed(context: Context, request: Request, reply: CachedReply) -> Reply | Stream:
    context.record.target, context.record.cache_age = reply.target, context.services.clock.now() - reply.made
    if request.route in INSPECTORS and request.body.get("stream"):
        return _ReplayedStream(reply.content, INSPECTORS[request.route])
    return Reply({"Content-Type": "application/json"}, reply.content)


def _end_flight(context: Context, cipher: Cipher, flight: Flight, content: bytes | None) -> None:
    """Ends the flight, and caches `content` unless it is missing or the answer was flawed."""
    if content and not context.is_flawed and not flight.ended.is_set():
        flight.reply = CachedReply(context.record.target, content, context.services.clock.now())
    context.services.replies.end_flight(cipher, flight)


class _RecordedStream(Stream):
    """Passes a stream on, and calls `end_flight` with all of its bytes if it completes, or else with None."""

    def __init__(self, stream: Stream, inspector: Inspector, end_flight: Callable[[bytes | None], None]) -> None:
        self._stream, self._inspector, self._end_flight = stream, inspector, end_flight
        self._blocks: list[bytes] = []
        self._size, self._has_ended = 0, False

    @property
    def complete(self) -> bool:
        return self._stream.complete

    async def read(self) -> bytes:
        self._has_ended = False
        block = await self._stream.read()
        self._size += len(block)
        if self._size > MAX_REPLY_BYTES:
            self._blocks.clear()
            self._end_flight(None)
        elif block != self._inspector.keep_alive:
            self._blocks.append(block)
        # The SDKs hang up as soon as they have the closing event.
        self._has_ended = not block or self._inspector.is_closing(block[block.rfind(b"\n\n", 0, -2) + 1 :])
        return block

    def close(self) -> None:
        self._stream.close()
        self._end_flight(b"".join(self._blocks) if self._has_ended and self.complete else None)

    def error_event(self, error: RotatorError) -> bytes:
        return self._stream.error_event(error)


class _ReplayedStream(Stream):
    """A stream from the cache."""

    complete = True

    def __init__(self, content: bytes, inspector: Inspector) -> None:
        self._content, self._inspector = content, inspector

    async def read(self) -> bytes:
        content, self._content = self._content, b""
        return content

    def close(self) -> None:
        self._content = b""

    def error_event(self, error: RotatorError) -> bytes:
        return self._inspector.error_event(error, {}, {})
