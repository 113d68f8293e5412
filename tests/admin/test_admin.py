"""The admin API, client keys, metrics and the log."""

import asyncio
import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.harness import until
from tests.provider import REVOKED, completion, error, limited, reply

TEAM = """
proxy_api_key = "ours"
[clients.app]
key = "app-key"
models = ["mock/m*", "smart"]
rpm = 3
[clients.ann]
key = "ann-key"
tpd = 45
"""


def metric(text, name, **labels):
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return sum(s.value for s in samples if s.name == f"rotator_{name}" and labels.items() <= s.labels.items())


@pytest.fixture
def serve_team(serve, tmp_path):
    (folder := tmp_path / ".config/rotator-proxy").mkdir(parents=True)
    (folder / "rotator.toml").write_text(TEAM)
    return lambda **variables: serve(PROXY_API_KEY="ours", **variables)


READS = ["/metrics", "/admin/keys", "/admin/usage", "/admin/overview", "/admin/clients", "/admin/requests"]
CHANGES = [
    *(("POST", f"/admin/keys/mock-a/{action}") for action in ("pause", "resume", "reset", "check")),
    ("POST", "/admin/keys"),
    ("DELETE", "/admin/keys/mock-a"),
    ("POST", "/admin/clients"),
    ("PATCH", "/admin/clients/app"),
    ("DELETE", "//admin/clients/app/"),
]


@pytest.mark.parametrize(("admin_key", "reader"), [("", "ours"), ("root", "root"), ("ours", "ours")])
async def test_only_the_admin_key_makes_changes(serve_team, provider, admin_key, reader):
    proxy = await serve_team(ROTATOR_ADMIN_KEY=admin_key)
    for key in (None, "app-key", "ours", "root"):
        assert {(await proxy.get(path, key=key)).status for path in READS} == {200 if key == reader else 401}
        if key != admin_key:
            answers = [await proxy.request(method, path, key=key, json={"name": "new"}) for method, path in CHANGES]
            assert {answer.status for answer in answers} == {403 if key == "ours" else 401}
            assert all("ROTATOR_ADMIN_KEY" in answer.text for answer in answers)
    assert (await proxy.get("/admin/overview", key=reader)).json["read_only"] == (not admin_key)
    assert (await proxy.states(), provider.calls) == ({"a": "ready", "b": "ready"}, [])
    if admin_key:
        assert (await proxy.post("/admin/keys/mock-a/pause", key=admin_key)).json["state"] == "paused"
    assert (await proxy.get("/", key=None)).status == 200


async def test_pausing_resuming_and_resetting(serve, provider):
    provider.script, proxy = {"b": [limited(600)]}, await serve()
    assert (await proxy.post("/admin/keys/mock-a/pause")).json["state"] == "paused"
    assert (await proxy.chat()).status == 429
    [rest] = (await proxy.keys())["mock-b"]["models"]
    assert (rest["model"], rest["reason"], round(rest["seconds_left"], -2)) == ("m", "rate_limit", 600)
    for label, action in (("mock-b", "reset"), ("mock-a", "resume")):
        await proxy.post(f"/admin/keys/{label}/{action}")
        assert label in [(await proxy.chat()).headers["x-rotator-key"] for _ in range(2)]
    assert [(await proxy.post(f"/admin/keys/{path}")).status for path in ("mock-z/pause", "mock-a/eat")] == [404, 404]


async def test_a_prompt_that_a_refusal_quotes_is_not_kept(serve, provider):
    provider.script, proxy = {"a": error(402, "No credit for: my private medical question")}, await serve()
    await proxy.chat(messages=[{"role": "user", "content": "my private medical question"}])
    assert (await proxy.keys())["mock-a"]["detail"] == "No credit for: ..."


async def test_the_overview_tells_where_time_and_calls_went(serve, provider):
    left = {"x-ratelimit-remaining-requests": "5", "x-ratelimit-reset-requests": "9s"}
    left |= {"x-ratelimit-remaining-requests-day": "50"}
    provider.script = {"a": [error(503, headers={"retry-after": "0.2"}), reply(completion({}), headers=left)]}
    proxy = await serve("a", MOCK_EMBED_BATCH=2)
    await proxy.chat()
    for texts in ("abcdefgh", "a", "b"):
        await proxy.embed(list(texts))
    view = (await proxy.get("/admin/overview")).json
    assert (await proxy.get("/admin/requests")).json["requests"][-1]["attempts"][1]["wait_ms"] >= 190
    assert view["embeddings"] == {"requests": 3, "inputs": 10, "calls": 4, "calls_saved": 2, "cache_hits": 2}
    [model] = view["keys"][0]["models"]
    assert {quota["name"]: quota["left"] for quota in model["quota"]} == {"requests": 5, "requests-day": 50}


