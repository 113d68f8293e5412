"""Every call that a provider may bill is counted, and no budget is passed."""

import asyncio
import contextlib

import aiohttp
import pytest

from tests.harness import HI, until
from tests.limits.support import billing, cut_off, last_request, quota, spent, statuses
from tests.provider import DONE, REVOKED, after, chunk, embedded, error, reply, stream

CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


def cap_of(body):
    return next(filter(None, [*map(body.get, CAPS), body.get("generationConfig", {}).get("maxOutputTokens")]), None)


async def talks_up_to_its_cap(call):
    return await billing(output=min(cap_of(call.body) or 64_000, 64_000) * int(call.body.get("n", 1)))(call)


async def counted(proxy, dollars):
    """Waits until the budget and the usage report both have so much."""

    async def agrees():
        report = (await proxy.get("/admin/usage")).json["usage"]
        return [await spent(proxy), sum(row["known_cost"] for row in report)] == [pytest.approx(dollars, abs=1e-6)] * 2

    await until(agrees, 3)


async def test_a_request_with_no_cap_is_sent_with_one_that_the_budget_affords(metered, provider):
    provider.script, proxy = {"*": talks_up_to_its_cap}, await metered(usd_per_day=0.1)
    assert 200 in await statuses(proxy.chat(n=1 + number % 2) for number in range(10))
    assert 0.099 < sum(cap_of(call.body) * call.body["n"] for call in provider.calls) / 100_000 <= 0.1


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "hi"}),
        ("/v1/responses", {"input": "hi"}),
        ("/v1/chat/completions", {"messages": HI, "max_tokens": -1}),
        ("/v1beta/models/mock/m:generateContent", {"contents": [{"parts": [{"text": "hi"}]}], "generation_config": {}}),
    ],
)
@pytest.mark.parametrize("wire", ["openai", "responses", "anthropic", "gemini"])
async def test_the_cap_arrives_in_every_dialect(serve, provider, path, body, wire):
    budget = '{"mock": {"price": {"input": 10}, "usd_per_day": 0.01}}'
    proxy = await serve(MOCK_WIRE=wire, ROTATOR_PROVIDERS=budget)
    await proxy.post(path, {"model": "mock/m"} | body)
    assert 900 < cap_of(provider.calls[0].body) <= 1000


async def test_a_request_that_the_budget_affords_whole_is_sent_as_it_came(serve, provider):
    proxy = await serve(OPENAI_API_BASE=provider.url, OPENAI_USD_PER_DAY=1)
    assert (await proxy.chat("openai/gpt-4o-mini")).status == 200 and cap_of(provider.calls[0].body) is None


async def test_many_small_calls_with_no_cap_run_at_once_on_two_replicas(metered, provider):
    provider.script = {"*": after(finish := asyncio.Event())}
    replicas = [await metered(usd_per_day=2) for _ in range(2)]
    asking = asyncio.ensure_future(statuses(replicas[number % 2].chat() for number in range(10)))
    await until(lambda: len(provider.calls) == 10)
    finish.set()
    assert await asking == {200: 10} and sum(cap_of(call.body) for call in provider.calls) <= 200_000


@pytest.mark.parametrize("streamed", [False, True])
async def test_replies_with_usage_and_no_answer_are_counted_and_stop_at_the_budget(metered, provider, streamed):
    usage = {"prompt_tokens": 1, "completion_tokens": 2999}
    events = chunk(finish="tool_calls"), 0.01, chunk(choices=[], usage=usage), DONE
    provider.script = {"*": stream(*events) if streamed else billing(1, 2999, {"content": None}, finish=None)}
    proxy = await metered(usd_per_day=0.1)
    await proxy.chat(max_tokens=3000, stream=streamed)
    request = await last_request(proxy)
    assert [attempt["cost"] for attempt in request["attempts"]] == [0.03] * 3 and request["output_tokens"] == 3 * 2999
    assert (await proxy.chat(max_tokens=3000)).status == 429
    await counted(proxy, 0.09)


async def test_an_error_that_states_usage_is_counted_and_one_that_does_not_is_free(metered, provider):
    billed = reply({"error": {"message": "no"}, "usage": {"prompt_tokens": 2000}}, 500)
    provider.script, proxy = {"*": [billed, error(503), billing(1000)]}, await metered("a", usd_per_day=1)
    await proxy.chat()
    assert [attempt["cost"] for attempt in (await last_request(proxy))["attempts"]] == [0.02, 0, 0.01]


