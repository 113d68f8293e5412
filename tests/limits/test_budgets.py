"""Budgets in money and tokens. At the price used here, a call of 1,000 output tokens costs one dollar."""

import asyncio

import pytest

from tests.harness import until
from tests.limits.support import statuses
from tests.provider import DONE, after, chunk, completion, error, reply, stream

PRICES = """
[providers.mock.models.m]
price = { input = 0, output = 1000 }
[providers.mock.models.other]
price = { input = 0, output = 1000 }
[providers.mock.models.free]
price = { input = 0 }
[providers.mock.models.e]
price = { input = 1000 }
"""
CLIENT = "[clients.app]\nkey = 'app'\n"
OWNERS = {
    "client": CLIENT,
    "key": "[providers.mock.keys.a]\n",
    "provider": "[providers.mock]\n",
    "models": '[providers.mock.models."m*"]\n',
}


def using(tokens):
    return reply(completion({"content": "x"}, usage={"prompt_tokens": 7, "completion_tokens": tokens}))


@pytest.fixture
def budgeted(serve, tmp_path):
    async def start(settings, keys="a", **variables):
        (tmp_path / "rotator.toml").write_text(f"{settings}\n{PRICES}")
        proxy = await serve(keys, ROTATOR_ADMIN_KEY="admin", **variables)
        proxy.key = "app"
        return proxy

    return start


@pytest.mark.parametrize("owner", OWNERS)
@pytest.mark.parametrize("limit", ["usd_per_day", "usd_per_month"])
async def test_fifty_calls_on_a_budget_for_five_make_five(budgeted, provider, owner, limit):
    provider.script = {"*": after(0.05, using(1000))}
    proxy = await budgeted(f"{OWNERS[owner]}{limit} = 5", keys="a" if owner == "key" else "a b")
    assert await statuses(proxy.chat(max_tokens=1000) for _ in range(50)) == {200: 5, 429: 45}
    assert len(provider.calls) == 5
    assert float((await proxy.chat(max_tokens=1000)).headers["Retry-After"]) > 1


@pytest.mark.parametrize("owner", ["client", "provider"])
async def test_two_replicas_share_a_budget(budgeted, provider, shared, owner):
    provider.script = {"*": after(0.05, using(1000))}
    settings = f"{OWNERS[owner]}usd_per_day = 5"
    replicas = [await budgeted(settings, **shared) for _ in range(2)]
    assert await statuses(replicas[n % 2].chat(max_tokens=1000) for n in range(50)) == {200: 5, 429: 45}
    assert len(provider.calls) == 5


@pytest.mark.parametrize("owner", ["client", "provider"])
async def test_a_call_waits_for_what_another_replica_has_reserved(budgeted, provider, shared, owner):
    finish = asyncio.Event()
    provider.script = {"*": after(finish, using(1))}
    settings = f"{OWNERS[owner]}usd_per_day = 5"
    one, two = [await budgeted(settings, **shared) for _ in range(2)]
    first = asyncio.create_task(one.chat(max_tokens=4000))
    await until(lambda: provider.calls)
    second = asyncio.create_task(two.chat(max_tokens=4000))
    await until(lambda: two.services.pool.waiting)
    assert len(provider.calls) == 1
    finish.set()
    assert await statuses([first, second]) == {200: 2}


@pytest.mark.parametrize(("limit", "served"), [("tpd", 2), ("tpm", 3)])
async def test_simultaneous_calls_cannot_overrun_a_clients_tokens(budgeted, provider, limit, served):
    provider.script = {"*": after(0.05, using(1000))}
    proxy = await budgeted(f"{CLIENT}{limit} = 3000")
    assert (await statuses(proxy.chat(max_tokens=1000) for _ in range(50)))[200] == served


async def test_a_reservation_is_replaced_by_what_was_used(budgeted, provider):
    usage = {"usage": {"prompt_tokens": 7, "completion_tokens": 500}}
    provider.script = {"*": [error(400), stream(chunk("x"), chunk(finish="stop", **usage), DONE), *[using(500)] * 9]}
    proxy = await budgeted(f"{CLIENT}usd_per_day = 3")
    answers = [await proxy.chat(max_tokens=1000, stream=n == 1) for n in range(7)]
    assert [answer.status for answer in answers] == [400, 200, 200, 200, 200, 200, 429]
    assert "usd_per_day limit of $3.00" in answers[-1].text and "max_tokens" in answers[-1].text


