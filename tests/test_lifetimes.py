"""What a reload, a shutdown or a failing background task may and may not do."""

import asyncio
import gc
import json
import logging
import socket
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from proxy.reload import Reloader
from proxy.telemetry.log import Log
from rotator import RotatingClient, RotatorError, Settings, StreamError
from rotator.dialects import sse
from rotator.model.request import Request
from rotator.pipeline.followed_stream import FollowedStream
from rotator.pipeline.observers import Observer
from rotator.pipeline.stages import MAX_TURNS, StageBarrier
from rotator.routing.snapshot import Snapshot
from rotator.tasks import Supervisor
from tests.clock import virtual
from tests.harness import HI, until
from tests.provider import after, error


def reload(proxy, **changes):
    return proxy.client.reconfigure(proxy.client.settings.model_copy(update=changes))


@pytest.mark.parametrize("gone", ["provider", "key"])
async def test_no_call_begins_on_a_key_that_a_reload_removed(serve, provider, gone):
    provider.script = {"a": after(release := asyncio.Event())}
    proxy = await serve("a", MOCK_CONCURRENCY=1, MOCK_EMBED_BATCH=1)
    asked = asyncio.gather(proxy.embed(list("abcdefgh")), *(proxy.chat() for _ in range(20)))
    await until(lambda: provider.calls and proxy.client.operations.waiting >= 20)
    left = {"mock": {"api_base": provider.url, "api_keys": ["b"]}} if gone == "key" else {}
    await proxy.client.reconfigure(Settings(providers=left))
    release.set()
    statuses = sorted(answer.status for answer in await asked)
    assert provider.keys().count("a") == 1
    assert statuses[1:] == [200 if gone == "key" else 503] * 20


@pytest.mark.parametrize("turns", range(6))
async def test_a_key_removed_between_its_lease_and_its_call_is_not_used(serve, provider, turns):
    proxy = await serve("a", MOCK_RPM=100)
    pool, snapshot = proxy.services.pool, Snapshot(Settings())
    asking = asyncio.create_task(proxy.client.acompletion(model="mock/m", messages=HI))
    while not proxy.client.operations.in_flight:
        await asyncio.sleep(0)
    for _ in range(turns):
        await asyncio.sleep(0)
    pool.configure(snapshot)
    with pytest.raises(RotatorError, match="No key is usable"):
        await asking
    assert not provider.calls and not proxy.client.operations.in_flight


@pytest.mark.parametrize(("model", "status"), [("mock/other", 403), ("mock/m", 429)])
async def test_a_client_deleted_while_its_body_uploads_keeps_its_policy(serve, provider, model, status):
    client = {"ROTATOR_CLIENTS__APP__KEY": "app", "ROTATOR_CLIENTS__APP__MODELS": "mock/m"}
    proxy = await serve(PROXY_API_KEY="own", ROTATOR_CLIENTS__APP__RPD=1, **client)
    assert (await proxy.chat(key="app")).status == 200

    async def body():
        yield b" "
        await asyncio.sleep(0.1)
        await reload(proxy, clients={})
        yield json.dumps({"model": model, "messages": HI}).encode()

    assert (await proxy.request("POST", "/v1/chat/completions", key="app", data=body())).status == status
    assert ((await proxy.chat(key="app")).status, len(provider.calls)) == (401, 1)


async def test_deleting_the_last_client_locks_the_proxy_and_does_not_open_it(serve):
    proxy = await serve(ROTATOR_CLIENTS__APP__KEY="app")
    await reload(proxy, clients={})
    answers = [await proxy.chat(), await proxy.chat(key="app"), await proxy.get("/admin/keys")]
    assert [answer.status for answer in answers] == [401] * 3


async def test_no_edit_turns_auth_off_or_stops_later_ones(spawn, tmp_path):
    (keys := tmp_path / "keys.env").write_text("PROXY_API_KEY=first")
    proxy = await spawn()
    keys.write_text("PROXY_API_KEY=second")  # before the watcher's first look is over
    await until(lambda: "Configuration reloaded" in proxy.command.output)
    for edit, said in (("", "PROXY_API_KEY is gone"), ("PROXY_API_KEY=x\nROTATOR_ALIASES=" + "[" * 5000, "ALIASES")):
        keys.write_text(edit)
        await until(lambda said=said: said in proxy.command.output)
        answers = [await proxy.chat(), await proxy.get("/admin/keys"), await proxy.chat(key="second")]
        assert [answer.status for answer in answers] == [401, 401, 200]
    keys.write_text("PROXY_API_KEY=third")
    await until(lambda: proxy.command.output.count("Configuration reloaded") == 2)
    assert (await proxy.chat(key="third")).status == 200


async def test_an_edit_made_while_the_proxy_starts_is_loaded(serve, tmp_path):
    proxy, log = await serve(), Log("off")
    (tmp_path / "keys.env").write_text("PROXY_API_KEY=early")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        watching = asyncio.create_task(Reloader(proxy.client, log, None, listener).keep_watching())
        await until(lambda: proxy.client.settings.proxy_api_key)
        watching.cancel()
    log.close()
    assert (await proxy.chat()).status == 401


