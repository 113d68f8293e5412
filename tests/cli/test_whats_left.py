"""What `rotator status` and `rotator models` show of quotas and aliases, with a proxy and without."""

import json
import time

import pytest

from rotator import RateLimitError, RotatingClient
from rotator.failures.retry_after import next_midnight
from tests.harness import HI
from tests.routing.providers import FLASH, LISTS, OSS, Pool

GEMINI, GROQ = f"gemini/{FLASH}", f"groq/{OSS}"


@pytest.fixture(params=["sqlite", "redis"])
def pool(request, provider, monkeypatch, tmp_path):
    pool = Pool(provider, {name: LISTS[name] for name in ("gemini", "groq", "anthropic")})
    store = {"REDIS_URL": request.getfixturevalue("redis").url} if request.param == "redis" else {}
    for name, value in (pool.variables | store | {"ROTATOR_STATE_DIR": str(tmp_path / "state")}).items():
        monkeypatch.setenv(name, value)
    return pool


async def use(model, times):
    """Each use is a process of its own, as far as the store can tell."""
    async with RotatingClient.from_env() as client:
        for _ in range(times):
            await client.acompletion(model=model, messages=HI)


async def quotas(rotator):
    return {row["model"]: row for row in json.loads((await rotator("status", "--json")).said)["quotas"]}


async def test_with_no_proxy_it_shows_what_is_left_and_when_that_runs_out(rotator, pool, monkeypatch):
    monkeypatch.setenv("GROQ_RPD", "10")
    await use(GROQ, 8)
    row = (await quotas(rotator))[GROQ]
    assert row["resets_at"] == next_midnight(time.time(), "UTC")
    assert [(one["name"], one["left"], one["limit"], one["estimated"]) for one in row["quota"]] == [
        ("rpd", 2, 10, False)
    ]
    runs_out = time.time() + 900  # two more, at eight an hour
    assert row["runs_out_at"] == (pytest.approx(runs_out, abs=30) if runs_out < row["resets_at"] else None)
    shown = await rotator("status")
    assert shown.status == 0 and "2 of 10 requests" in shown.said and "over $0.0000" not in shown.said


async def test_an_undeclared_quota_is_estimated_from_the_count_at_which_it_ran_out(rotator, pool):
    await use(GEMINI, 3)
    assert (await quotas(rotator))[GEMINI]["quota"] == []
    await use(GEMINI, 2)
    pool.spend("gemini")
    with pytest.raises(RateLimitError):
        await use(GEMINI, 1)
    row = (await quotas(rotator))[GEMINI]
    assert row["state"] == "spent"
    assert row["resets_at"] == pytest.approx(next_midnight(time.time(), "America/Los_Angeles"), abs=90)
    assert "about 0 of 5 requests (estimated)" in (await rotator("status")).said

    shown = " ".join((await rotator("models", "auto")).said.split())
    assert f"{GEMINI} free 1,048,576 passed over: 1 key out of daily or monthly quota or budget; back in " in shown
    assert f"{GROQ} free 131,072 ready anthropic/claude-sonnet-5-5 mid-priced" in shown
    assert "(retired): gemini/gemini-2.5-flash" in shown and "flagship's price): anthropic/claude-opus-5-5" in shown


async def test_the_estimate_holds_on_the_next_day_and_the_admin_api_has_the_same(serve, provider):
    pool = Pool(provider, {"gemini": LISTS["gemini"]})
    proxy = await serve("", **pool.variables, ROTATOR_ALIASES='{"mine": ["groq/x", "gemini/*-flash"]}')
    for _ in range(4):
        await proxy.chat("auto")
    pool.spend("gemini")
    await proxy.chat("auto")
    await proxy.get("/admin/quotas")
    pool.steps.clear()
    proxy.skip(86400)
    await proxy.chat("auto")
    [row] = (await proxy.get("/admin/quotas")).json["models"]
    assert [(one["left"], one["limit"], one["estimated"]) for one in row["quota"]] == [(3, 4, True)]
    mine = (await proxy.get("/admin/models")).json["aliases"][0]
    assert [(model["model"], model["reason"]) for model in mine["models"]] == [
        (GEMINI, None),
        ("gemini/gemini-2.5-flash", "retired"),
        ("groq/x", "its provider has no key"),
    ]
