"""Starting, reloading and stopping."""

import asyncio
import os
import signal
import socket
import sys
from pathlib import Path

import pytest

from proxy.server import Proxy
from rotator.config.load import load_settings
from tests.harness import Endpoint, events_of, free_port, until
from tests.provider import DONE, after, chunk, limited, stream


async def test_with_no_keys_it_starts_and_says_how_to_add_one(spawn):
    proxy = await spawn("", MOCK_API_BASE="")
    assert "GEMINI_API_KEY=... in keys.env" in proxy.command.output
    assert "_API_KEY to keys.env" in (await proxy.chat("gpt-4o")).text


@pytest.mark.parametrize(
    ("arguments", "variables", "said"),
    [
        (["--host", "0.0.0.0"], {}, "needs PROXY_API_KEY"),
        (["--workers", "2"], {"ROTATOR_STATE_DIR": "/dev/null/below"}, "--workers needs a store"),
        (["--env-file", "absent.env"], {}, "Cannot read absent.env"),
        ([], {"GROQ_RPM": "ten"}, "GROQ_RPM"),
        ([], {}, "Cannot listen"),
    ],
)
async def test_a_refusal_to_start_is_one_line(command, arguments, variables, said):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1] if said == "Cannot listen" else 0
        started = await command("serve", "--port", str(port), *arguments, GROQ_API_KEY="s3cret", **variables)
        assert await started.wait() == 2
    assert said in started.output and started.output.count("\n") == 1 and "s3cret" not in started.output


async def test_it_serves_with_nowhere_to_write_and_loads_nothing_heavy(spawn, provider, tmp_path):
    (tmp_path / "file").touch()
    nowhere = dict.fromkeys(("HOME", "TMPDIR", "ROTATOR_STATE_DIR"), tmp_path / "file/below")
    proxy = await spawn(PYTHONPROFILEIMPORTTIME=1, PYTHONDONTWRITEBYTECODE=1, PROXY_API_KEY="s3cret", **nowhere)
    answers = [await proxy.chat(), await proxy.embed([15339, 1917]), await proxy.get("/admin/usage")]
    assert {answer.status for answer in answers} == {200}
    imported = {line.rpartition("|")[2].strip() for line in proxy.command.output.splitlines()}
    assert "aiohttp" in imported and not imported & {"litellm", "tiktoken", "onnxruntime", "redis"}
    assert "Providers  mock (2 keys)" in proxy.command.output and "s3cret" not in proxy.command.output
    assert "State      memory, since" in proxy.command.output


async def test_workers_share_limits_and_a_dashboard_without_redis(spawn, provider):
    proxy, fresh = await spawn("a", ["--workers", "2"], MOCK_RPM=20), {"Connection": "close"}

    async def overview_shows(requests):
        view = (await proxy.get("/admin/overview", headers=fresh)).json
        return (view["processes"], sum(point["requests"] for point in view["series"])) == (2, requests)

    await until(lambda: overview_shows(0), 30)
    await asyncio.gather(*(proxy.chat(headers=fresh) for _ in range(100)))
    assert len(provider.calls) == 20
    await until(lambda: overview_shows(100))


async def test_an_edit_takes_effect_and_a_broken_one_does_not(spawn, provider, tmp_path):
    (keys := tmp_path / "keys.env").write_text("MOCK_API_KEYS=a,b")
    release = asyncio.Event()
    provider.script = {"a": limited(600), "b": stream(chunk("x"), release, chunk(finish="stop"), DONE)}
    proxy = await spawn("")
    under_way = asyncio.create_task(proxy.chat(stream=True))
    await until(lambda: len(provider.calls) == 2)

    keys.write_text("MOCK_API_KEYS=a,c\nPROXY_API_KEY=new")
    await until(lambda: "Configuration reloaded" in proxy.command.output)
    assert [(await proxy.chat(key=key)).status for key in (None, "new", "new")] == [401, 200, 200]
    keys.write_text('MOCK_API_KEYS="a,d')
    await until(lambda: "The old configuration stays: keys.env, line 1" in proxy.command.output)
    await proxy.chat(key="new")
    release.set()
    assert (await under_way).text.endswith(DONE) and provider.keys() == ["a", "b", "c", "c", "c"]


