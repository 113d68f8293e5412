"""`rotator check`, and the same check in the admin API."""

import json
import re

import pytest

from tests.provider import REVOKED, answer, error, limited, reply

KEY = "sk-proj-Ab3dE6gH9jK2mN5pQ8sT1vW4"


async def test_every_key_gets_a_finding_for_free(command, provider):
    provider.script = {"gone": REVOKED, "poor": error(402), "slow": limited(9), "x": reply({"api_key_blocked": True})}
    provider.script |= {"fine": answer, "*": REVOKED}
    keys = {f"MOCK_API_KEY_{key}": key for key in ("fine", "gone", "poor", "slow")}
    bases = {f"{name}_API_BASE": provider.url for name in ("MOCK", "XAI", "NVIDIA")}
    checking = await command("check", "--json", **keys, **bases, XAI_API_KEY_X="x", NVIDIA_API_KEY_N="n")
    assert await checking.wait() == 1
    assert {row["key"]: row["finding"] for row in json.loads(checking.output)["keys"]} == {
        "mock-fine": "works",
        "mock-gone": "rejected",
        "mock-poor": "out of credit",
        "mock-slow": "limited",
        "xai-x": "rejected",
        "nvidia-n": "cannot be told",
    }
    assert {call.request.method for call in provider.calls} == {"GET"}


async def test_the_table_and_the_exit_status(command, provider):
    provider.script = {"a": answer, "*": REVOKED}
    working, keyless = await command("check", MOCK_API_BASE=provider.url, MOCK_API_KEY_A="a"), await command("check")
    assert (await working.wait(), working.output.split()) == (0, ["KEY", "FINDING", "mock-a", "works"])
    assert await keyless.wait() == 2 and "No keys are configured" in keyless.output


async def findings(rotator, monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    return {row["key"]: row for row in json.loads((await rotator("check", "--json")).said)["keys"]}


async def checks_only_the_form(call):
    return None if re.fullmatch(r"sk-proj-\w{24}", call.key) else await REVOKED(call)


@pytest.mark.parametrize("name", ["mine", "openai", "vllm"])
@pytest.mark.parametrize(
    ("to_a_wrong_key", "finding"),
    [
        (REVOKED, "works"),
        (error(403, "Forbidden"), "works"),
        (answer, "cannot be told"),
        (checks_only_the_form, "cannot be told"),
        (limited(9), "cannot be told"),
        (error(503), "cannot be told"),
    ],
)
async def test_a_key_works_only_if_a_wrong_one_fails(rotator, monkeypatch, provider, name, to_a_wrong_key, finding):
    provider.script = {KEY: answer, "second": answer, "*": to_a_wrong_key}
    variables = {f"{name}_API_BASE".upper(): provider.url, f"{name}_API_KEYS".upper(): f"second,{KEY}"}
    assert [row["finding"] for row in (await findings(rotator, monkeypatch, **variables)).values()] == [finding] * 2
    [made_up] = set(provider.keys()) - {KEY, "second"}
    assert KEY[8:16] not in made_up


async def test_a_public_model_list_does_not_clear_a_rejection(serve, provider):
    provider.script, proxy = {"a": [REVOKED]}, await serve()
    for _ in range(2):
        await proxy.chat()
    checked = [(await proxy.post(f"/admin/keys/mock-{name}/check")).json["finding"] for name in "ab"]
    assert checked == ["rejected", "cannot be told"] and (await proxy.keys())["mock-a"]["attention"]


async def test_a_key_that_is_known_to_be_spent_says_so(rotator, monkeypatch, serve, provider, tmp_path):
    shared = {"ROTATOR_STATE_DIR": tmp_path / "state", "ROTATOR_PROVIDERS__MOCK__KEYS__CAPPED__RPD": 1}
    daily = error(429, "Rate limit reached on requests per day (RPD). Please try again in 7h.")
    provider.script = {"poor": [error(402)], "daily": [daily], "capped": answer, "fine": answer, "*": REVOKED}
    expected = {"poor": "out of credit", "daily": "spent", "capped": "spent", "fine": "works"}
    proxy = await serve(" ".join(expected), **shared)
    for _ in range(6):
        assert (await proxy.chat()).status == 200
    provider.script |= dict.fromkeys(expected, answer)

    on_the_page = {name: (await proxy.post(f"/admin/keys/mock-{name}/check")).json["finding"] for name in expected}
    await proxy.get("/admin/requests")  # which saves the usage at once
    keys = {f"MOCK_API_KEY_{name.upper()}": name for name in expected}
    rows = await findings(rotator, monkeypatch, MOCK_API_BASE=provider.url, **keys, **shared)
    assert on_the_page == expected == {name: rows[f"mock-{name}"]["finding"] for name in expected}
    assert "spent" in rows["mock-poor"]["reason"]
    await proxy.post("/admin/keys/mock-poor/reset")
    assert (await findings(rotator, monkeypatch))["mock-poor"]["finding"] == "works"
