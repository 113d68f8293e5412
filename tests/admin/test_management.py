"""Adding and removing keys, and making and revoking clients, through the admin API."""

import asyncio
import json
from pathlib import Path

import pytest

from tests.harness import until
from tests.provider import REVOKED, answer

SECRET = "sk-added-0123456789abcdef"
KEYS = {"PROXY_API_KEY": "proxy-key", "ROTATOR_ADMIN_KEY": "admin-key"}


def add(proxy, keys, provider="mock"):
    return proxy.post("/admin/keys", {"provider": provider, "keys": keys})


async def test_a_key_is_in_use_once_added_and_out_of_use_once_removed(serve_file, provider):
    proxy = await serve_file("# mine\nMOCK_API_KEY_OLD=old\n")
    before = Path("keys.env").read_text()
    added = await add(proxy, [SECRET, "old"])
    (label,) = added.json["added"]
    assert added.json["already_present"] == ["mock-old"]
    await asyncio.gather(proxy.chat(), proxy.chat())
    assert set(provider.keys()) == {"old", SECRET}

    listed, removed = await proxy.get("/admin/keys"), await proxy.request("DELETE", f"/admin/keys/{label}")
    assert removed.status == 200 and Path("keys.env").read_text() == before
    await asyncio.gather(proxy.chat(), proxy.chat())
    assert provider.keys()[2:] == ["old", "old"]
    assert SECRET not in added.text + listed.text + removed.text


@pytest.mark.parametrize(
    "body",
    [
        {"provider": "mock", "keys": [f"PROXY_API_KEY={SECRET}", f"# {SECRET}"]},
        {"provider": "mock\nPROXY", "keys": [SECRET]},
        {"provider": "proxy", "keys": [SECRET]},
        {"provider": "mock", "keys": []},
        {"provider": "mock", "keys": [SECRET], "api_base": "http://127.0.0.1:1"},
    ],
)
async def test_a_bad_addition_changes_nothing_and_is_not_quoted(serve_file, body):
    proxy = await serve_file("MOCK_API_KEY=old\n")
    before, answer = Path("keys.env").read_text(), await proxy.post("/admin/keys", body)
    assert answer.status == 400 and SECRET not in answer.text
    assert Path("keys.env").read_text() == before


async def test_a_key_from_the_environment_is_said_to_be_there(serve, monkeypatch):
    proxy = await serve("a")
    monkeypatch.setenv("MOCK_API_BASE", proxy.client.settings.providers["mock"].api_base)
    monkeypatch.setenv("MOCK_API_KEY_A", "a")
    answer = await proxy.request("DELETE", "/admin/keys/mock-a")
    assert answer.status == 409 and "the environment (MOCK_API_KEY_A)" in answer.text


async def test_a_key_is_checked_on_the_spot(serve, provider):
    provider.script = {"b": answer, "*": REVOKED}
    proxy = await serve("a b")
    findings = [(await proxy.post(f"/admin/keys/mock-{name}/check")).json["finding"] for name in "ab"]
    assert findings == ["rejected", "works"]
    assert (await proxy.keys())["mock-a"]["attention"]


async def test_a_client_is_made_changed_and_revoked_on_every_replica(serve, shared_store):
    first, second = [await serve(**KEYS, **shared_store) for _ in range(2)]
    key = (await first.post("/admin/clients", {"name": "Intern", "models": ["mock/m"], "rpd": 2})).json["key"]
    assert [(await second.chat(model, key=key)).status for model in ("mock/m", "mock/other")] == [200, 403]
    assert (await second.get("/admin/keys", key=key)).status == 401
    assert [(await first.chat(key=key)).status for _ in range(2)] == [200, 429]

    changed = await second.request("PATCH", "/admin/clients/intern", json={"rpd": None})
    assert (changed.json["rpd"], changed.json["models"]) == (None, ["mock/m"])

    async def is_answered(proxy):
        return (await proxy.chat(key=key)).status == 200

    await until(lambda: is_answered(first))
    assert key not in (await first.get("/admin/clients")).text
    assert (await first.request("DELETE", "/admin/clients/intern")).json["revoked"]
    assert [(await proxy.chat(key=key)).status for proxy in (first, second)] == [401, 401]


async def test_a_client_outlives_a_restart_as_a_hash(serve, tmp_path):
    state = {**KEYS, "ROTATOR_STATE_DIR": tmp_path / "state"}
    before = await serve(**state)
    key = (await before.post("/admin/clients", {"name": "app"})).json["key"]
    await before.client.aclose()
    assert (await (await serve(**state)).chat(key=key)).status == 200
    stored = b"".join(path.read_bytes() for path in (tmp_path / "state").glob("state.db*"))
    assert b"app" in stored and key[-20:].encode() not in stored


async def test_the_first_client_of_a_keyless_proxy_locks_nobody_out(serve):
    proxy = await serve()
    made = (await proxy.post("/admin/clients", {"name": "app"})).json
    assert "send no key" in " ".join(made["notes"])
    assert (await proxy.get("/admin/clients")).json["keyless"]
    assert [(await proxy.chat(key=key)).status for key in (None, made["key"])] == [200, 200]
    await proxy.request("DELETE", "/admin/clients/app")
    assert (await proxy.chat(key=made["key"])).status == 401


async def test_a_name_belongs_to_one_client(serve, shared_store):
    configured = json.dumps({"fixed": {"key": "fixed-key"}})
    proxies = [await serve(**KEYS, ROTATOR_CLIENTS=configured, **shared_store) for _ in range(2)]
    answers = await asyncio.gather(*(proxy.post("/admin/clients", {"name": "twin"}) for proxy in proxies))
    assert sorted(answer.status for answer in answers) == [200, 409]
    for body, status in ({"name": "fixed"}, 409), ({"name": "admin"}, 400), ({"name": "x", "rpm": -1}, 400):
        assert (await proxies[0].post("/admin/clients", body)).status == status
    assert (await proxies[0].request("DELETE", "/admin/clients/fixed")).status == 409
