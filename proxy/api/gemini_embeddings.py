"""Handles Gemini's :embedContent and :batchEmbedContents, through the same batcher as other embedding requests."""

import asyncio
from typing import Any

import orjson
from aiohttp import web

from proxy.api.bodies import read_json
from proxy.api.exchange import Exchange
from rotator import EmbeddingBatcher
from rotator.hosting import Request, gemini_embedding_request


async def embed_content(batcher: EmbeddingBatcher, exchange: Exchange) -> web.StreamResponse:
    answer = await batcher.embed(exchange.context, await _read(exchange, is_batch=False))
    exchange.headers |= {"x-rotator-provider": answer.provider, "x-rotator-key": "cache"}
    [row] = next(iter(answer.slices()))
    return exchange.reply(_dumps({"embedding": {"values": row["embedding"]}}))


async def batch_embed_contents(batcher: EmbeddingBatcher, exchange: Exchange) -> web.StreamResponse:
    answer = await batcher.embed(exchange.context, await _read(exchange, is_batch=True))
    exchange.headers |= {"x-rotator-provider": answer.provider, "x-rotator-key": "cache"}
    # The reply is written a slice at a time, so that other requests can run in between.
    response, before = await exchange.start("application/json"), b'{"embeddings":['
    for rows in answer.slices():
        await response.write(before + _dumps([{"values": row["embedding"]} for row in rows])[1:-1])
        await asyncio.sleep(0)
        before = b","
    await response.write(b"]}")
    return response


async def _read(exchange: Exchange, *, is_batch: bool) -> Request:
    request = await read_json(exchange)
    request.route = "embeddings"
    request.body = gemini_embedding_request(request.body, is_batch=is_batch) | {"model": exchange.tail}
    return request


def _dumps(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
