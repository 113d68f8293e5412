"""What one client has is not another's, even one that is later given the same name."""

import asyncio

import pytest

from rotator.dialects.state import reference
from tests.harness import HI, until
from tests.provider import after, error, reply

OWNER = {"PROXY_API_KEY": "own", "ROTATOR_ADMIN_KEY": "own"}


@pytest.fixture(params=["sqlite", "redis"])
def replica(request, serve, provider, tmp_path):
    """Start one more proxy on the same store. Its provider `openai` stores responses."""
    uses_redis = request.param == "redis"
    store = {"REDIS_URL": request.getfixturevalue("redis").url} if uses_redis else {"ROTATOR_STATE_DIR": tmp_path / "s"}
    return lambda: serve("a", OPENAI_API_BASE=provider.url, OPENAI_API_KEY="b", **OWNER, **store)


async def make(proxy, name, **policy):
    return (await proxy.post("/admin/clients", {"name": name, **policy})).json["key"]


async def make_again(proxy, name, **policy):
    assert (await proxy.request("DELETE", f"/admin/clients/{name}")).json["revoked"]
    return await make(proxy, name, **policy)


async def respond(proxy, key, **fields):
    return await proxy.post("/v1/responses", {"model": "openai/m", "input": "hi", **fields}, key=key)


def ways_to_name(response):
    reasoning, message = (item["id"] for item in response["output"])
    return [
        {"previous_response_id": response["id"]},
        {"input": [{"type": "item_reference", "id": message}, *HI]},
        {"input": [{"id": message}, *HI]},
        {"input": [{"type": "reasoning", "id": reasoning, "summary": []}, *HI]},
    ]


async def test_a_stored_response_is_read_only_by_its_client_on_any_replica(replica, provider):
    first, second = await replica(), await replica()
    ann, bob = await make(first, "ann"), await make(first, "bob")
    ways = ways_to_name((await respond(first, ann)).json)
    unknown = (await respond(second, bob, previous_response_id="resp_unknown")).json
    assert (await respond(second, bob, **ways[0])).json == unknown
    for proxy in (first, second):
        assert {(await respond(proxy, key, **way)).status for way in ways for key in (bob, "own")} == {400}
    assert len(provider.calls) == 1
    assert {(await respond(second, ann, **way)).status for way in ways} == {200}
    assert (await respond(first, await make_again(first, "ann"), **ways[0])).json == unknown


async def test_anothers_item_cannot_hide_among_many_of_ones_own(replica):
    proxy = await replica()
    ann, bob = await make(proxy, "ann"), await make(proxy, "bob")
    theirs, own = [ways_to_name((await respond(proxy, key)).json)[1]["input"][:1] for key in (ann, bob)]
    assert (await respond(proxy, bob, input=own * 80)).status == 200
    assert (await respond(proxy, bob, input=own * 40 + theirs + own * 40)).status == 400


async def test_a_conversation_belongs_to_the_first_client_that_used_it(replica, provider):
    proxy = await replica()
    ann, bob = await make(proxy, "ann"), await make(proxy, "bob")
    provider.script = {"b": reply((await respond(proxy, ann)).json | {"conversation": {"id": "conv_1"}})}
    asked = [(ann, "conv_1"), (bob, "conv_1"), (bob, {"id": "conv_1"}), (ann, "conv_1")]
    assert [(await respond(proxy, key, conversation=name)).status for key, name in asked] == [200, 400, 400, 200]


async def test_a_conversation_that_was_recorded_with_no_client_goes_on(replica):
    proxy = await replica()
    [key] = proxy.services.pool.snapshot.providers["openai"].keys
    proxy.services.pool.state.journal.own(reference("resp_old"), key.fingerprint)
    assert (await respond(proxy, await make(proxy, "ann"), previous_response_id="resp_old")).status == 200


async def test_a_new_client_of_an_old_name_has_none_of_its_spending_or_vectors(replica, provider):
    proxy = await replica()
    old = await make(proxy, "app", rpd=2)
    assert [(await proxy.embed("text", key=old)).status for _ in range(3)] == [200, 200, 429]
    new = await make_again(proxy, "app", rpd=2)
    assert (await proxy.get("/admin/clients")).json["clients"][0]["quota"][0]["left"] == 2
    assert ((await proxy.embed("text", key=new)).status, len(provider.calls)) == (200, 2)
    await proxy.request("PATCH", "/admin/clients/app", json={"rpd": 1})
    assert (await proxy.chat(key=new)).status == 429  # an edit keeps the client what it was


async def test_a_new_client_of_an_old_name_has_none_of_its_learned_overrides(serve, provider):
    provider.script = {"a": [error(400, "Unknown parameter: 'seed'.", param="seed", code="unknown_parameter")]}
    proxy = await serve("a", **OWNER)
    old = await make(proxy, "app")
    for key in (old, old, None):
        await proxy.chat(key=key or await make_again(proxy, "app"), seed=1)
    assert ["seed" in call.body for call in provider.calls] == [True, False, False, True]


@pytest.mark.parametrize("by", ["this replica", "another replica", "a reload"])
async def test_no_waiting_request_of_a_revoked_client_begins(serve, provider, tmp_path, by):
    provider.script = {"a": after(release := asyncio.Event())}
    options = {"MOCK_CONCURRENCY": 1, "ROTATOR_STATE_DIR": tmp_path / "s", "ROTATOR_CLIENTS__SET__KEY": "set", **OWNER}
    proxy, other = await serve("a", **options), await serve("a", **options)
    key = "set" if by == "a reload" else await make(proxy, "app")
    under_way = asyncio.create_task(proxy.chat(key=key))
    await until(lambda: provider.calls)
    waiting = asyncio.gather(proxy.embed(["x", "y"], key=key), *(proxy.chat(key=key) for _ in range(90)))
    await until(lambda: proxy.client.operations.waiting == 91)
    if by == "a reload":
        await proxy.client.reconfigure(proxy.client.settings.model_copy(update={"clients": {}}))
    else:
        await (proxy if by == "this replica" else other).request("DELETE", "/admin/clients/app")
    assert {answer.status for answer in await asyncio.wait_for(waiting, 10)} == {401}
    release.set()
    assert ((await under_way).status, len(provider.calls)) == (200, 1)
