"""The ceiling: the least a gateway on aiohttp, uvloop and orjson can do. No auth, retry, metric or log."""

import itertools
import sys

import aiohttp
import orjson
import uvloop
from aiohttp import web

PORT, BASE, *KEYS = sys.argv[1:]
keys = itertools.cycle(KEYS)
SESSION = web.AppKey("session", aiohttp.ClientSession)


async def relay(request: web.Request) -> web.StreamResponse:
    body = orjson.loads(await request.read())
    body["model"] = body["model"].partition("/")[2]
    headers = {"Authorization": f"Bearer {next(keys)}", "Content-Type": "application/json"}
    post = request.app[SESSION].post
    async with post(BASE + request.path, data=orjson.dumps(body), headers=headers) as reply:
        if not body.get("stream"):
            return web.Response(body=await reply.read(), status=reply.status, content_type="application/json")
        response = web.StreamResponse(status=reply.status, headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        async for data in reply.content.iter_any():
            await response.write(data)
        return response


async def build() -> web.Application:
    app = web.Application()
    app[SESSION] = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
    )
    app.router.add_post("/v1/chat/completions", relay)
    app.router.add_post("/v1/embeddings", relay)
    return app


web.run_app(build(), host="127.0.0.1", port=int(PORT), access_log=None, loop=uvloop.new_event_loop())
