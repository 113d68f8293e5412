"""The state folder, and what can go wrong with it."""

import asyncio
import contextlib
import json
import shutil
import sqlite3
import time

import pytest

from rotator.store import sqlite
from rotator.store.sqlite import SqliteStore
from tests.harness import until
from tests.provider import REVOKED
from tests.store.support import Process, health_becomes, requests_counted, sees, warnings


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "state").mkdir()
    return tmp_path / "state"


def opened(folder):
    return contextlib.closing(sqlite3.connect(folder / "state.db", isolation_level=None))


async def test_the_files_are_private_versioned_and_in_wal_mode(serve, tmp_path):
    folder = tmp_path / "new"
    store = (await serve(ROTATOR_STATE_DIR=folder)).client.operations.store
    assert (store.kind, store.place) == ("sqlite", str(folder / "state.db"))
    assert {path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()]} == {0}
    with opened(folder) as raw:
        assert [raw.execute(f"PRAGMA {name}").fetchone()[0] for name in ("user_version", "journal_mode")] == [2, "wal"]


async def test_the_proxy_and_an_embedding_job_share_a_limit(serve, command, provider, folder, tmp_path):
    proxy = await serve("a", MOCK_RPM=5, ROTATOR_STATE_DIR=folder)
    for number in range(3):
        await proxy.embed(f"query {number}")
    (tmp_path / "in.txt").write_text("".join(f"text {number}\n" for number in range(5)))
    variables = {"MOCK_API_BASE": provider.url, "MOCK_API_KEY": "a", "MOCK_RPM": 5, "MOCK_EMBED_BATCH": 1}
    job = await command("embed", "in.txt", "--model", "mock/e", "--out", "v.npy", "--max-wait", "0", **variables)
    assert await job.wait() != 0
    assert ((await proxy.embed("one more")).status, len(provider.calls)) == (429, 5)


async def test_calls_that_ask_together_share_a_transaction(stack, folder, monkeypatch):
    process, sizes, commit = await Process(state_dir=folder).start(stack), [], SqliteStore.commit
    monkeypatch.setattr(
        SqliteStore, "commit", lambda self, batch: sizes.append(len(batch.calls)) or commit(self, batch)
    )
    assert all(await asyncio.gather(*(process.spend(rpm=100) for _ in range(100))))
    assert sizes == [100]


async def test_expired_rows_go_away(stack, folder):
    process = await Process(state_dir=folder).start(stack)
    await process.spend(rpm=5, rpd=5)
    process.wrong_by = 2 * 86400
    await process.spend(model="later", rpm=5)
    with opened(folder) as raw:
        assert raw.execute("SELECT name FROM windows").fetchall() == [("rpm|key|later",)]


