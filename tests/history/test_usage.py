"""GET /admin/usage."""

import csv
import io
import time

import pytest
from redis.asyncio import Redis

from rotator.model.record import AttemptRecord, Record
from rotator.model.usage import Usage
from rotator.usage.totals import MAX_UNSERVED_MODELS
from tests.provider import REVOKED, embedded, error, reply


async def usage(proxy, query, *columns):
    rows = (await proxy.get(f"/admin/usage?{query}")).json["usage"]
    return [tuple(row[column] for column in columns) for row in rows]


def note(proxy, days_ago=0, **fields):
    record = Record(ended=time.time() - days_ago * 86400, **{"cost": None} | fields)
    if record.target:
        provider, model = record.target.split("/")
        used = {"usage": record.usage, "cost": record.cost, "ended": record.ended, "client": record.caller}
        record.attempts.append(AttemptRecord("", provider, "k", model, 0, "ok", **used))
        proxy.services.observers.call_ended(record.attempts[0])
    proxy.services.observers.request_ended(record)


async def test_errors_are_counted_by_model_and_key_and_outlive_a_restart(serve, provider, tmp_path):
    provider.script = {"*": [error(400, "messages is invalid", param="messages", type="invalid_request_error")] * 3}
    first = await serve("a", ROTATOR_STATE_DIR=tmp_path / "kept")
    statuses = [(await first.chat()).status for _ in range(12)]
    await first.chat("nowhere/m", messages=None)
    await first.get("/v1/models")
    await first.client.aclose()
    proxy = await serve("a", ROTATOR_STATE_DIR=tmp_path / "kept")
    assert statuses.count(400) == 3
    assert await usage(proxy, "days=2", "model", "requests", "errors", "total") == [("mock/m", 9, 3, 12)]
    assert await usage(proxy, "days=2&by=Key", "key", "errors", "input_tokens") == [("-", 1, 0), ("mock-a", 3, 63)]
    assert await usage(proxy, "days=2&by=client&key=-", "client", "total") == [("default", 1)]
    assert (await proxy.get("/admin/usage?by=colour")).json["error"]["param"] == "by"


async def test_a_cost_is_unknown_if_any_part_is_and_an_estimate_is_marked(serve):
    proxy = await serve()
    note(proxy, 1, target="p/priced", cost=0.25)
    note(proxy, target="p/priced", cost=0.0000005, estimated=True)
    note(proxy, target="p/unpriced")
    assert await usage(proxy, "days=3&by=day", "cost", "known_cost", "unpriced", "estimated") == [
        (0.25, 0.25, 0, False),
        (None, 0.0000005, 1, True),
    ]
    assert await usage(proxy, "days=3", "model", "cost") == [("p/priced", 0.2500005), ("p/unpriced", None)]


async def test_an_embeddings_usage_is_marked_if_the_provider_reports_none(serve, provider):
    provider.script = {"*": [lambda call: reply(embedded(call.body) | {"usage": None})(call)]}
    proxy = await serve()
    await proxy.embed("text", "mock/silent")
    await proxy.embed("text")
    assert await usage(proxy, "", "model", "estimated") == [("mock/e", False), ("mock/silent", True)]


async def test_a_key_is_charged_with_its_failed_attempts_though_another_key_answered(serve, provider):
    provider.script = {"a": REVOKED}
    proxy = await serve()
    await proxy.chat()
    each = (await proxy.get("/admin/usage?each=key,client")).json["each"]
    assert [(row["key"], row["total"], row["failed_attempts"]) for row in each["key"]] == [
        ("mock-a", 0, 1),
        ("mock-b", 1, 0),
    ]
    assert [(row["client"], row["errors"]) for row in each["client"]] == [("default", 0)]


async def test_one_clients_invented_models_do_not_fill_the_day(serve):
    proxy = await serve()
    for number in range(5000):
        note(proxy, caller="careless", model=f"invented-{number}", error="model_not_found")
    note(proxy, caller="app", target="p/m")
    rows = await usage(proxy, "by=client,model", "client", "model")
    assert len(rows) == MAX_UNSERVED_MODELS + 2 and ("app", "p/m") in rows


async def test_no_cell_of_the_csv_is_a_formula(serve):
    proxy = await serve()
    for model in ('=HYPERLINK("x","y")', "+1", "-1", "@SUM(A1)", " =1", "p/a,b;=1"):
        note(proxy, model=model, error="model_not_found")
    note(proxy, target="p/é", usage=Usage(7, 3), cost=0.0000005)
    answer = await proxy.get("/admin/usage?format=csv")
    assert answer.headers["Content-Disposition"] == 'attachment; filename="usage.csv"'
    rows = {row["model"]: row for row in csv.DictReader(io.StringIO(answer.text))}
    assert set(rows) == {'\'=HYPERLINK("x","y")', "'+1", "'-1", "'@SUM(A1)", "' =1", "p/a,b;'=1", "p/é"}
    assert (rows["p/é"]["input_tokens"], rows["p/é"]["cost"]) == ("7", "0.000000500")


async def test_what_both_earlier_releases_counted_in_redis_is_read_once_and_left_as_it_is(serve, redis, stack):
    """0.1 counted two requests. 0.2 counted one, and wrote it to both hashes."""
    raw = await stack.enter_async_context(Redis.from_url(redis.url, decode_responses=True))
    day, row = int(time.time() // 86400), "default|openai/gpt-4o-mini"
    first = {f"1|{row}": "3", f"2|{row}": "1000005", f"3|{row}": "0", f"4|{row}": "0"}
    await raw.hset(f"rotator:v1:usage:{day}", mapping=first)
    await raw.hset(f"rotator:v1:totals:v1:{day}", "default|-|openai/gpt-4o-mini", "[1,5,0,0,0,0,2000000000,0,0,0]")
    proxy = await serve(REDIS_URL=redis.url)
    note(proxy, target="openai/gpt-4o-mini", usage=Usage(7, 3), cost=1.0)
    await proxy.client.aclose()
    assert await raw.hgetall(f"rotator:v1:usage:{day}") == first
    rows = await usage(await serve(REDIS_URL=redis.url), "days=2", "requests", "input_tokens", "cost", "estimated")
    assert rows == [(4, 1000012, pytest.approx(3.15), True)]