async def leave_after(proxy, words, **fields):
    body, headers = {"model": "mock/m", "messages": HI, "stream": True} | fields, {"Authorization": "Bearer app"}
    async with proxy.session.post(proxy.url + "/chat/completions", json=body, headers=headers) as response:
        await response.content.readuntil(words)
        response.close()


async def test_a_stream_is_read_to_its_usage_though_its_caller_leaves_at_the_finish(metered, provider):
    usage = chunk(choices=[], usage={"prompt_tokens": 1000, "completion_tokens": 7000})
    provider.script = {"*": stream(chunk("x"), chunk(finish="stop"), 0.2, usage, DONE)}
    await leave_after(proxy := await metered(usd_per_day=1), b'"stop"')
    await counted(proxy, 0.08)
    assert not (await last_request(proxy))["estimated"] and not provider.calls[0].dropped


@pytest.mark.parametrize("ending", ["left", "cut"])
async def test_a_stream_that_ends_early_counts_all_that_it_could_have_used(metered, provider, ending):
    provider.script = {"*": stream(chunk("x" * 900), *[5] * (ending == "left"), cut=True)}
    proxy = await metered(usd_per_day=1, variables={"ROTATOR_CONTINUE": "false"})
    await (
        leave_after(proxy, b"xxx", max_tokens=9000) if ending == "left" else proxy.chat(stream=True, max_tokens=9000)
    )
    await until(lambda: spent(proxy))
    assert 0.0115 < await spent(proxy) < 0.03 and (await last_request(proxy))["estimated"]


@pytest.mark.parametrize("ending", ["left", "timed out", "queued"])
async def test_a_whole_call_whose_usage_never_comes_counts_its_cap(metered, provider, ending):
    queued = reply({"id": "resp_1", "object": "response", "status": "queued", "output": [], "usage": None})
    provider.script = {"*": [queued if ending == "queued" else after(5), REVOKED]}
    variables = {"MOCK_DIALECTS": "responses", "ROTATOR_FIRST_OUTPUT_TIMEOUT": 0.1 if ending == "timed out" else 9}
    proxy, body = await metered("a", variables, usd_per_day=1), {"input": "hi", "max_output_tokens": 8000}
    with contextlib.suppress(TimeoutError):
        timeout = aiohttp.ClientTimeout(0.3 if ending == "left" else 9)
        await proxy.post("/v1/responses", {"model": "mock/m", "background": True} | body, timeout=timeout)
    await until(lambda: spent(proxy))
    assert await spent(proxy) == pytest.approx(0.08, abs=0.001)


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{"role": "user", "content": [{"type": "file", "file": {"file_id": "file-1"}}]}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "http://a.test"}}]}]},
        {"messages": [{"role": "user", "content": "1" * 5000}]},
        {"web_search_options": {}},
    ],
    ids=["a stored file", "an image", "a token a byte", "a hosted tool"],
)
async def test_prompts_that_are_larger_than_they_look_pass_a_budget_by_one_call_at_most(metered, provider, fields):
    provider.script, proxy = {"*": after(0.02, billing(5000))}, await metered(usd_per_day=0.12)
    await statuses(proxy.chat(max_tokens=1, **fields) for _ in range(50))
    assert len(provider.calls) == 3


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("chat/completions", {"n": "4"}),
        ("chat/completions", {"max_completion_tokens": 1, "max_tokens": 4000.0}),
        ("completions", {"prompt": ["a", "b"], "best_of": 2}),
        ("messages", {"fallbacks": [{"model": "other", "max_tokens": 2000}]}),
    ],
)
async def test_whatever_multiplies_a_request_is_reserved(metered, provider, path, fields):
    proxy = await metered(variables={"MOCK_DIALECTS": "messages"}, usd_per_day=0.035)
    answer = await proxy.post(f"/v1/{path}", {"model": "mock/m", "messages": HI, "max_tokens": 1000} | fields)
    assert (answer.status, provider.calls) == (413, [])


async def test_embedding_calls_that_fail_or_are_abandoned_are_counted(metered, provider):
    def zeros(call):
        body = embedded(call.body, floats=True)
        return reply(body | {"data": [row | {"embedding": [0] * 8} for row in body["data"]]})(call)

    provider.script, proxy = {"*": [zeros, after(0), after(5)]}, await metered(usd_per_day=1)
    answer = await proxy.embed("x" * 999)
    assert answer.json["usage"]["total_tokens"] == 1000
    assert [attempt["cost"] for attempt in (await last_request(proxy))["attempts"]] == [0.01, 0.01]
    with pytest.raises(TimeoutError):
        await proxy.post("/v1/embeddings", {"model": "mock/e", "input": "y" * 2997}, timeout=aiohttp.ClientTimeout(0.2))
    await counted(proxy, 0.03)