async def test_state_json_is_imported_once_by_processes_that_start_together(serve, folder):
    content = json.dumps({"version": 1, "usage": {int(time.time() // 86400): {"app|mock/m": [2, 14, 6, 0]}}})
    (folder / "state.json").write_text(content)
    stores = [SqliteStore(folder) for _ in range(6)]
    await asyncio.gather(*(store.open() for store in stores))
    await asyncio.gather(*(store.aclose() for store in stores))
    assert await requests_counted(await serve(ROTATOR_STATE_DIR=folder)) == 2
    assert (folder / "state.json").read_text() == content


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "is damaged"),
        ('{"version": 1, "facts": {"a', "is damaged"),
        ('{"version":1,"facts":{"x":{}}}', "is damaged"),
        ('{"version":1,"usage":{"1":{"a":[1]}}}', "is damaged"),
        ('{"version": 2, "facts": 5}', "later release"),
    ],
)
async def test_a_state_json_that_cannot_be_imported_is_one_warning(serve, folder, caplog, content, said):
    (folder / "state.json").write_text(content)
    assert (await (await serve(ROTATOR_STATE_DIR=folder)).chat()).status == 200
    [warning] = warnings(caplog)
    assert said in warning and (folder / "state.json").read_text() == content


@pytest.mark.parametrize("said", ["it is damaged", "later release", "Not a directory"])
async def test_a_file_that_cannot_be_opened_is_one_warning_and_is_left_alone(serve, folder, caplog, said):
    if said == "later release":
        with opened(folder) as raw:
            raw.execute("PRAGMA user_version = 3")
    else:
        (folder / "state.db").write_text("not a database, " * 100)
    before = (folder / "state.db").read_bytes()
    state_dir = folder / "state.db/below" if said == "Not a directory" else folder
    proxy = await serve("a", MOCK_RPD=2, ROTATOR_STATE_DIR=state_dir)
    assert [(await proxy.chat()).status for _ in range(3)] == [200, 200, 429]
    store = proxy.client.operations.store
    assert (store.kind, store.degraded, await requests_counted(proxy)) == ("memory", said != "Not a directory", 2)
    assert store.place.startswith("memory") and said in store.place
    await proxy.client.aclose()
    [warning] = warnings(caplog)
    assert said in warning and [path.read_bytes() for path in folder.iterdir()] == [before]


async def test_after_damage_it_goes_on_with_what_it_knew(serve, provider, folder, caplog, monkeypatch):
    monkeypatch.setattr(sqlite, "DROP_CACHE_EVERY", 0)
    provider.script = {"a": REVOKED}
    earlier = await serve(MOCK_RPD=3, ROTATOR_STATE_DIR=folder)
    await earlier.chat()
    await earlier.client.aclose()
    proxy = await serve(MOCK_RPD=3, ROTATOR_STATE_DIR=folder)
    for name in ("state.db", "state.db-wal"):
        (folder / name).write_bytes(b"?" * (folder / name).stat().st_size)
    await health_becomes(proxy, "degraded")
    assert [(await proxy.chat()).status for _ in range(3)] == [200, 200, 429]
    assert (provider.keys(), await requests_counted(proxy)) == (["a", "b", "b", "b"], 3)
    await proxy.client.aclose()
    [warning] = warnings(caplog)
    assert "it is damaged" in warning and (folder / "state.db").exists()


@pytest.mark.parametrize(("pragma", "said"), [("max_page_count = 1", "disk is full"), ("query_only = ON", "readonly")])
async def test_a_disk_that_takes_no_more_is_one_warning_and_is_caught_up_with(
    stack, folder, caplog, monkeypatch, pragma, said
):
    process = await Process(state_dir=folder).start(stack)
    write = sqlite._File.write

    def hindered(file, work, deadline):
        file._connection.execute(f"PRAGMA {pragma}")
        return write(file, work, deadline)

    with monkeypatch.context() as patch:
        patch.setattr(sqlite._File, "write", hindered)
        assert all(await asyncio.gather(*(process.spend(model=f"m{n}", rpd=1) for n in range(500))))
        assert (process.sync.kind, process.sync.degraded) == ("memory", True)
    await until(lambda: process.sync.kind == "sqlite")
    warning, recovery = warnings(caplog)
    assert said in warning and "is back" in recovery
    assert not await (await Process(state_dir=folder).start(stack)).spend(model="m7", rpd=1)


async def test_another_processs_lock_holds_up_no_request_for_long(serve, folder, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCK_WAIT", 0.2)
    proxy = await serve("a", MOCK_RPD=5, ROTATOR_STATE_DIR=folder)
    with opened(folder) as raw:
        raw.execute("BEGIN IMMEDIATE")
        assert [(await proxy.chat()).status for _ in range(3)] == [200] * 3
        await health_becomes(proxy, "degraded")
    await health_becomes(proxy, "ok")
    other = await serve("a", MOCK_RPD=5, ROTATOR_STATE_DIR=folder)
    assert [(await other.chat()).status for _ in range(3)] == [200, 200, 429]


async def test_without_declared_limits_a_request_does_not_wait_for_the_store(serve, folder, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCK_WAIT", 60)
    proxy = await serve(ROTATOR_STATE_DIR=folder)
    with opened(folder) as raw:
        raw.execute("BEGIN IMMEDIATE")
        assert (await asyncio.wait_for(proxy.chat(), 10)).status == 200


async def test_a_folder_that_is_deleted_is_filled_again(serve, provider, folder):
    provider.script = {"a": REVOKED}
    proxy = await serve(MOCK_RPD=2, ROTATOR_STATE_DIR=folder)
    await proxy.chat()
    shutil.rmtree(folder)
    newcomer = await serve(MOCK_RPD=2, ROTATOR_STATE_DIR=folder)
    await sees(newcomer, a="set_aside")
    assert [(await newcomer.chat()).status for _ in range(2)] == [200, 429]
