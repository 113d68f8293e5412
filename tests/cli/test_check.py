import json

from tests.provider import REVOKED, error, limited, reply


async def test_every_key_gets_a_finding_for_free(command, provider):
    provider.script = {"gone": REVOKED, "poor": error(402), "slow": limited(9), "x": reply({"api_key_blocked": True})}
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
    working, keyless = await command("check", MOCK_API_BASE=provider.url, MOCK_API_KEY_A="a"), await command("check")
    assert (await working.wait(), working.output.split()) == (0, ["KEY", "FINDING", "mock-a", "works"])
    assert await keyless.wait() == 2 and "No keys are configured" in keyless.output
