"""The proxy and Redis as tests start them: on loopback, with only the variables that they need."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import pytest

ROOT = Path(__file__).parent.parent
HI = [{"role": "user", "content": "hi"}]
TEXT = "Hello from upstream"
# Seconds. On a busy machine Redis can miss the default timeout, and the test would then be of a proxy without a store.
REDIS_TIMEOUT = 10
FROZEN_REDIS_TIMEOUT = 0.7  # for the tests that wait for it to lapse
NO_ROOTS = ssl.SSLContext(
    ssl.PROTOCOL_TLS_CLIENT
)  # an SDK would load every certificate, which takes longer than most tests


async def until(condition, seconds=10):
    """Wait for something that happens in the background."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if value := await value if asyncio.iscoroutine(value) else value:
            return value
        assert time.monotonic() < deadline, "it never happened"
        await asyncio.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def events_of(text):
    return [json.loads(line[5:]) for line in text.splitlines() if line.startswith("data: {")]


class Endpoint:
    """A running proxy, seen from outside. Its admin key, if it has one, goes to the routes that want it."""

    def __init__(self, root, key, admin_key=None):
        self.root, self.url, self.key, self.admin_key = root, root + "/v1", key, admin_key
        self.session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self._sdks = {}

    @property
    def openai(self):
        import openai  # the SDKs take seconds to import, which pytest's controlling process need not wait for

        return self._sdk(openai.AsyncOpenAI, openai.DefaultAsyncHttpxClient, self.url)

    @property
    def anthropic(self):
        import anthropic

        return self._sdk(anthropic.AsyncAnthropic, anthropic.DefaultAsyncHttpxClient, self.root)

    def _sdk(self, kind, http_client, url):
        if kind not in self._sdks:
            options = {"api_key": self.key or "unused", "max_retries": 0, "http_client": http_client(verify=NO_ROOTS)}
            self._sdks[kind] = kind(base_url=url, **options)
        return self._sdks[kind]

    async def request(self, method, path, headers=None, key=..., **options):
        if key is ...:
            key = self.admin_key if self.admin_key and path.startswith(("/admin", "/metrics")) else self.key
        headers = {**({"Authorization": f"Bearer {key}"} if key else {}), **(headers or {})}
        async with self.session.request(method, self.root + path, headers=headers, **options) as response:
            content = await response.read()
        data = json.loads(content) if content and response.content_type == "application/json" else None
        text = content.decode(errors="replace")
        return SimpleNamespace(status=response.status, headers=response.headers, text=text, json=data, content=content)

    async def get(self, path, **options):
        return await self.request("GET", path, **options)

    async def post(self, path, body=None, **options):
        return await self.request("POST", path, json=body, **options)

    async def chat(self, model="mock/m", headers=None, key=..., **fields):
        return await self.post(
            "/v1/chat/completions", {"model": model, "messages": HI, **fields}, headers=headers, key=key
        )

    async def embed(self, input, model="mock/e", headers=None, key=..., **fields):
        return await self.post("/v1/embeddings", {"model": model, "input": input, **fields}, headers=headers, key=key)

    async def keys(self):
        return {key["label"]: key for key in (await self.get("/admin/keys")).json["keys"]}

    async def states(self):
        return {label.partition("-")[2]: key["state"] for label, key in (await self.keys()).items()}

    def skip(self, seconds):
        """Put the pool's clock forward. For a proxy in this process, without Redis."""
        self.services.clock.offset += seconds

    async def aclose(self):
        await self.session.close()
        for sdk in self._sdks.values():
            await sdk.close()


class Command:
    """The `rotator` command in a process of its own."""

    async def start(self, folder, *arguments, **variables):
        variables = {
            "PYTHONPATH": str(ROOT),
            "HOME": str(folder),
            "OPENBLAS_NUM_THREADS": "1",  # numpy's idle threads spin, which is a sixth of a command's CPU time
            "ROTATOR_STATE_DIR": str(folder / "state"),
            **variables,
        }
        self.output = ""
        self.process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "proxy", *arguments),
            cwd=folder,
            env={name: str(value) for name, value in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._reader = asyncio.create_task(self._read())
        return self

    async def _read(self):
        while data := await self.process.stdout.read(65536):
            self.output += data.decode(errors="replace")

    async def root(self):
        await until(lambda: "Auth " in self.output or self._reader.done(), 30)
        found = re.search(r"Base URL +http://\S+:(\d+)/v1", self.output)
        assert found, self.output
        return f"http://127.0.0.1:{found[1]}"

    async def wait(self):
        async with asyncio.timeout(30):
            await self._reader
            return await self.process.wait()

    async def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        await self.wait()


class RedisServer:
    def __init__(self, folder):
        if not shutil.which("redis-server"):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("redis-server is not installed")
        self.folder, self.port, self.process = folder, free_port(), None
        self.url = f"redis://127.0.0.1:{self.port}"

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--dir", str(self.folder)]
        self.process = subprocess.Popen(["redis-server", *options], stdout=subprocess.PIPE, text=True)
        assert any("Ready to accept" in line for line in self.process.stdout)

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.communicate()
            self.process = None
