"""What the admin API and the metrics say of keys, of the store and of the configuration."""

import asyncio
from collections import Counter
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rotator.pool.report import ProviderReport
from tests.harness import until
from tests.provider import REVOKED, completion, error, limited, reply

NONE_LEFT = {"x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "2h"}


def for_model(name, step):
    async def choose(call):
        return await step(call) if call.body["model"] == name else None

    return choose


async def overview(proxy, **query):
    return (await proxy.get("/admin/overview", params=query)).json


async def labels(proxy, **query):
    return [key["label"] for key in (await proxy.get("/admin/keys", params=query)).json["keys"]]


async def told(proxy):
    """The keys, once the page, /admin/keys and the metrics are seen to agree on them."""
    keys, view = await proxy.keys(), await overview(proxy)
    families = text_string_to_metric_families((await proxy.get("/metrics")).text)
    [gauge] = [family for family in families if family.name == "rotator_keys"]
    states = Counter(key["state"] for key in keys.values())
    assert states == Counter({sample.labels["state"]: sample.value for sample in gauge.samples})
    assert states == Counter(view["key_counts"] | {"attention": 0}) == Counter(key["state"] for key in view["keys"])
    return keys


async def everywhere(serve, store, keys, act, **variables):
    """What is told where `act` happened, on a replica that was running, and on one that starts after."""
    first, second = [await serve(keys, **store, **variables) for _ in range(2)]
    await act(first)
    here = await told(first)

    async def has_heard():
        return await second.states() == await first.states()

    await until(has_heard)
    there = await told(second)
    await first.client.aclose()
    return [here, there, await told(await serve(keys, **store, **variables))]


async def test_a_key_whose_headers_say_nothing_is_left_is_held_everywhere(serve, provider, shared_store):
    provider.script = {"a": reply(completion({}), headers=NONE_LEFT)}
    for keys in await everywhere(serve, shared_store, "a", lambda proxy: proxy.chat()):
        [model] = keys["mock-a"]["models"]
        assert (keys["mock-a"]["state"], keys["mock-a"]["attention"], model["reason"]) == (
            "cooling",
            True,
            "rate_limit",
        )
        assert 7100 < model["seconds_left"] < 7300


async def test_a_spent_daily_quota_is_spent_everywhere(serve, shared_store):
    for keys in await everywhere(serve, shared_store, "a b", lambda proxy: proxy.chat(), MOCK_RPD=1):
        [spent], [unspent] = keys["mock-a"]["models"], keys["mock-b"]["models"]
        assert (keys["mock-a"]["state"], spent["reason"], spent["quota"][0]["left"]) == ("cooling", "daily_quota", 0)
        assert (keys["mock-b"]["state"], unspent["quota"][0]["left"]) == ("ready", 1)


async def test_a_spent_budget_is_spent_everywhere(serve, provider, shared_store):
    provider.script = {"a": reply(completion({"content": "hi"}, usage={"prompt_tokens": 1000, "completion_tokens": 0}))}
    budgets = '{"mock": {"price": {"input": 1000}, "usd_per_month": 5, "keys": {"a": {"usd_per_day": 1}}}}'
    for keys in await everywhere(serve, shared_store, "a b", lambda proxy: proxy.chat(), ROTATOR_PROVIDERS=budgets):
        [budget] = keys["mock-a"]["quota"]
        assert (keys["mock-a"]["state"], budget["name"], budget["left"]) == ("cooling", "usd_per_day", 0)
        assert (keys["mock-b"]["state"], keys["mock-b"]["quota"]) == ("ready", [])
    [mock] = (await overview(await serve(ROTATOR_PROVIDERS=budgets, **shared_store)))["providers"]
    assert [(budget["limit"], budget["left"]) for budget in mock["quota"]] == [(5, 4)]


async def test_a_rejected_key_whose_rest_has_ended_is_on_trial_until_it_answers(serve, provider, shared_store):
    provider.script = {"a": [REVOKED]}

    async def reject_and_rest(proxy):
        await proxy.chat()
        await asyncio.sleep(0.15)

    for keys in await everywhere(serve, shared_store, "a", reject_and_rest, ROTATOR_SET_ASIDE=0.1):
        key = keys["mock-a"]
        assert (key["state"], key["reason"], key["attention"]) == ("on_trial", "bad_key", True)
    proxy = await serve("a", **shared_store)
    assert (await proxy.chat()).status == 200
    assert await proxy.states() == {"a": "ready"}


@pytest.mark.parametrize("words", ["Forbidden", "Your project does not have access to this model"])
async def test_a_key_that_is_refused_every_call_is_unusable_everywhere(serve, provider, tmp_path, words):
    provider.script = {"a": error(403, words)}

    async def call(proxy):
        assert [(await proxy.chat()).status for _ in range(6)] == [200] * 6

    for keys in await everywhere(serve, {"ROTATOR_STATE_DIR": tmp_path / "shared"}, "a b", call):
        assert [(key["state"], key["attention"]) for key in keys.values()] == [("set_aside", True), ("ready", False)]


@pytest.mark.parametrize("words", ["Forbidden", "Your project does not have access to this model"])
async def test_the_only_key_is_not_called_ready_while_it_is_refused_every_call(serve, provider, words):
    provider.script, proxy = {"a": error(403, words)}, await serve("a")
    for _ in range(4):
        await proxy.chat()
    key = (await told(proxy))["mock-a"]
    assert key["attention"] and key["state"] != "ready"


async def test_a_limit_on_one_model_leaves_a_key_ready_for_the_others(serve, provider):
    provider.script, proxy = {"a": for_model("m", limited(600))}, await serve("a")
    await proxy.chat()
    assert (await told(proxy))["mock-a"]["other_models"] == "ready"
    await proxy.chat("mock/n")
    key = (await told(proxy))["mock-a"]
    assert (key["state"], [(row["model"], row["state"]) for row in key["models"]]) == ("ready", [("m", "cooling")])
    assert [await labels(proxy, model=model, state="ready") for model in ("mock/m", "m", "mock/n")] == [
        [],
        [],
        ["mock-a"],
    ]


async def test_a_key_that_lacks_one_model_in_use_needs_attention(serve, provider):
    provider.script = {"a": for_model("m", error(403, "Your project does not have access to this model"))}
    proxy = await serve()
    for model in "mmnn":
        await proxy.chat(f"mock/{model}")
    key = (await told(proxy))["mock-a"]
    assert (key["state"], key["condition"]) == ("ready", "partly_ready")
    assert await labels(proxy, state="attention") == await labels(proxy, q="access") == ["mock-a"]


async def test_a_mistyped_model_says_nothing_against_a_key(serve, provider):
    provider.script = {"*": for_model("typo", error(404, "No such model", code="model_not_found"))}
    proxy = await serve()
    assert (await proxy.chat("mock/typo")).status == 404
    assert [(key["state"], key["attention"]) for key in (await told(proxy)).values()] == [("ready", False)] * 2


async def test_keys_that_one_request_benched_are_cleared_with_their_rests(serve, provider):
    provider.script, proxy = {key: [error(403, "Your account is suspended")] for key in "ab"}, await serve()
    await proxy.chat()
    assert [key["in_doubt"] for key in (await told(proxy)).values()] == [True, True]
    assert (await proxy.chat()).status == 200
    assert await proxy.states() == {"a": "ready", "b": "ready"}


async def test_the_one_bad_key_of_many_comes_first_and_can_be_found(serve_file, provider):
    provider.script = {"secret349": REVOKED}
    proxy = await serve_file(f"# Ours\nMOCK_API_KEYS={','.join(f'secret{number}' for number in range(500))}\n")
    [label] = await labels(proxy, start=349, limit=1)
    await proxy.post(f"/admin/keys/{label}/check")
    view = await overview(proxy)
    assert (view["keys"][0]["label"], view["key_counts"]["attention"], view["keys_total"]) == (label, 1, 500)
    place = {"file": str(Path("keys.env").absolute()), "line": 4, "variable": "MOCK_API_KEYS", "position": 350}
    assert view["keys"][0]["source"] == {"kind": "file", **place}
    for query in (
        {"state": "Attention"},
        {"q": "INCORRECT api"},
        {"q": label[5:]},
        {"state": "on_trial", "provider": "mock"},
    ):
        assert await labels(proxy, **query) == [label]
    assert await labels(proxy, provider="groq") == []
    pages = [await labels(proxy, start=start, order="attention") for start in (0, 200, 400)]
    assert [len(page) for page in pages] == [200, 200, 100] and len({*pages[0], *pages[1], *pages[2]}) == 500


async def test_a_look_over_many_keys_lets_requests_through(serve_file, monkeypatch):
    proxy = await serve_file(f"MOCK_API_KEYS={','.join(f'secret{number}' for number in range(10_000))}\n")
    looked_at, overall, steps = [], ProviderReport.overall, []
    monkeypatch.setattr(ProviderReport, "overall", lambda *arguments: looked_at.append(1) or overall(*arguments))
    look = asyncio.create_task(overview(proxy))
    while not look.done():
        before = len(looked_at)
        await asyncio.sleep(0)
        steps.append(len(looked_at) - before)
    assert look.result()["key_counts"]["ready"] == 10_000 and max(steps) < 2500


@pytest.mark.parametrize(
    "query", ["limit=1001", "start=-1", "state=broken", "order=size", "q=" + "x" * 201, "labels=[1"]
)
async def test_a_bad_filter_is_named(serve, query):
    answer = await (await serve()).get(f"/admin/keys?{query}")
    assert (answer.status, answer.json["error"]["param"]) == (400, query.partition("=")[0])


async def test_a_reset_forgets_a_learned_limit_and_says_what_it_cannot(serve, provider):
    provider.script, proxy = {"a": [reply(completion({}), headers=NONE_LEFT)]}, await serve("a", MOCK_RPD=2)
    await proxy.chat()
    row = (await proxy.post("/admin/keys/mock-a/reset")).json
    assert (row["state"], row["notes"], (await proxy.chat()).status) == ("ready", [], 200)
    row = (await proxy.post("/admin/keys/mock-a/reset")).json
    assert row["state"] == "cooling" and "declared limits stay" in row["notes"][0]


@pytest.mark.parametrize(
    ("edit", "reason"),
    [("MOCK_API_KEY_B=“new-secret”", "MOCK_API_KEY_B: has a curly quote"), ("MOCK_RPM=many", "MOCK_RPM")],
)
async def test_a_refused_edit_is_told_until_it_is_mended(serve_file, edit, reason):
    proxy = await serve_file("MOCK_API_KEY_A=a\nROTATOR_CLIENTS__APP__KEY=leaked\nROTATOR_ADMIN_KEY=root\n", key="root")
    rotated = Path("keys.env").read_text().replace("leaked", "rotated")
    Path("keys.env").write_text(rotated + edit)
    await proxy.reloader.reload()
    refused = (await overview(proxy))["configuration"]["refused"]
    assert reason in refused and "secret" not in refused
    assert [(await proxy.chat(key=key)).status for key in ("leaked", "rotated")] == [200, 401]
    Path("keys.env").write_text(rotated + "GEMINI_API_KEY=...\nGORQ_API_KEY=x\n")
    await proxy.reloader.reload()
    configuration = (await overview(proxy))["configuration"]
    assert configuration["refused"] is None and await labels(proxy) == ["mock-a"]
    assert {"GEMINI_API_KEY", "GORQ_API_KEY"} <= {notice.split()[0] for notice in configuration["notices"]}


async def test_state_that_cannot_be_saved_is_said_to_be_in_memory(serve):
    Path("a-file").touch()
    proxy = await serve(ROTATOR_STATE_DIR="a-file/state")
    store = (await overview(proxy))["store"]
    assert (store["kind"], store["shared"]) == ("memory", False) and "a-file" in store["problem"]
    assert "lost when it stops" in (await proxy.post("/admin/keys/mock-a/pause")).json["notes"][0]


async def test_a_pause_while_redis_is_away_is_said_to_hold_only_here(serve, redis):
    proxy = await serve(REDIS_URL=redis.url)
    assert (await proxy.post("/admin/keys/mock-a/pause")).json["notes"] == []
    redis.stop()
    row = (await proxy.post("/admin/keys/mock-b/pause")).json
    assert row["state"] == "paused" and "only in this process" in row["notes"][0]
    assert (await overview(proxy))["store"]["shared"] is False


async def test_replies_keep_the_fields_that_programs_rely_on(serve, provider):
    provider.script, proxy = {"a": limited(600)}, await serve(MOCK_RPD=9)
    await proxy.chat()
    view, page = await overview(proxy), (await proxy.get("/admin/keys")).json
    overall = "now store keys keys_total usage processes waiting in_flight series embeddings"
    assert view.keys() >= set(overall.split()) and view["store"].keys() >= {"kind", "degraded"} and page["total"] == 2
    for key in (*view["keys"], *page["keys"], (await proxy.post("/admin/keys/mock-a/pause")).json):
        cause, [model] = {"reason", "detail", "seconds_left"}, key["models"]
        assert key.keys() >= {"label", "provider", "group", "priority", "state", "in_flight", *cause}
        assert model.keys() >= {"model", *cause} and model["quota"][0].keys() >= {"name", "limit", "left", "learned"}
