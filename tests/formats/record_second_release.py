"""Writes the fixtures of release 0.2's state: `python -m tests.formats.record_second_release CHECKOUT`, at 9d42fc0.

The same requests are made on SQLite and on Redis. Every key is made up.
"""

import asyncio
import contextlib
import json
import sqlite3
import sys
import tempfile
import time
from pathlib import Path

from tests.formats.record import ADMIN_KEY, FIXTURES, dump_redis
from tests.harness import Command, Endpoint, RedisServer
from tests.provider import REVOKED, Provider, limited


def variables(provider):
    keys = {f"MOCK_API_KEY_{name}": name for name in "abc"}
    own = {
        "PROXY_API_KEY": ADMIN_KEY,
        "ROTATOR_ADMIN_KEY": ADMIN_KEY,
        "ROTATOR_PROVIDERS": '{"mock": {"price": {"input": 1000}}}',
    }
    return {"MOCK_API_BASE": provider.url, **own, **keys}


async def serve_a_little(release, folder, provider, **store):
    """`a` cools and `b` is set aside. The client `app` spends 2 of its 5 cents, and `gone` is revoked."""
    provider.script = {"a": limited(600), "b": REVOKED}
    command = await Command().start(folder, "serve", "--port", "0", PYTHONPATH=release, **variables(provider), **store)
    proxy = Endpoint(await command.root(), ADMIN_KEY)
    keys = {}
    for name in ("app", "gone"):
        keys[name] = (await proxy.post("/admin/clients", {"name": name, "usd_per_day": 0.05})).json["key"]
    await proxy.request("DELETE", "/admin/clients/gone")
    for _ in range(2):
        answer = await proxy.chat(key=keys["app"], max_tokens=3)
        assert answer.status == 200, answer.text
    await proxy.aclose()
    command.process.terminate()
    await command.wait()
    return keys | {"time": int(time.time())}


async def main(release):
    provider = await Provider().start()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        recorded = {"sqlite": await serve_a_little(release, folder, provider)}
        with contextlib.closing(sqlite3.connect(folder / "state/state.db")) as stored:
            statements = ["PRAGMA user_version = 1;", *stored.iterdump(), ""]
        (FIXTURES / "state-v1.sql").write_text("\n".join(statements))
        server = RedisServer(folder)
        server.start()
        recorded["redis"] = await serve_a_little(release, folder, provider, REDIS_URL=server.url)
        dump_redis(server.url, "redis-0.2.json")
        server.stop()
    (FIXTURES / "recorded-0.2.json").write_text(json.dumps(recorded, indent=1) + "\n")
    await provider.stop()


if __name__ == "__main__":
    asyncio.run(main(str(Path(sys.argv[1]).resolve())))
