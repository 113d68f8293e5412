"""The webhook."""

import asyncio
import json

import pytest
from redis.asyncio import Redis

from rotator.alerts.watch import MAX_MESSAGES
from rotator.alerts.webhook import message
from tests.harness import free_port, until
from tests.provider import REVOKED, after, error, limited
from tests.store.support import health_becomes, warnings


async def told(hook, messages=1):
    """The lines of each message, once that many have come and there has been time for a repeat."""
    await until(lambda: len(hook.bodies) >= messages)
    await asyncio.sleep(0.2)
    return [json.loads(body)["content"].split("\n")[2:-1] for body in hook.bodies]


@pytest.mark.parametrize("store", ["sqlite", "redis"])
async def test_a_dead_key_is_told_once_by_all_replicas_and_restarts(serve, provider, hook, store, request, tmp_path):
    shared = {"ROTATOR_STATE_DIR": tmp_path / "shared", "ROTATOR_WEBHOOK_URL": hook.url}
    if store == "redis":
        shared["REDIS_URL"] = request.getfixturevalue("redis").url
    provider.script = {"a": REVOKED}
    replicas = [await serve(**shared) for _ in range(3)]
    await asyncio.gather(*(proxy.chat() for proxy in replicas * 5))
    await until(lambda: hook.bodies)
    await (await serve(**shared)).chat()
    assert await told(hook) == [["The key mock-a of mock is rejected, and is set aside."]]


async def test_a_spent_pool_is_told_and_a_busy_one_or_a_wrong_model_is_not(serve, provider, hook):
    proxy = await serve(ROTATOR_WEBHOOK_URL=hook.url, ROTATOR_MAX_WAIT=0, MOCK_RPD=2)
    for model, refusal in {"busy": limited(30), "wrong": error(404, "No such model", code="model_not_found")}.items():
        provider.script = {"*": refusal}
        await proxy.chat(f"mock/{model}")
    provider.script = {}
    for _ in range(4):
        await proxy.chat()
    lines = [line for lines in await told(hook) for line in lines]
    assert len(lines) == 1 and lines[0].startswith("The pool for mock/m is spent: no key is left (2 out of quota).")


async def test_a_budget_is_told_once_when_it_nears_its_end(serve, hook):
    proxy = await serve(ROTATOR_WEBHOOK_URL=hook.url, ROTATOR_CLIENTS__APP__KEY="k", ROTATOR_CLIENTS__APP__RPD=5)
    for _ in range(3):
        await proxy.chat(key="k")
    assert await told(hook, 0) == []
    await proxy.chat(key="k")
    await until(lambda: hook.bodies)
    await proxy.chat(key="k")
    [[line]] = await told(hook)
    assert line.startswith("The client app has used 80% of its rpd budget (4 of 5).")


async def test_each_sort_of_budget_in_money_is_told_under_its_owners_name(serve, hook, tmp_path):
    (tmp_path / "rotator.toml").write_text(
        """[providers.mock]
        price = { input = 0, output = 500_000 }
        usd_per_month = 7.5
        models."m*".usd_per_day = 7.5
        keys.a.usd_per_day = 7.5"""
    )
    proxy = await serve("a", ROTATOR_WEBHOOK_URL=hook.url, PROXY_API_KEY="admin", ROTATOR_ADMIN_KEY="admin")
    key = (await proxy.post("/admin/clients", {"name": "intern", "usd_per_day": 7.5})).json["key"]
    for _ in range(4):
        assert (await proxy.chat(key=key, max_tokens=3)).status == 200
    await until(lambda: b"".join(hook.bodies).count(b"($6.00 of $7.50)") >= 8)  # each message has its text twice
    assert sorted(line.partition(" budget (")[0] for lines in await told(hook) for line in lines) == [
        "The client intern has used 80% of its usd_per_day",
        "The key mock-a has used 80% of its usd_per_day",
        "The provider mock has used 80% of its usd_per_month",
        "The provider mock, for m*, has used 80% of its usd_per_day",
    ]


async def test_a_reservation_that_comes_back_is_no_news_to_any_replica(serve, provider, hook, tmp_path):
    client = {"ROTATOR_CLIENTS__APP__KEY": "k", "ROTATOR_CLIENTS__APP__TPD": 1000, "PROXY_API_KEY": "admin"}
    client["ROTATOR_MAX_WAIT"] = 0.3  # for the other replica's reservation
    one, two = [await serve(ROTATOR_STATE_DIR=tmp_path, ROTATOR_WEBHOOK_URL=hook.url, **client) for _ in range(2)]
    provider.script = {"*": [after(answer := asyncio.Event())]}
    call = asyncio.create_task(one.chat(key="k", max_tokens=900))
    await until(lambda: provider.calls)
    await one.get("/admin/overview")  # which posts its report now
    assert (await two.chat(key="k", max_tokens=900)).status == 429
    assert await told(hook, 0) == []
    answer.set()
    await call
    assert await told(hook, 0) == []


