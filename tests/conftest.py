import asyncio
import contextlib
import gc
import os

import pytest

from proxy.server import Proxy
from rotator.config.load import load_settings
from tests.clock import steady_loop
from tests.harness import REDIS_TIMEOUT, Command, Endpoint, RedisServer
from tests.provider import Provider


def pytest_configure():
    """Importing the SDKs makes millions of lasting objects, which every garbage collection would look over."""
    gc.disable()


def pytest_collection_finish():
    gc.freeze()
    gc.enable()
    gc.set_threshold(20_000)


def pytest_asyncio_loop_factories():
    return {"steady": steady_loop}


@pytest.fixture(autouse=True)
def clean_room(monkeypatch, tmp_path):
    """No test may pick up a key, a base URL or a file of this machine's."""
    for name in list(os.environ):
        if name not in ("PATH", "CI", "LANG", "SYSTEMROOT") and not name.startswith(("PYTEST_", "LITELLM_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def new_provider(stack):
    async def start():
        provider = await Provider().start()
        stack.push_async_callback(provider.stop)
        return provider

    return start


@pytest.fixture
async def provider(new_provider):
    return await new_provider()


def _variables(provider, keys, variables):
    """Keys are named after themselves, so the key `a` has the label `mock-a`."""
    named = {f"MOCK_API_KEY_{key}": key for key in keys.split()}
    usual = {"MOCK_API_BASE": provider.url, "ROTATOR_REDIS_TIMEOUT": REDIS_TIMEOUT if "REDIS_URL" in variables else ""}
    return {name: str(value) for name, value in (usual | named | variables).items() if value != ""}


def _endpoint(root, variables):
    return Endpoint(root, variables.get("PROXY_API_KEY"), variables.get("ROTATOR_ADMIN_KEY"))


@pytest.fixture
def serve(stack, provider, tmp_path):
    """Start a proxy in this process, on a real socket, configured by variables."""
    folders = (tmp_path / f"state{number}" for number in range(100))

    async def start(keys="a b", **variables):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in _variables(provider, keys, {"ROTATOR_STATE_DIR": next(folders), **variables}).items():
                patch.setenv(name, value)
            proxy = Proxy(load_settings().model_copy(update={"log_format": "off"}))
        stack.callback(proxy.log.close)
        await stack.enter_async_context(proxy)
        server = await asyncio.get_running_loop().create_server(proxy.handler, "127.0.0.1", 0, backlog=2048)
        endpoint = _endpoint(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", variables)
        endpoint.client, endpoint.services = proxy.client, await proxy.client.open()
        endpoint.reloader = proxy.reloader
        stack.callback(server.close)
        stack.push_async_callback(endpoint.aclose)
        return endpoint

    return start


@pytest.fixture
def command(stack, tmp_path):
    async def start(*arguments, **variables):
        started = await Command().start(tmp_path, *arguments, **variables)
        stack.push_async_callback(started.kill)
        return started

    return start


@pytest.fixture
def spawn(stack, command, provider):
    """Start `rotator serve` as a process of its own."""

    async def start(keys="a b", arguments=(), **variables):
        started = await command("serve", "--port", "0", *arguments, **_variables(provider, keys, variables))
        endpoint = _endpoint(await started.root(), variables)
        endpoint.command = started
        stack.push_async_callback(endpoint.aclose)
        return endpoint

    return start


@pytest.fixture
def redis(stack, tmp_path, monkeypatch):
    monkeypatch.setenv("ROTATOR_REDIS_TIMEOUT", str(REDIS_TIMEOUT))
    server = RedisServer(tmp_path)
    server.start()
    stack.callback(server.stop)
    return server


@pytest.fixture
async def visit(stack, tmp_path):
    """Open a proxy's dashboard."""
    from tests.browser import Browser  # playwright is slow to import

    browser = await Browser().start(stack, tmp_path)
    yield browser.visit
    assert browser.problems == []