@pytest.mark.parametrize("owner", OWNERS)
async def test_a_call_that_only_reservations_hold_back_waits(budgeted, provider, owner):
    provider.script = {"*": after(0.02, using(10))}
    proxy = await budgeted(f"{OWNERS[owner]}usd_per_day = 1.5")
    assert await statuses(proxy.chat(max_tokens=1000) for _ in range(3)) == {200: 3}
    assert provider.most_open == {"a": 1}


async def test_a_reservation_is_shown_apart_and_a_wait_for_it_that_runs_out_says_so(budgeted, provider):
    provider.script = {"*": after(finish := asyncio.Event(), using(10))}
    proxy = await budgeted(f"{CLIENT}usd_per_day = 1.5", ROTATOR_MAX_WAIT=0.05)
    first = asyncio.create_task(proxy.chat(max_tokens=1000))
    await until(lambda: provider.calls)
    [[quota]] = (client["quota"] for client in (await proxy.get("/admin/clients")).json["clients"])
    refused = await proxy.chat(max_tokens=1000)
    finish.set()
    assert (quota["left"], quota["reserved"], (await first).status) == (1.5, 1, 200)
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1") and "have reserved" in refused.text


async def test_every_answer_asked_for_is_reserved(budgeted, provider):
    proxy = await budgeted(f"{CLIENT}usd_per_day = 2.5")
    refused = await proxy.chat(max_tokens=1000, n=3)
    assert (refused.status, provider.calls) == (413, []) and "may cost $3.00" in refused.text


@pytest.mark.parametrize("owner", ["client", "key"])
async def test_a_cap_above_a_limit_on_tokens_does_not_bar_the_request(budgeted, owner):
    proxy = await budgeted(f"{OWNERS[owner]}tpd = 20000")
    assert [(await proxy.chat(max_tokens=32000)).status for _ in range(2)] == [200, 200]


@pytest.mark.parametrize("owner", ["client", "key", "provider"])
async def test_an_unknown_price_is_refused_under_a_budget(budgeted, provider, owner):
    proxy = await budgeted(f"{OWNERS[owner]}usd_per_day = 5")
    refused = await proxy.chat("mock/unlisted")
    assert (refused.status, refused.json["error"]["code"], provider.calls) == (400, "unknown_price", [])
    assert "price = { input, output }" in refused.text


@pytest.mark.parametrize("owner", ["client", "provider"])
async def test_an_alias_moves_on_to_what_a_spent_budget_still_allows(budgeted, provider, owner):
    provider.script = {"*": using(1000)}
    alias = "[aliases]\nany = ['mock/unlisted', 'mock/m', 'mock/other', 'mock/free']"
    proxy = await budgeted(f"{OWNERS[owner]}usd_per_day = 1\n{alias}")
    assert [(await proxy.chat("any", max_tokens=1000)).status for _ in range(2)] == [200, 200]
    assert [call.body["model"] for call in provider.calls] == ["m", "free"]


async def test_a_keys_budget_covers_all_models_and_no_other_key(budgeted, provider):
    provider.script = {"*": using(1000)}
    proxy = await budgeted("[providers.mock.keys.a]\nusd_per_day = 1\npriority = -1", keys="a b")
    for model in ("mock/m", "mock/other", "mock/m"):
        await proxy.chat(model, max_tokens=1000)
    assert provider.keys() == ["a", "b", "b"]


async def test_budgets_renew_and_outlive_a_restart(budgeted, provider, tmp_path):
    provider.script = {"*": using(1000)}
    settings, state = f"{CLIENT}usd_per_day = 1\nusd_per_month = 1", tmp_path / "state"
    proxy = await budgeted(settings, ROTATOR_STATE_DIR=state)
    await proxy.chat(max_tokens=1000)
    await proxy.client.aclose()
    proxy = await budgeted(settings, ROTATOR_STATE_DIR=state)
    refused = await proxy.chat(max_tokens=1000)
    assert refused.status == 429
    proxy.skip(float(refused.headers["Retry-After"]) + 1)
    assert (await proxy.chat(max_tokens=1000)).status == 200


@pytest.mark.parametrize("owner", ["client", "provider"])
async def test_embeddings_count_against_a_budget(budgeted, provider, owner):
    proxy = await budgeted(f"{OWNERS[owner]}usd_per_day = 0.25")
    answers = [await proxy.embed(f"{n}" + "x" * 98) for n in range(4)]  # each is billed 100 tokens, or 10 cents
    assert [answer.status for answer in answers] == [200, 200, 200, 429]
    assert (await proxy.embed("0" + "x" * 98)).status == 200  # from the cache
