"""Who may call, what may be sent, and where a key may go."""

import asyncio
import gzip
import json
import random

import aiohttp
import pytest
from redis.asyncio import Redis

from rotator.transports import litellm as litellm_transport
from tests.harness import HI, until
from tests.provider import after, chunk, completion, error, reply, stream

VALID = {
    "chat/completions": {"messages": HI, "tools": [], "stream_options": {}, "max_tokens": 5, "user": "u"},
    "completions": {"prompt": "hi", "metadata": {}},
    "embeddings": {"input": ["hi"], "dimensions": 4, "encoding_format": "float", "input_type": "query", "user": "u"},
    "messages": {"messages": HI, "max_tokens": 5, "system": "s", "thinking": {"type": "disabled"}},
    "messages/count_tokens": {"messages": HI},
    "responses": {"input": HI, "previous_response_id": None, "reasoning": {}},
    "rerank": {"query": "q"},
    "moderations": {"input": "hi"},
    "images/generations": {"prompt": "hi"},
    "audio/speech": {"input": "hi"},
    "audio/transcriptions": {},
}
GZIP = {"Content-Encoding": "gzip"}
ODD = [None, True, -1, 1e300, 2**63, "", "\0\n", "é" * 300, [], [[]], [None], [{}], {}, {"role": 1}]
ODD += [[{"role": "tool", "tool_call_id": 5}] * 2, [{"role": "assistant", "tool_calls": [{"id": "__sig__!"}, 1]}] * 2]


async def test_the_proxy_key_is_asked_for_before_the_body_is_read(serve, provider):
    proxy = await serve(PROXY_API_KEY="ours")

    async def endless():
        yield b"{"
        await asyncio.sleep(600)

    for key in (None, "wrong", "our", "é"):
        assert (await proxy.request("POST", "/v1/embeddings", key=key, data=endless())).status == 401
    assert (await proxy.get("/health", key=None)).json == {"status": "ok"} and not provider.calls


async def test_a_hub_token_beside_the_proxy_key_is_accepted_and_goes_no_further(spawn, provider):
    proxy = await spawn(PROXY_API_KEY="ours", ROTATOR_LOG_FORMAT="json")
    assert (await proxy.chat(key="hf_token", headers={"x-api-key": "ours"})).status == 200
    await until(lambda: '"status":200' in proxy.command.output)
    assert not any(word in str(provider.calls[0].headers) + proxy.command.output for word in ("hf_token", "ours"))


async def test_with_no_key_web_pages_are_refused_and_with_one_they_get_cors(serve):
    unguarded, page = await serve(), {"Origin": "https://site.example"}
    for headers in (page, {"Origin": "null"}, {"Host": "rebound.example"}, {"Host": "127.0.0.1.example"}):
        assert (await unguarded.chat(headers=headers)).status == 403
        assert (await unguarded.post("/admin/keys/mock-a/pause", headers=headers)).status == 403
    assert (await unguarded.chat(headers={"Origin": unguarded.root})).status == 200

    guarded, asking = await serve(PROXY_API_KEY="ours"), {"Access-Control-Request-Headers": "authorization, x-a"}
    preflight = await guarded.request("OPTIONS", "/v1/chat/completions", page | asking, key=None)
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "authorization, x-a")
    for key in ("ours", "wrong"):
        assert (await guarded.chat(headers=page, key=key)).headers["Access-Control-Allow-Origin"] == "*"


