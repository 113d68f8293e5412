"""GET /admin/requests."""

import asyncio
import time

import pytest

from rotator.model.record import AttemptRecord, Record
from rotator.usage.segments import RECORD_BYTES, Segment
from tests.harness import until
from tests.provider import OPENING, REVOKED, chunk, error, reply, stream
from tests.store.support import health_becomes


async def ids(proxy, query=""):
    answer = await proxy.get(f"/admin/requests?{query}")
    assert answer.status == 200, answer.text
    return [request["id"] for request in answer.json["requests"]]


def named(id):
    return {"x-request-id": id}


def note(proxy, count):
    for number in range(count):
        proxy.services.observers.request_ended(Record(f"r{number}", status=200, ended=time.time()))


async def test_a_request_shows_each_attempt_with_the_providers_code_and_reason(serve, provider):
    provider.script = {"key1": REVOKED}
    proxy = await serve("key1 key2")
    id = (await proxy.chat()).headers["x-request-id"]
    request = (await proxy.get(f"/admin/requests/{id}")).json
    assert (request["target"], request["key"], request["input_tokens"]) == ("mock/m", "mock-key2", 7)
    assert [[a[name] for name in ("key", "outcome", "status", "code", "reason")] for a in request["attempts"]] == [
        ["mock-key1", "bad_key", 401, "invalid_api_key", "Incorrect API key provided"],
        ["mock-key2", "ok", 200, None, None],
    ]
    assert (await proxy.get("/admin/requests/unheard-of")).status == 404


async def test_a_refusal_of_the_request_shows_its_cause_even_where_the_code_has_another_name(serve, provider):
    provider.script = {"*": error(400, "temperature must be at most 2", type="invalid_request_error")}
    proxy = await serve("key1")
    await proxy.chat(headers=named("hot"), temperature=3)
    attempt = (await proxy.get("/admin/requests/hot")).json["attempts"][0]
    assert (attempt["code"], attempt["reason"]) == ("invalid_request_error", "temperature must be at most 2")


async def test_a_stream_that_breaks_on_a_quota_error_shows_that(serve, provider):
    quota = {"error": {"message": "You exceeded your current quota", "code": "insufficient_quota"}}
    provider.script = {"*": stream(OPENING, chunk("Hello"), 0.02, quota)}
    proxy = await serve("key1")
    await proxy.chat(stream=True)
    [request] = (await proxy.get("/admin/requests?status=error")).json["requests"]
    [attempt] = request["attempts"]
    assert (request["status"], request["error"]) == (200, "stream_interrupted")
    assert (attempt["outcome"], attempt["code"]) == ("no_credit", "insufficient_quota")
    assert attempt["reason"] == "You exceeded your current quota"


async def test_filters(serve, provider):
    provider.script = {"a": REVOKED}
    proxy = await serve(PROXY_API_KEY="main", ROTATOR_CLIENTS__APP__KEY="app-key", ROTATOR_ALIASES__FAST="mock/f")
    await proxy.chat(headers=named("rotated"))
    between = time.time()
    await proxy.chat("fast", headers=named("alias"), key="app-key")
    await proxy.embed("text", headers=named("vector"))
    await proxy.chat(headers=named("stranger"), key="wrong")
    expected = {
        "": "stranger vector alias rotated",
        "client=APP": "alias",
        "model=fast": "alias",
        "model=mock/f": "alias",
        "provider=mock&route=chat/completions": "alias rotated",
        "key=mock-a": "rotated",
        "error=bad_key": "rotated",
        "q=Incorrect MOCK-a": "rotated",
        "status=trouble": "stranger rotated",
        "status=401": "stranger",
        "status=4XX": "stranger",
        "status=error&client=": "stranger",
        f"status=ok&since={between}": "vector alias",
        f"until={between}": "rotated",
        "until=2020-01-01": "",
    }
    assert {query: " ".join(await ids(proxy, query)) for query in expected} == expected
    for path in ("/admin/requests", "/admin/requests/alias", "/admin/usage?format=csv"):
        assert (await proxy.get(path, key="app-key")).status in (401, 403)


async def test_a_query_that_cannot_be_used_names_its_fault(serve):
    proxy = await serve()
    for query in ("limit=0", "limit=1001", "cursor=x", "status=fine", "since=yesterday", "since=1e99", "clinet=app"):
        answer = await proxy.get(f"/admin/requests?{query}")
        assert (answer.status, answer.json["error"]["param"]) == (400, query.partition("=")[0])


