"""State without Redis."""

import json
import time

import pytest

from tests.harness import until
from tests.provider import REVOKED, limited


@pytest.fixture
def state_file(tmp_path):
    (tmp_path / "state").mkdir()
    return tmp_path / "state/state.json"


async def test_cooldowns_and_daily_counts_survive_a_kill(spawn, provider, state_file):
    provider.script = {"a": limited(600), "b": REVOKED}
    first = await spawn("a b c", MOCK_RPD=3)
    assert str(state_file) in first.command.output
    await first.chat()
    await first.chat()
    await until(lambda: state_file.exists() and ",2]" in state_file.read_text())
    await first.command.kill()
    second = await spawn("a b c", MOCK_RPD=3)
    assert [(await second.chat()).status for _ in range(2)] == [200, 429]
    assert provider.keys() == ["a", "b", "c", "c", "c"]


async def test_two_processes_add_to_one_file(serve, state_file):
    proxies = [await serve(ROTATOR_STATE_DIR=state_file.parent) for _ in range(2)]
    for proxy in proxies:
        await proxy.chat()
        await proxy.client.aclose()
    [row] = (await (await serve(ROTATOR_STATE_DIR=state_file.parent)).get("/admin/usage")).json["usage"]
    assert (row["requests"], row["output_tokens"]) == (2, 6)


@pytest.mark.parametrize(
    "content",
    [
        "",
        '{"version": 1, "facts": {"a',
        "[]",
        '{"version":1,"facts":{"x":{}}}',
        '{"version":1,"usage":{"1":{"a":[1]}}}',
    ],
)
async def test_a_damaged_file_is_a_warning_and_is_kept_aside(serve, state_file, caplog, content):
    state_file.write_text(content)
    assert (await (await serve(ROTATOR_STATE_DIR=state_file.parent)).chat()).status == 200
    assert "is damaged" in caplog.text and state_file.with_suffix(".damaged").read_text() == content


async def test_a_later_releases_file_is_left_alone(serve, state_file, caplog):
    state_file.write_text('{"version": 2, "facts": 5}')
    proxy = await serve(ROTATOR_STATE_DIR=state_file.parent, MOCK_RPD=5)
    await proxy.chat()
    await proxy.client.aclose()
    assert "later release" in caplog.text and state_file.read_text() == '{"version": 2, "facts": 5}'


async def test_an_unwritable_folder_is_one_warning(serve, state_file, caplog):
    state_file.write_text("a file where a folder should be")
    proxy = await serve(ROTATOR_STATE_DIR=state_file / "below")
    await proxy.chat()
    assert (await proxy.get("/admin/usage")).json["usage"][0]["requests"] == 1
    assert caplog.text.count("Cannot write") == 1


async def test_format_1_opens(serve, state_file):
    """Later releases must go on reading exactly this."""
    a, b, now = "4364c2e5f6eda613", "7d468e1c7e2dcf7d", int(time.time())
    facts = [
        {"name": f"cooldown|{a}|other", "kind": "daily_quota", "since": now, "detail": "Used up", "strikes": 1},
        {"name": f"switch|{b}|", "paused": True, "reset_at": 0, "group": b},
    ]
    document = {
        "version": 1,
        "facts": {fact["name"]: fact | {"rank": now + 900, "expires": now + 900} for fact in facts},
        "daily": {f"rpd|{a}|m": [(now // 86400 + 1) * 86400, 2]},
        "usage": {now // 86400: {"app|mock/m": [2, 14, 6, 0]}},
    }
    state_file.write_text(json.dumps(document))
    proxy = await serve(ROTATOR_STATE_DIR=state_file.parent, MOCK_RPD=3)
    [row] = (await proxy.get("/admin/usage")).json["usage"]
    assert (row["client"], row["requests"], row["input_tokens"], row["output_tokens"]) == ("app", 2, 14, 6)
    assert [(await proxy.chat(model)).status for model in ("other", "m", "m")] == [429, 200, 429]