async def test_the_reservations_of_a_process_that_died_expire(metered, provider, quick_expiry):
    provider.script, doomed = {"*": [after(9)] * 4}, await metered(usd_per_month=5)
    asking = asyncio.gather(*(doomed.chat(max_tokens=12_400, n=10) for _ in range(4)))
    await until(lambda: len(provider.calls) == 4)
    cut_off(doomed)
    proxy = await metered(usd_per_month=5)
    assert (await quota(proxy))["left"] == 5
    assert (await proxy.chat(max_tokens=100_000)).status == 200 and 1.6 < await spent(proxy) < 1.7
    asking.cancel()
    await asyncio.gather(asking, return_exceptions=True)


async def test_a_long_call_keeps_its_reservation(metered, provider, quick_expiry):
    provider.script = {"*": [after(2.8, billing(output=9000))]}
    one, two = [await metered(usd_per_day=0.1) for _ in range(2)]
    first = asyncio.create_task(one.chat(max_tokens=9000))
    await until(lambda: provider.calls)
    assert [(await two.chat(max_tokens=2000)).status, (await first).status] == [429, 200]


async def test_a_request_that_was_never_sent_counts_against_no_limit(metered, provider):
    one, two = [await metered("a", rpd=10, rpm=10) for _ in range(2)]
    await one.post("/admin/keys/mock-a/pause")
    await two.keys()
    assert await statuses(proxy.chat() for proxy in [one, two] * 5) == {503: 10}
    await one.post("/admin/keys/mock-a/resume")
    await until(lambda: all(not proxy.services.store._committer.unsaved() for proxy in (one, two)))
    await two.keys()
    assert [(await two.chat()).status for _ in range(11)] == [200] * 10 + [429]


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("gemini", ["gemini/gemini-x", "gemini/models/gemini-x", "google/models/models/gemini-x"]),
        ("openrouter", ["openrouter/a/b", "openrouter/A/B", "openrouter/a/b:nitro"]),
        ("ollama", ["ollama/b", "ollama/b:latest"]),
    ],
)
async def test_a_model_has_one_limit_however_it_is_spelt(serve, provider, tmp_path, name, spellings):
    (tmp_path / "rotator.toml").write_text(f'[providers.{name}.models."{spellings[0].partition("/")[2]}"]\nrpd = 2')
    provider.script = {"*": error(400, "context length exceeded")}
    proxy = await serve(**{f"{name.upper()}_API_BASE": provider.url})
    for model in spellings * 2:
        await proxy.chat(model)
    assert len([call for call in provider.calls if call.body]) == 2


@pytest.mark.parametrize(
    "section",
    ["[clients.app]", "[providers.mock]", '[providers.mock.models."m*"]', "[providers.mock.keys.a]"],
)
@pytest.mark.parametrize("limit", ["usd_per_day", "usd_per_month"])
async def test_a_budget_that_is_set_later_counts_what_its_period_has_spent(metered, provider, tmp_path, section, limit):
    provider.script, proxy = {"*": billing(15_000)}, await metered("a")
    await proxy.chat()
    await proxy.client.aclose()
    (tmp_path / "rotator.toml").write_text(f"{section}\n{limit} = 0.1")
    assert (await (await metered("a")).chat()).status == 429


async def test_a_budget_that_is_set_on_a_running_client_counts_its_spending_and_not_its_namesakes(metered, provider):
    provider.script, proxy = {"*": billing(15_000)}, await metered()
    for _ in range(2):
        await proxy.request("DELETE", "/admin/clients/made")
        key = (await proxy.post("/admin/clients", {"name": "made"})).json["key"]
        await proxy.chat(key=key)
    for budget, left in (0.2, 0.05), (None, None), (0.2, 0):
        changed = await proxy.request("PATCH", "/admin/clients/made", json={"usd_per_day": budget})
        assert [row["left"] for row in changed.json["quota"]] == ([] if left is None else [left])
        assert (await proxy.chat(key=key, max_tokens=6000)).status == (200 if budget is None else 429)