async def test_a_full_redis_is_told_with_what_is_lost(serve, redis, hook, stack):
    proxy = await serve(REDIS_URL=redis.url, ROTATOR_WEBHOOK_URL=hook.url)
    await (await stack.enter_async_context(Redis.from_url(redis.url))).config_set("maxmemory", 1)
    await proxy.chat()
    [[line]] = await told(hook)
    assert line.endswith("Requests go on, and history is dropped.")


async def test_a_failure_of_redis_is_told_by_one_replica_though_they_cannot_confer(serve, redis, hook):
    replicas = [await serve(REDIS_URL=redis.url, ROTATOR_WEBHOOK_URL=hook.url) for _ in range(3)]

    async def all_have_met():
        return all([len(await proxy.services.store.members.others()) == 2 for proxy in replicas])

    await until(all_have_met)
    await asyncio.sleep(0.2)  # for each to count the older ones
    redis.stop()
    [[line]] = await told(hook)
    assert line.startswith(f"Redis at 127.0.0.1:{redis.port} cannot be used") and "share of a budget" in line
    redis.start()
    await asyncio.gather(*(health_becomes(proxy, "ok") for proxy in replicas))
    await asyncio.sleep(0.8)
    assert len(await told(hook)) == 1


async def test_a_refused_edit_is_told_by_one_worker(spawn, hook, tmp_path):
    proxy = await spawn(arguments=("--workers", "2"), ROTATOR_WEBHOOK_URL=hook.url + "/s3cret")
    await asyncio.sleep(1)
    (tmp_path / "rotator.toml").write_text("max_wiat = 3\n")
    await until(lambda: hook.bodies)
    await asyncio.sleep(1)
    [[line]] = await told(hook)
    assert line.startswith("A reload failed") and "max_wiat" in line
    assert "s3cret" not in proxy.command.output + (await proxy.get("/admin/overview")).text


async def test_a_busy_receiver_is_tried_again_and_one_that_hangs_holds_no_request(serve, provider, hook):
    hook.steps = [429, 503, answer := asyncio.Event()]
    provider.script = {"a": REVOKED}
    proxy = await serve(ROTATOR_WEBHOOK_URL=hook.url)
    await proxy.chat()
    await until(lambda: hook.calls == 3)
    assert (await proxy.chat()).status == 200
    answer.set()
    assert len(await told(hook)) == 1


@pytest.mark.parametrize("fault", ["refuses", "absent", "malformed"])
async def test_an_alert_that_is_not_taken_is_logged_without_the_url(serve, provider, hook, caplog, fault):
    roots = {"refuses": hook.url, "absent": f"http://127.0.0.1:{free_port()}", "malformed": "http://127.0.0.1:port"}
    hook.steps, provider.script = [404], {"a": REVOKED}
    await (await serve(ROTATOR_WEBHOOK_URL=roots[fault] + "/s3cret")).chat()
    [warning] = await until(lambda: warnings(caplog))
    assert "did not take an alert" in warning and "s3cret" not in caplog.text and "127.0.0.1" not in warning


async def test_a_run_of_troubles_makes_a_bounded_number_of_messages(serve, hook):
    proxy = await serve("a", ROTATOR_WEBHOOK_URL=hook.url, MOCK_RPD=1)
    for number in range(MAX_MESSAGES + 5):
        await proxy.chat(f"mock/m{number}")
        await until(lambda sent=number: len(hook.bodies) > min(sent, MAX_MESSAGES - 1))
    assert len(await told(hook)) == MAX_MESSAGES
    proxy.skip(61)
    assert len((await told(hook, MAX_MESSAGES + 1))[-1]) == 5


def test_a_message_fits_discord_and_a_name_in_it_stays_text():
    posted = message(["```\n@everyone <!channel> <@U1> <http://x|y> [a](b) &amp;"] * 500)
    assert len(posted["content"]) <= 2000 and "more; see the dashboard" in posted["content"]
    assert posted["allowed_mentions"] == {"parse": []}
    for text in (posted["text"], posted["content"]):
        assert text.count("```") == 2 and not any(mention in text for mention in ("@everyone", "<!", "<@"))
    assert "<" not in posted["text"] and "&amp;amp;" in posted["text"]