async def test_a_client_key_has_its_models_and_limits(serve_team, provider):
    proxy = await serve_team(ROTATOR_ALIASES='{"smart": "mock/big"}')
    assert {model["id"] for model in (await proxy.get("/v1/models", key="app-key")).json["data"]} == {"mock/m", "smart"}
    answers = [await proxy.chat(model, key="app-key") for model in ("mock/big", "big", "m", "smart", "mock/m", "m")]
    assert [answer.status for answer in answers] == [403, 403, 200, 200, 200, 429]
    assert "rpm limit of 3" in answers[-1].text and int(answers[-1].headers["retry-after"]) <= 61
    assert (await proxy.chat(key="app-key", models=["big"])).status == 403
    assert ((await proxy.embed("x", key="app-key")).status, len(provider.calls)) == (403, 4)
    assert (await proxy.chat()).status == 200


async def test_a_clients_budget_and_usage_add_up_across_replicas_and_restarts(serve_team, redis):
    for spend in (lambda proxy: proxy.chat(key="ann-key"), lambda proxy: proxy.embed(["x" * 24], key="ann-key")):
        replica = await serve_team(REDIS_URL=redis.url)
        assert (await spend(replica)).status == 200
        await replica.client.aclose()
    proxy = await serve_team(REDIS_URL=redis.url)
    answer = await proxy.chat(key="ann-key")
    assert (answer.status, answer.json["error"]["code"]) == (429, "client_limit_exceeded")
    rows = (await proxy.get("/admin/usage?days=7")).json["usage"]
    assert [(row["client"], row["model"], row["input_tokens"]) for row in rows] == [
        ("ann", "mock/e", 25),
        ("ann", "mock/m", 7),
    ]


async def test_cost_comes_from_the_bundled_prices(serve, provider):
    proxy = await serve(OPENAI_API_BASE=provider.url)
    await proxy.chat("openai/gpt-4o-mini")
    await proxy.chat()
    costs = {row["model"]: row["cost"] for row in (await proxy.get("/admin/usage")).json["usage"]}
    assert costs == {"mock/m": None, "openai/gpt-4o-mini": pytest.approx((7 * 0.15 + 3 * 0.6) / 1e6)}


async def test_metrics_count_what_happened_under_bounded_labels(serve, provider):
    provider.script, proxy = {"a": REVOKED}, await serve()
    await asyncio.gather(*(proxy.chat(f"mock/m{number}") for number in range(230)))
    await proxy.get("/no/such/path")
    await proxy.embed("x")
    await proxy.embed("x")
    text = (await proxy.get("/metrics")).text
    assert metric(text, "requests_total", route="chat/completions", status="200") == 230
    assert metric(text, "attempts_total", outcome="bad_key") == provider.keys().count("a")
    assert (metric(text, "tokens_total", direction="output"), metric(text, "keys", state="set_aside")) == (690, 1)
    assert metric(text, "tokens_total", direction="output", model="other") == 90 and "such" not in text
    assert metric(text, "embedding_inputs_total", source="cache") == 1


@pytest.mark.parametrize("style", ["text", "json"])
async def test_each_request_is_one_line_without_its_prompt(spawn, provider, style):
    provider.script = {"a": REVOKED, "b": [None, error(400, code="two\nlines\x1b[31m")]}
    proxy = await spawn(ROTATOR_LOG_FORMAT=style)
    await proxy.chat(messages=[{"role": "user", "content": "private"}], headers={"x-request-id": "mine-1"})
    await proxy.chat()
    await proxy.chat("mock/two\nlines")
    await until(lambda: proxy.command.output.count("chat/completions") == 3)
    first, *others = proxy.command.output.splitlines()[-3:]
    assert all("chat/completions" in line and line.isprintable() for line in others)
    assert "mine-1" in first and "private" not in proxy.command.output
    if style == "json":
        assert [attempt["outcome"] for attempt in json.loads(first)["attempts"]] == ["bad_key", "ok"]
    else:
        assert "[mock-a:bad_key mock-b:ok]" in first


async def test_any_worker_answers_for_all_of_them(spawn, provider, redis):
    proxy = await spawn(arguments=["--workers", "2"], REDIS_URL=redis.url, ROTATOR_ALIASES='{"x": ["mock/gone"]}')
    fresh, sent = {"Connection": "close"}, 0

    async def overview():
        return (await proxy.get("/admin/overview", headers=fresh)).json

    async def both_up():
        return (await overview())["processes"] == 2

    async def all_counted():
        view, text = await overview(), (await proxy.get("/metrics", headers=fresh)).text
        counts = sum(point["requests"] for point in view["series"]), sum(row["requests"] for row in view["usage"])
        return {*counts, metric(text, "requests_total")} == {sent}

    await until(lambda: len(provider.calls) == 2, 30)  # each looks for the alias's target, to note it on the dashboard
    await until(both_up, 30)
    sent = len(await asyncio.gather(*(proxy.chat(headers=fresh) for _ in range(200))))
    for _ in range(10):
        await until(all_counted)
    proxy.command.process.terminate()
    assert await proxy.command.wait() == 0 and proxy.command.output.count("mock/gone is not among") == 1