async def test_a_key_added_while_callers_wait_serves_them(spawn, provider, tmp_path):
    provider.script, proxy = {"a": limited(25)}, await spawn("a")
    waiting = asyncio.gather(proxy.chat(), proxy.embed("x"))
    await until(lambda: len(provider.calls) == 2)
    (tmp_path / "keys.env").write_text("MOCK_API_KEY_NEW=new")
    assert [answer.headers["x-rotator-key"] for answer in await waiting] == ["mock-new"] * 2


async def test_sigterm_drains_to_a_deadline(spawn, provider):
    release = asyncio.Event()
    steps = [
        stream(chunk("x"), release, chunk(finish="stop"), DONE),
        after(release),
        stream(chunk("x"), 600),
        after(600),
    ]
    provider.script, proxy, asked = {"a": steps}, await spawn("a", ROTATOR_DRAIN_TIMEOUT=1), []
    for request in (proxy.chat(stream=True), proxy.embed("x"), proxy.chat(stream=True), proxy.chat()):
        asked.append(asyncio.create_task(request))
        await until(lambda: len(provider.calls) == len(asked))
    proxy.command.process.terminate()
    await asyncio.sleep(0.2)
    release.set()
    finished, embedded, cut, unanswered = await asyncio.gather(*asked)
    assert (finished.text.endswith(DONE), embedded.status, unanswered.status) == (True, 200, 503)
    assert "error" in events_of(cut.text)[-1]
    assert await proxy.command.wait() == 0 and "Traceback" not in proxy.command.output


async def test_a_worker_that_starts_late_serves_with_the_edits_made_meanwhile(stack, provider, tmp_path):
    proxy, listener = Proxy(load_settings()), socket.create_server(("127.0.0.1", 0))
    (tmp_path / "keys.env").write_text(f"MOCK_API_BASE={provider.url}")
    endpoint = Endpoint(f"http://127.0.0.1:{listener.getsockname()[1]}", None)
    stack.push_async_callback(endpoint.aclose)
    async with proxy.listening(listener, is_worker=True):
        assert (await endpoint.chat()).status == 200


def kill_workers(proxy):
    if sys.platform != "linux":
        pytest.skip("finds the workers in /proc")
    parent = proxy.command.process.pid
    for child in Path(f"/proc/{parent}/task/{parent}/children").read_text().split():
        if b"spawn_main" in Path(f"/proc/{child}/cmdline").read_bytes():
            os.kill(int(child), signal.SIGKILL)


async def test_a_replacement_worker_keeps_the_last_good_configuration_while_the_file_is_broken(spawn, tmp_path):
    (keys := tmp_path / "keys.env").write_text("PROXY_API_KEY=revoked\nMOCK_API_KEY_OLD=old")
    proxy, fresh = await spawn("", ["--workers", "2"]), {"Connection": "close"}
    keys.write_text("PROXY_API_KEY=current\nMOCK_API_KEY_NEW=new")
    await until(lambda: "Configuration reloaded" in proxy.command.output)
    keys.write_text('PROXY_API_KEY="')
    kill_workers(proxy)
    revoked, current = [await proxy.chat(key=key, headers=fresh) for key in ("revoked", "current")]
    assert (revoked.status, current.status, current.headers.get("x-rotator-key")) == (401, 200, "mock-new")


async def test_a_replacement_worker_requires_a_key_if_one_ever_was_and_keeps_its_store(spawn, tmp_path):
    proxy, fresh = await spawn("a", ["--workers", "2"]), {"Connection": "close"}
    (keys := tmp_path / "keys.env").write_text("ROTATOR_CLIENTS__APP__KEY=app")
    await until(lambda: "Configuration reloaded" in proxy.command.output)
    keys.write_text(f"REDIS_URL=redis://127.0.0.1:{free_port()}")
    kill_workers(proxy)
    assert [(await proxy.chat(key=key, headers=fresh)).status for key in ("app", None)] == [401, 401]
    assert (await proxy.get("/health", headers=fresh)).json == {"status": "ok"}  # on the store that it began with
