"""Writes fixtures/ by running the first release: `python -m tests.formats.record CHECKOUT`, at commit 9a5dbb3.

v1.toml and v1.env are typed, as users' are; settings.json is what the release made of them.
The files are kept as they were written, with the time of writing in recorded.json. Every key is made up.
"""

import asyncio
import contextlib
import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from aiohttp import web
from aiohttp.test_utils import TestServer
from redis import Redis

from tests import tiny_model
from tests.harness import Command, Endpoint, RedisServer, until
from tests.provider import REVOKED, Provider, limited

FIXTURES = Path(__file__).parent / "fixtures"
CLIENT_KEY, ADMIN_KEY = "made-up-client-key", "made-up-admin-key"
TEXTS = [f"text {number}" for number in range(40)]
EMBED = ["embed", "in.txt", "--model", "mock/e", "--out", "v.npy", "--dimensions", "4"]
EMBED_LOCALLY = ["embed", "in.txt", "--model", "local/org/tiny", "--out", "v.npy"]
PRINT_SETTINGS = """
import json
from rotator import RotatingClient
plain = lambda value: value.get_secret_value() if hasattr(value, "get_secret_value") else str(value)
print(json.dumps(RotatingClient.from_env().settings.model_dump(exclude_defaults=True), default=plain, indent=1))
"""


def variables(provider):
    keys = {f"MOCK_API_KEY_{name}": name for name in "abcd"}
    client = {"ROTATOR_CLIENTS__APP__KEY": CLIENT_KEY, "ROTATOR_CLIENTS__APP__TPD": 45}
    limits = {"MOCK_RPD": 3, "MOCK_RPM": 5, "MOCK_DIALECTS": "responses"}
    own = {"PROXY_API_KEY": ADMIN_KEY, "ROTATOR_ADMIN_KEY": ADMIN_KEY}
    return {"MOCK_API_BASE": provider.url, **own, **keys, **client, **limits}


def configure(folder):
    shutil.copy(FIXTURES / "v1.toml", folder / "rotator.toml")
    shutil.copy(FIXTURES / "v1.env", folder / "keys.env")


async def serve_a_little(release, folder, provider, **store):
    """`a` cools, `b` is set aside, `c` is paused, and `d` answers two chats and one response."""
    provider.script = {"a": limited(600), "b": REVOKED}
    command = await Command().start(folder, "serve", "--port", "0", PYTHONPATH=release, **variables(provider), **store)
    proxy = Endpoint(await command.root(), ADMIN_KEY)
    await proxy.post("/admin/keys/mock-c/pause")
    for _ in range(2):
        await proxy.chat(key=CLIENT_KEY)
    response = await proxy.post("/v1/responses", {"model": "mock/m", "input": "hi"})
    await asyncio.sleep(2)  # for its report
    await proxy.aclose()
    return command, response.json["id"]


async def record_state_json(release, folder, provider):
    command, _ = await serve_a_little(release, folder, provider)
    command.process.terminate()
    await command.wait()
    shutil.copy(folder / "state/state.json", FIXTURES)


def dump_redis(url, name):
    with Redis.from_url(url, decode_responses=True) as raw:
        readers = {"hash": raw.hgetall, "string": raw.get, "zset": lambda key: dict(raw.zscan_iter(key))}
        readers["list"] = lambda key: raw.lrange(key, 0, -1)
        keys = {key: {"type": raw.type(key), "value": readers[raw.type(key)](key)} for key in sorted(raw.keys())}
    (FIXTURES / name).write_text(json.dumps(keys, indent=1) + "\n")


async def record_redis(release, folder, provider):
    server = RedisServer(folder)
    server.start()
    command, response = await serve_a_little(release, folder, provider, REDIS_URL=server.url)
    await command.kill()
    dump_redis(server.url, "redis.json")
    server.stop()
    (FIXTURES / "recorded.json").write_text(json.dumps({"time": int(time.time()), "response": response}) + "\n")


async def record_settings(release, folder, provider):
    configure(folder)
    env = {"PYTHONPATH": release, "HOME": str(folder)}
    printed = await asyncio.to_thread(
        subprocess.check_output, [sys.executable, "-c", PRINT_SETTINGS], cwd=folder, env=env
    )
    (FIXTURES / "settings.json").write_bytes(printed)


async def record_unfinished_job(release, folder, provider):
    provider.script = {"a": [lambda call: asyncio.sleep(0), lambda call: asyncio.sleep(600)]}
    (folder / "in.txt").write_text("\n".join(TEXTS) + "\n")
    command = await Command().start(folder, *EMBED, PYTHONPATH=release, MOCK_API_BASE=provider.url, MOCK_API_KEY="a")
    await until((folder / "v.npy.progress").exists)
    await command.kill()
    for name in ("v.npy.partial", "v.npy.progress"):
        shutil.copy(folder / name, FIXTURES)


async def record_listing(release, folder, provider):
    model, revision = tiny_model.build(folder / "model", pooling={}), "a" * 40

    async def listing(request):
        names = [{"rfilename": path.relative_to(model).as_posix()} for path in sorted(model.rglob("*.*"))]
        return web.json_response({"id": "org/tiny", "sha": revision, "siblings": names})

    async def file(request):
        body = (model / request.match_info["name"]).read_bytes()
        return web.Response(body=body, headers={"X-Repo-Commit": revision, "ETag": hashlib.sha1(body).hexdigest()})

    hub = web.Application()
    hub.add_routes([web.get("/api/models/org/tiny", listing), web.get("/org/tiny/resolve/{revision}/{name:.+}", file)])
    (folder / "in.txt").write_text("red cat\n")
    async with TestServer(hub) as server:
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.port}", "HF_HOME": folder, "ROTATOR_LOCAL_MODELS": "org/tiny"}
        await (await Command().start(folder, *EMBED_LOCALLY, PYTHONPATH=release, **env)).wait()
    shutil.copy(folder / "hub/models--org--tiny/rotator-listing-v1.json", FIXTURES)


async def main(release):
    for record in (record_state_json, record_redis, record_settings, record_unfinished_job, record_listing):
        async with contextlib.AsyncExitStack() as stack:
            provider = await Provider().start()
            stack.push_async_callback(provider.stop)
            await record(release, Path(stack.enter_context(tempfile.TemporaryDirectory())), provider)


if __name__ == "__main__":
    asyncio.run(main(str(Path(sys.argv[1]).resolve())))