@pytest.mark.parametrize("turns", [0, 2, 5, 20])
async def test_closing_gives_every_caller_an_answer_or_a_typed_error(serve, redis, turns):
    client = (await serve(REDIS_URL=redis.url, MOCK_RPM=1000)).client
    asked = [client.acompletion(model="mock/m", messages=HI) for _ in range(10)]
    outcomes = asyncio.gather(*asked, client.aembedding(model="mock/e", input="x"), return_exceptions=True)
    for _ in range(turns):
        await asyncio.sleep(0)
    await client.aclose()
    async with asyncio.timeout(5):
        assert all(isinstance(outcome, dict | RotatorError) for outcome in await outcomes)


@pytest.mark.parametrize("refusal", [error(404, "No such model"), error(400, "Zorp", code="model_not_found")])
async def test_unknown_model_names_leave_no_state_behind(serve, provider, refusal):
    provider.script, proxy = {"*": refusal}, await serve("a", MOCK_RPD=50)
    for number in range(40):
        await proxy.chat(f"mock/m{number}")
    await proxy.client.aclose()
    restarted = await serve("a", MOCK_RPD=50, ROTATOR_STATE_DIR=proxy.client.settings.state_dir)
    for state in (proxy.services.pool.state, restarted.services.pool.state):
        state.sweep()
        assert not state.windows.by_name
    assert {entry.name.partition("|")[0] for entry in restarted.services.pool.state.entries()} == {"process"}


@virtual
async def test_a_background_task_that_fails_is_logged_and_restarted(caplog):
    runs, tasks = [], Supervisor()

    async def work():
        runs.append(asyncio.get_running_loop().time())
        if len(runs) < 4:
            raise RecursionError

    tasks.keep_running("chore", work)
    await asyncio.sleep(100)
    assert [round(at, 1) for at in runs] == [0, 0.5, 1.5, 3.5]
    assert [record.levelno for record in caplog.records if "'chore'" in record.message] == [logging.ERROR] * 3


async def test_each_request_is_reported_once_even_if_an_observer_fails(provider, caplog):
    records = []

    class Broken(Observer):
        def observe(self, ended):
            raise ValueError

    class Keeper(Observer):
        def observe(self, ended):
            records.extend(ended.records)

    async with RotatingClient(
        {"openai": "a"}, api_bases={"openai": provider.url}, observers=[Broken(), Keeper()]
    ) as client:
        await client.acompletion(model="m", messages=HI)
        async with await client.acompletion(model="m", messages=HI, stream=True) as stream:
            assert [chunk async for chunk in stream]
        await client.aembedding(model="e", input="x")
    assert [(record.target, record.usage.total) for record in records] == [("openai/m", 10)] * 2 + [("openai/e", 2)]
    assert "The observer Broken failed" in caplog.text


@pytest.mark.parametrize("stream", [False, True])
async def test_a_prompt_is_freed_when_its_request_ends_and_not_at_the_next_collection(serve, stream):
    proxy = await serve()
    gc.disable()
    try:
        assert (await proxy.chat(stream=stream, user="freed at once")).status == 200
        await until(lambda: not proxy.client.operations.in_flight)
        assert not [one for one in gc.get_objects() if type(one) is Request and one.body.get("user") == "freed at once"]
    finally:
        gc.enable()


@pytest.mark.parametrize(("arrivals", "first_group"), [(1, 1), (4, 4), (3 * MAX_TURNS, MAX_TURNS)])
async def test_the_barrier_releases_together_those_who_keep_arriving_but_holds_nobody_for_long(arrivals, first_group):
    barrier, waits = StageBarrier(), []
    barrier.wait().cancel()  # a caller who has left
    while len(waits) < arrivals and not any(wait.done() for wait in waits):
        waits.append(barrier.wait())
        await asyncio.sleep(0)
    await waits[0]
    assert sum(wait.done() for wait in waits) == first_group


def test_a_file_name_that_is_not_unicode_does_not_break_the_json_log(capsys):
    log = Log("json")
    log.say("Cannot read \udcff.env")
    log.close()
    assert json.loads(capsys.readouterr().out)["message"] == "Cannot read \\udcff.env"


async def test_a_followed_stream_gives_an_unended_last_event_and_fails_on_an_endless_one(monkeypatch):
    def followed(*pieces):
        source = SimpleNamespace(read=AsyncMock(side_effect=[*pieces, b"", b""]))
        return FollowedStream(source, (), Mock(), idle_timeout=5)

    stream = followed(b'data: {"type":"response.completed"}')
    assert b"response.completed" in await stream.read() and not await stream.read()
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 10)
    with pytest.raises(StreamError):
        await followed(b"data: ", b"x" * 20).read()