async def test_no_request_field_or_header_changes_where_a_key_goes(serve, provider, new_provider, monkeypatch):
    second, given, litellm = await new_provider(), [], await asyncio.to_thread(litellm_transport._litellm)
    for function in litellm_transport._FUNCTIONS.values():
        original = getattr(litellm, function)
        monkeypatch.setattr(litellm, function, lambda _f=original, **options: given.append(options) or _f(**options))
    proxy = await serve(
        ANTHROPIC_API_BASE=provider.root, ANTHROPIC_API_KEY="k", VIA_API_BASE=provider.url, VIA_WIRE="litellm"
    )
    names = ("api_base", "base_url", "api_key", "user_config", "vertex_ai_credentials", "client_id", "extra_headers")
    for route, body in VALID.items():
        for name in ("mock", "anthropic", "via"):
            headers = {"x-forwarded-host": second.root[7:], "x-api-base": second.url}
            await proxy.post(
                f"/v1/{route}", {**body, **dict.fromkeys(names, second.url), "model": f"{name}/m"}, headers=headers
            )
    form = aiohttp.FormData({"model": "mock/m", "api_base": second.url}, default_to_multipart=True)
    await proxy.request("POST", "/v1/audio/transcriptions", data=form)
    assert not second.calls and len(provider.calls) > 25 and len(given) > 5
    assert second.root[7:] not in str(given) + str([(call.body, call.headers) for call in provider.calls])


async def test_an_image_url_is_never_fetched(serve, provider, new_provider):
    second = await new_provider()
    proxy = await serve(ANTHROPIC_API_BASE=provider.root, ANTHROPIC_API_KEY="k")
    content = [{"type": "image_url", "image_url": {"url": second.url + "/a.png"}}]
    answer = await proxy.chat("anthropic/m", messages=[{"role": "user", "content": content}])
    assert answer.status in (200, 400) and not second.calls


@pytest.mark.parametrize("route", VALID)
async def test_no_malformed_body_gets_a_500(serve, provider, route, caplog):
    chance = random.Random(route)
    proxy = await serve(ANTHROPIC_API_BASE=provider.root, ANTHROPIC_API_KEY="k", ROTATOR_MAX_WAIT=0)
    provider.script = {"*": error(400)}
    for _ in range(120):
        body = {"model": chance.choice(["mock/m", "mock/m", "anthropic/m"]), "stream": chance.random() < 0.3}
        body = json.loads(json.dumps(body | VALID[route]))
        holder = chance.choice([body, body, *body.get("messages", [])])
        for name in chance.sample(list(holder), chance.choice([1, 1, 2])):
            holder[name] = chance.choice(ODD)
        data = json.dumps(body).encode()
        cut = chance.randrange(len(data))
        data = chance.choice([data] * 9 + [data[:cut], data[:cut] + b"\xff" + data[cut:], json.dumps(ODD).encode()])
        kind = chance.choice(["application/json", "multipart/form-data", "multipart/form-data; boundary=a"])
        answer = await proxy.request("POST", f"/v1/{route}", {"Content-Type": kind}, data=data)
        estimated = route == "messages/count_tokens" and answer.status == 200
        assert estimated or (400 <= answer.status < 500 and answer.json["error"]["message"]), (data, answer.text)
    assert "Traceback" not in caplog.text


async def test_wrong_routes_and_methods_have_the_apis_error_shape(serve):
    proxy = await serve()
    for path, status in (("/v1/nothing", 404), ("/v1/embeddings", 405), ("/static/..%2fapi.py", 404)):
        answer = await proxy.get(path)
        assert (answer.status, answer.json["error"]["type"]) == (status, "invalid_request_error")


async def test_limits_on_size_and_nesting(serve, provider):
    proxy = await serve(ROTATOR_MAX_BODY_MB=1, ROTATOR_MAX_REPLY_MB=1)

    async def send(content, **headers):
        data = b'{"model": "m", "messages": [%b]}' % content
        return await proxy.request("POST", "/chat/completions", headers, data=gzip.compress(data) if headers else data)

    assert (await send(b'"%b"' % (b"x" * 900_000), **GZIP)).status == 200
    for answer in (await send(b'"%b"' % (b"x" * 30_000_000), **GZIP), await send(b'"%b"' % (b"x" * 1_048_550))):
        assert answer.status == 413 and "ROTATOR_MAX_BODY_MB" in answer.text
    assert (await proxy.request("POST", "/embeddings", GZIP, data=b"not gzip")).status == 400
    assert [(await send(b"[" * depth + b"]" * depth)).status for depth in (200, 300, 100_000)] == [200, 400, 400]
    provider.script = {"*": reply(completion({"content": "x" * 2_000_000}))}
    assert "ROTATOR_MAX_REPLY_MB" in (await proxy.chat()).text