async def test_pages_hold_just_the_newest_requests_once_each_while_more_arrive(serve):
    proxy, seen, cursor = await serve(ROTATOR_HISTORY_REQUESTS=1300), [], ""
    note(proxy, 2000)
    while cursor is not None:
        page = (await proxy.get(f"/admin/requests?limit=333&cursor={cursor}")).json
        seen, cursor = seen + [request["id"] for request in page["requests"]], page["next"]
        await proxy.chat()
    assert seen == [f"r{number}" for number in range(1999, 702, -1)]  # three newcomers have pushed out three


async def test_old_requests_are_not_shown_and_a_bound_of_zero_stores_none(serve):
    proxy, off = await serve(ROTATOR_HISTORY_DAYS=1), await serve(ROTATOR_HISTORY_REQUESTS=0)
    await asyncio.gather(proxy.chat(), off.chat())
    assert (len(await ids(proxy)), await ids(off)) == (1, [])
    proxy.skip(86401)
    assert await ids(proxy) == []


def test_long_records_count_as_more_so_that_the_historys_bytes_are_bounded():
    attempts = [AttemptRecord("chat", "p", "k", "m", 0, reason="x" * 300)] * 500
    long = Segment.of([Record("r", attempts=attempts)])
    assert len(long.text) < (long.size + 1) * RECORD_BYTES


@pytest.mark.parametrize("store", ["sqlite", "redis"])
async def test_the_history_covers_every_replica_and_outlives_them(serve, store, request, tmp_path):
    shared = {"ROTATOR_STATE_DIR": tmp_path / "shared"}
    if store == "redis":
        shared = {"REDIS_URL": request.getfixturevalue("redis").url}
    for id in ("first", "second"):
        proxy = await serve(**shared)
        await proxy.chat(headers=named(id))
        await proxy.client.aclose()
    assert await ids(await serve(**shared)) == ["second", "first"]


async def test_a_request_that_another_replica_has_just_answered_is_found(serve, tmp_path):
    one, two = [await serve(ROTATOR_STATE_DIR=tmp_path) for _ in range(2)]
    await one.chat(headers=named("fresh"))
    assert (await two.get("/admin/requests/fresh")).json["key"] == "mock-a"


async def test_while_the_store_is_away_replies_say_so_and_nothing_is_lost(serve, redis):
    proxy = await serve(REDIS_URL=redis.url)
    redis.stop()
    await until(lambda: proxy.services.store.degraded)
    await proxy.chat(headers=named("meanwhile"))
    assert await ids(proxy) == ["meanwhile"]
    assert [(await proxy.get(f"/admin/{path}")).json["complete"] for path in ("requests", "usage")] == [False, False]
    assert (await proxy.get("/admin/requests/earlier")).status == 503
    redis.start()
    await health_becomes(proxy, "ok")
    usage = (await proxy.get("/admin/usage?days=7")).json
    assert (await ids(proxy), usage["complete"], usage["total"]["requests"]) == (["meanwhile"], True, 1)


async def test_a_wild_count_from_a_provider_harms_no_other_record(serve, provider):
    usage = {"prompt_tokens": 2**63, "completion_tokens": 2**63}
    provider.script = {"*": [reply({"choices": [{"message": {"content": "hi"}}], "usage": usage})]}
    proxy = await serve()
    await proxy.chat()
    await proxy.chat()
    assert len(await ids(proxy)) == (await proxy.get("/admin/usage")).json["total"]["requests"] == 2


async def test_a_stored_record_of_the_first_format_still_opens(serve):
    """A segment holds fields by position, so moving one needs a new format."""
    proxy, now = await serve(), time.time()
    text = f"""[[["old","messages","app","fast","p/m",200,null,{now},1.5,0.5,0,true,0.25],[7,3,2,0,0],["seed"],
        [["messages","p","p-1","m",0,"ok",200,0.4,null,null]]]]"""
    proxy.services.pool.state.journal.changes.history.append(Segment(text.encode(), 1, now))
    request = (await proxy.get("/admin/requests/old")).json
    assert (request["cached_tokens"], request["cost"], request["attempts"][0]["ms"]) == (2, 0.25, 400)
