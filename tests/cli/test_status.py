"""`rotator status`."""

import json

from tests.provider import error


async def test_it_finds_the_proxy_and_shows_its_keys_and_todays_usage(rotator, spawn, provider, monkeypatch):
    assert "No keys are configured" in (await rotator("status")).said
    provider.script["a"] = error(401, "Incorrect API key \x1b[2Jprovided", code="invalid_api_key")
    proxy = await spawn(ROTATOR_ADMIN_KEY="boss", MOCK_API_KEY_B="sk-good-0123456789", ROTATION_MODE_MOCK="sequential")
    await proxy.chat(), await proxy.chat()
    refused = await rotator("status")
    assert refused.status == 1 and "ROTATOR_ADMIN_KEY" in refused.said

    monkeypatch.setenv("ROTATOR_ADMIN_KEY", "boss")
    shown = await rotator("status")
    lines = {line.split()[0]: " ".join(line.split()[1:]) for line in shown.said.splitlines() if line}
    assert lines["mock-a"].startswith("set aside 0 ") and "bad key" in lines["mock-a"]
    assert lines["mock-b"] == "ready 2 0 14 6 unknown" and lines["mock/m"].startswith("2 ")
    assert "\x1b" not in shown.said and "sk-good" not in shown.said
    report = json.loads((await rotator("status", "--json", "--url", proxy.url)).said)
    assert (report["url"], report["today"]["total"]["input_tokens"]) == (proxy.root, 14)


async def test_another_server_is_not_taken_for_the_proxy(rotator, provider):
    refused = await rotator("status", "--url", provider.root)
    assert refused.status == 1 and refused.said.count("\n") == 1
