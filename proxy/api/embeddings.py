"""Handles POST /v1/embeddings."""

import asyncio

import orjson
from aiohttp import web

from proxy.api.bodies import read_json
from proxy.api.exchange import Exchange
from rotator import EmbeddingBatcher

_MAX_UNSLICED_BYTES = 100_000  # of packed vectors; a larger reply is written in slices


async def embeddings(batcher: EmbeddingBatcher, exchange: Exchange) -> web.StreamResponse:
    answer = await batcher.embed(exchange.context, await read_json(exchange))
    exchange.headers["x-rotator-provider"] = answer.provider
    exchange.headers["x-rotator-key"] = "cache"  # replaced by the key's label if an upstream call was made
    if len(answer.vectors) * len(answer.vectors[0]) <= _MAX_UNSLICED_BYTES:
        reply = answer.envelope() | {"data": [row for rows in answer.slices() for row in rows]}
        return exchange.reply(orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY))
    # A reply can be tens of megabytes. It is written a slice at a time, so that other requests can run in between.
    response, before = await exchange.start("application/json"), orjson.dumps(answer.envelope())[:-1] + b',"data":['
    for rows in answer.slices():
        await response.write(before + orjson.dumps(rows, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1])
        await asyncio.sleep(0)
        before = b","
    await response.write(b"]}")
    return response
