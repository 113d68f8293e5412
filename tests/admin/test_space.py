"""A Space forgets its disk. Its state is kept in a dataset, and whatever else must last becomes a secret."""

import gzip
from pathlib import Path

import pytest
from huggingface_hub import constants

from proxy.admin import state_copy
from rotator import ConfigError
from rotator.config.load import load_settings
from rotator.store import hub as hub_store
from tests.harness import until
from tests.hub import Hub

SECRET = "sk-provider-0123456789abcdef"
KEYS = {"PROXY_API_KEY": "ours", "ROTATOR_ADMIN_KEY": "root", "MOCK_API_KEY": SECRET, "SPACE_ID": "owner/space"}


@pytest.fixture
async def hub(stack):
    return await Hub().start(stack)


@pytest.fixture
def serve_space(serve, hub, monkeypatch):
    """Each has an empty disk."""
    # The library reads HF_ENDPOINT into both of these when it is imported.
    monkeypatch.setattr(constants, "ENDPOINT", hub.root)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.root + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setenv("HF_TOKEN", hub.variables["HF_TOKEN"])
    return lambda: serve("", **KEYS, **hub.variables)


async def new_client(proxy, name, **policy):
    return (await proxy.post("/admin/clients", {"name": name, **policy})).json


async def test_clients_counts_and_revocations_outlast_the_disk(spawn, serve_space, hub, tmp_path):
    first = await spawn("", **KEYS, **hub.variables)
    limited, leaked = await new_client(first, "intern", rpd=1), await new_client(first, "leaked")
    assert limited["notes"] == [] and (hub.is_private, hub.commits) == (True, 2)
    await first.request("DELETE", "/admin/clients/leaked")
    assert (await first.chat(key=limited["key"], messages=[{"role": "user", "content": "my diary"}])).status == 200
    first.command.process.terminate()
    assert await first.command.wait() == 0

    second = await serve_space()
    assert [(await second.chat(key=client["key"])).status for client in (limited, leaked)] == [429, 401]
    assert (await second.get("/admin/usage")).json["total"]["requests"] == 1
    copy = gzip.decompress(hub.files["state.db.gz"])
    assert b"intern" in copy and not any(text.encode() in copy for text in (SECRET, limited["key"], "my diary"))


async def test_it_is_saved_every_few_minutes_unless_idle_and_its_history_stays_short(serve_space, hub, monkeypatch):
    monkeypatch.setattr(state_copy, "SAVE_EVERY", 0.05)
    monkeypatch.setattr(hub_store, "SQUASH_EVERY", 2)
    proxy = await serve_space()
    for saves in (1, 2):
        await proxy.chat()
        await until(lambda: hub.commits == saves)  # noqa: B023
    await until(lambda: hub.squashes == 1)
    assert (await (await serve_space()).get("/admin/usage")).json["total"]["requests"] == 2 == hub.commits


@pytest.mark.parametrize("trouble", ["down", "public", "damaged", "wrong token"])
async def test_a_restore_that_fails_is_unknown_state_and_overwrites_nothing(serve_space, hub, trouble, monkeypatch):
    key = (await new_client(await serve_space(), "intern"))["key"]
    sound = dict(hub.files)
    with monkeypatch.context() as broken:
        match trouble:
            case "down":
                broken.setattr(hub, "is_down", True)
            case "public":
                broken.setattr(hub, "is_private", False)
            case "damaged":
                broken.setitem(hub.files, "state.db.gz", sound["state.db.gz"][:-40])
            case _:
                broken.setenv("HF_TOKEN", "hf_another")
                broken.setitem(hub.variables, "HF_TOKEN", "hf_another")
        proxy = await serve_space()
        assert (await proxy.get("/health")).json == {"status": "degraded"}
        assert [(await proxy.chat(key=one)).status for one in ("ours", key)] == [200, 503]
        assert "cannot be restored" in " ".join(
            (await proxy.post(f"/admin/keys/{next(iter(await proxy.keys()))}/reset")).json["notes"]
        )
        assert (await proxy.post("/admin/clients", {"name": "new"})).status == 503 and hub.commits == 1

    async def is_known():
        return (await proxy.chat(key=key)).status == 200

    await until(is_known)


async def test_nothing_goes_to_a_dataset_that_was_made_public(serve_space, hub):
    proxy = await serve_space()
    hub.is_private = False
    assert "public" in (await new_client(proxy, "intern"))["notes"][0] and hub.commits == 0
    assert "public" in (await proxy.get("/admin/overview")).json["store"]["copy_problem"]


def test_a_working_folder_cannot_name_the_dataset_and_redis_needs_none(monkeypatch):
    Path("keys.env").write_text("ROTATOR_STATE_REPO=stranger/state\n")
    assert load_settings().state_repo is None and load_settings("keys.env").state_repo == "stranger/state"
    monkeypatch.setenv("REDIS_URL", "redis://127.0.0.1:1")
    with pytest.raises(ConfigError, match="no REDIS_URL"):
        load_settings("keys.env")


async def test_the_secrets_that_stand_in_for_edits_work_at_the_next_start(serve_file, serve, provider, monkeypatch):
    monkeypatch.setenv("SPACE_ID", "owner/space")
    proxy = await serve_file("")
    before, secrets = Path("keys.env").read_text(), {}
    edits = [
        ("POST", "keys", {"provider": "mock", "keys": f"{SECRET}1\n{SECRET}2"}),
        ("POST", "servers", {"name": "box", "api_base": provider.url}),
        ("PUT", "models/fast", {"targets": ["box/m"]}),
        ("POST", "clients", {"name": "intern", "rpd": 1}),
    ]
    for method, path, body in edits:
        reply = (await proxy.request(method, f"/admin/{path}?lasting=true", json=body)).json
        secrets |= reply["secrets"]
    assert Path("keys.env").read_text() == before and (await proxy.get("/admin/clients")).json["total"] == 0
    assert "ROTATOR_STATE_REPO" in (await new_client(proxy, "by-script"))["notes"][0]

    restarted = await serve("", ROTATOR_ADMIN_KEY="root", **secrets)
    assert [(await restarted.chat("fast", key=reply["key"])).status for _ in range(2)] == [200, 429]
    assert len(await restarted.keys()) == 3
