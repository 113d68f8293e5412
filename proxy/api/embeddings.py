"""POST /v1/embeddings."""

import asyncio

import orjson
from aiohttp import web

from proxy.api.bodies import read_json
from proxy.api.exchange import Exchange
from rotator import EmbeddingBatcher

_WRITTEN_WHOLE = 100_000  # bytes of packed vectors


async def embeddings(batcher: EmbeddingBatcher, exchange: Exchange) -> web.StreamResponse:
    answer = await batcher.embed(exchange.context, await read_json(exchange))
    exchange.headers["x-rotator-provider"] = answer.provider
    exchange.headers["x-rotator-key"] = "cache"  # unless an attempt says otherwise
    if len(answer.vectors) * len(answer.vectors[0]) <= _WRITTEN_WHOLE:
        reply = answer.envelope() | {"data": [row for rows in answer.slices() for row in rows]}
        return exchange.reply(orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY))
    # Tens of megabytes of floats are written a slice at a time, so that other requests go on.
    response, before = await exchange.start("application/json"), orjson.dumps(answer.envelope())[:-1] + b',"data":['
    for rows in answer.slices():
        await response.write(before + orjson.dumps(rows, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1])
        await asyncio.sleep(0)
        before = b","
    await response.write(b"]}")
    return response
