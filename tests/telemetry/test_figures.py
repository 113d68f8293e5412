"""The log, the metrics and the dashboard's charts."""

import json
import time

from prometheus_client.parser import text_string_to_metric_families

from proxy.telemetry import metrics
from rotator.model.record import Record
from tests.harness import until
from tests.provider import OPENING, chunk, completion, error, reply, stream

QUOTA = {"error": {"message": "You exceeded your current quota", "code": "insufficient_quota"}}
INVALID = error(400, "messages is invalid", param="messages", type="invalid_request_error")


async def samples(proxy, name):
    """By the values of their labels, in the order of the labels' names."""
    families = text_string_to_metric_families((await proxy.get("/metrics")).text)
    found = [sample for family in families for sample in family.samples if sample.name == f"rotator_{name}"]
    return {" ".join(value for _, value in sorted(sample.labels.items())): sample.value for sample in found}


async def period(proxy):
    return (await proxy.get("/admin/overview")).json["period"]


def ended(proxy, **fields):
    proxy.services.observers.request_ended(Record(route="r", status=200, ended=time.time(), **fields))


async def test_a_stream_that_breaks_late_is_an_error_with_its_cause(serve, provider):
    provider.script = {"*": stream(OPENING, chunk("Hello"), 0.3, QUOTA)}
    proxy = await serve("a")
    await proxy.chat(stream=True)
    assert await samples(proxy, "attempts_total") == {"no_credit mock": 1}
    assert await samples(proxy, "broken_streams_total") == {"": 1}
    assert (await period(proxy))["errors"] == (await proxy.get("/admin/usage")).json["total"]["errors"] == 1


async def test_the_charts_keep_their_errors_over_a_restart(spawn, serve, provider, tmp_path):
    provider.script = {"*": [INVALID] * 3}
    first = await spawn("a")
    for _ in range(12):
        await first.chat()
    first.command.process.terminate()
    await first.command.wait()
    overview = (await (await serve(ROTATOR_STATE_DIR=tmp_path / "state")).get("/admin/overview")).json
    assert (overview["period"]["requests"], overview["period"]["errors"], overview["processes"]) == (12, 3, 1)
    assert first.command.output.count(" chat/completions mock/m ") == 12


async def test_percentiles_cover_the_whole_period_and_only_answers(serve):
    proxy = await serve()
    for _ in range(20):
        ended(proxy, target="p/m", seconds=3)
    await period(proxy)
    proxy.skip(30)
    await proxy.chat()
    for _ in range(50):
        await proxy.get("/v1/nowhere")
    assert 2700 < (await period(proxy))["p50_ms"] <= (await period(proxy))["p95_ms"] < 3300


async def test_what_a_browser_asks_for_unbidden_is_no_request(serve):
    proxy = await serve()
    for path in ("/", "/favicon.ico", "/apple-touch-icon.png", "/robots.txt", "/health", "/static/none.js"):
        await proxy.get(path)
    assert (await period(proxy))["requests"] == 0
    assert (await samples(proxy, "requests_total"), (await proxy.get("/admin/requests")).json["requests"]) == ({}, [])


async def test_an_unknown_price_is_not_a_cost_of_nothing_and_an_estimate_is_counted(serve, provider):
    provider.script = {"*": [reply(completion({"content": "no usage here"}, usage=None))]}
    proxy = await serve(ROTATOR_PROVIDERS='{"mock": {"models": {"dear": {"price": {"input": 1000}}}}}')
    await proxy.chat()
    await proxy.chat("mock/dear")
    assert await samples(proxy, "cost_dollars_total") == {"default mock/dear": 0.01}
    assert await samples(proxy, "unpriced_requests_total") == {"default mock/m": 1}
    assert await samples(proxy, "estimated_requests_total") == {"default mock/m": 1}
    requests = (await proxy.get("/admin/requests")).json["requests"]
    assert [(request["cost"], request["estimated"]) for request in requests] == [(0.01, False), (None, True)]


async def test_a_batch_of_times_falls_into_the_right_buckets(serve):
    proxy = await serve()
    for seconds in (0.004, 0.005, 0.3, 2, 999):
        ended(proxy, seconds=seconds)
    buckets = await samples(proxy, "request_seconds_bucket")
    assert [buckets[f"{bound} r"] for bound in ("0.005", "0.25", "0.5", "2.5", "300.0", "+Inf")] == [2, 2, 3, 4, 4, 5]


async def test_labels_are_bounded(serve, monkeypatch):
    for name in ("MAX_MODELS", "MAX_CLIENTS"):
        monkeypatch.setattr(metrics, name, 1)
    proxy = await serve()
    for name in "xyz":
        ended(proxy, caller=name, target=f"p/{name}", cost=None)
    assert await samples(proxy, "requests_total") == {"x r 200": 1, "other r 200": 2}
    assert await samples(proxy, "unpriced_requests_total") == {"x p/x": 1, "other other": 2}


async def test_the_json_log_has_what_the_history_has(spawn, provider):
    provider.script = {"*": error(400, "Too hot\nforged line", type="invalid_request_error", param="temperature")}
    proxy = await spawn("a", ROTATOR_LOG_FORMAT="json")
    id = (await proxy.chat(temperature=3)).headers["x-request-id"]
    await until(lambda: id in proxy.command.output)
    lines = [json.loads(line) for line in proxy.command.output.splitlines()]
    assert lines[-1] == (await proxy.get(f"/admin/requests/{id}")).json