async def test_large_bodies_under_way_are_bounded_even_when_compressed(serve, provider):
    provider.script, proxy = {"*": after(release := asyncio.Event())}, await serve(ROTATOR_MAX_BODY_MB=4)
    data, asked = gzip.compress(b'{"model": "m", "messages": ["%b"]}' % (b"x" * 4_000_000)), []
    while len(asked) == len(provider.calls) < 30:
        asked.append(asyncio.create_task(proxy.request("POST", "/chat/completions", GZIP, data=data)))
        await until(lambda: asked[-1].done() or len(asked) == len(provider.calls))
    release.set()
    *answered, refused = await asyncio.gather(*asked)
    assert (refused.status, {answer.status for answer in answered}) == (429, {200}) and len(answered) >= 16
    assert (await proxy.request("POST", "/chat/completions", GZIP, data=data)).status == 200


@pytest.mark.parametrize("name", ["mock", "anthropic"])
async def test_a_long_prompt_arrives_unchanged_on_every_attempt(serve, provider, name):
    provider.script, text = {"*": [error(401)]}, 'A "quote", a \\, é, 😀 and a break\n' * 50_001
    proxy = await serve(ANTHROPIC_API_BASE=provider.root, ANTHROPIC_API_KEYS="a,b")
    assert (await proxy.chat(f"{name}/m", messages=[{"role": "user", "content": text}])).status == 200
    assert [json.dumps(text) in json.dumps(call.body) for call in provider.calls] == [True, True]


async def test_by_default_there_is_room_for_images(serve, provider):
    content = [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 33 * 2**20}}]
    answer = await (await serve(MOCK_TPM=5000)).chat(messages=[{"role": "user", "content": content}])
    assert answer.status == 200 and provider.calls[0].body["messages"][0]["content"] == content


@pytest.mark.parametrize("shared", [False, True], ids=["file", "redis"])
async def test_a_key_that_the_provider_echoes_is_seen_nowhere(spawn, provider, request, tmp_path, shared):
    canary, url = "canary-0123456789abcdef", request.getfixturevalue("redis").url if shared else ""
    proxy = await spawn("", MOCK_API_KEY=canary, REDIS_URL=url, ROTATOR_MAX_WAIT=0, ROTATOR_LOG_FORMAT="json")
    said, seen = f"Failed at /v1?key={canary}, for {canary}", []
    steps = [
        error(400, said, {"x-echo": canary}, code=canary, param=canary),
        reply(f"<html><title>{said}</title></html>", 502),
        reply(completion({"content": said})),
        reply({"data": [{"id": canary}]}, headers={"content-type": f"text/{canary}"}),
        stream(chunk(said), {"error": {"message": said}}),
        error(429, said, {"retry-after": "600"}),
        error(403, f"Consumer 'api_key:{canary}' has been suspended."),
    ]
    for number, step in enumerate(steps):
        provider.script, model = {"*": step}, f"mock/m{number}"
        seen += [await proxy.chat(model), await proxy.chat(model, stream=True), await proxy.embed("x", model)]
        seen.append(await proxy.post("/rerank", {"model": model}))
        if number == 3:
            seen.append(await proxy.get("/v1/models"))
    seen += [await proxy.get(path) for path in ("/", "/health", "/metrics", "/admin/overview", "/admin/keys")]
    proxy.command.process.terminate()
    await proxy.command.wait()
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    if shared:
        async with Redis.from_url(url) as raw:
            await raw.config_set("rdbcompression", "no")
            stored += b"".join([name + await raw.dump(name) async for name in raw.scan_iter()])
    assert b"has been suspended" in stored and "bad_key" in proxy.command.output
    everything = [stored.decode(errors="replace"), proxy.command.output, *(f"{a.headers}{a.text}" for a in seen)]
    assert [text for text in everything if canary in text] == []
