"""Stored responses: `previous_response_id` and the routes beside it, on providers that store them and that do not."""

import json
import sqlite3

import openai
import pytest
import redis as redis_library

from tests.harness import TEXT, events_of, until
from tests.provider import DONE, OPENING, chunk, completion, error, reply, response_events, stream

WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object", "properties": {}}}
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
CLIENTS = json.dumps({"ann": {"key": "ann"}, "bob": {"key": "bob"}})
LONG_ID = "resp_" + "5f" * 24


@pytest.fixture(params=["sqlite", "redis"])
def store(request, tmp_path):
    """The variables with which several proxies share one store."""
    if request.param == "redis":
        return {"REDIS_URL": request.getfixturevalue("redis").url}
    return {"ROTATOR_STATE_DIR": tmp_path / "shared"}


def said(call):
    return [(message["role"], message.get("content")) for message in call.body["messages"]]


async def respond(proxy, text, previous=None, key=..., model="mock/m", **fields):
    body = {"model": model, "input": text, "previous_response_id": previous, **fields}
    return await proxy.post("/v1/responses", body, key=key)


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_conversation_with_a_tool_goes_on_from_replica_to_replica(serve, provider, store, streamed):
    async def turn(**request):
        responses = (await serve(**store)).openai.responses
        if not streamed:
            return await responses.create(model="mock/m", tools=[WEATHER], **request)
        async with responses.stream(model="mock/m", tools=[WEATHER], **request) as events:
            named = {getattr(event, "item_id", None) async for event in events} - {None}
            response = await events.get_final_response()
        assert named == {item.id for item in response.output}
        return response

    called = stream(OPENING, chunk({"tool_calls": [CALL | {"index": 0}]}), chunk(finish="tool_calls"), DONE)
    provider.script["*"] = [called if streamed else reply(completion({"tool_calls": [CALL]}, "tool_calls"))]
    first = await turn(input="Is it hot?", instructions="Be brief.")
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "31 C"}
    second = await turn(input=[result], previous_response_id=first.id)
    third = await turn(input="Thanks", previous_response_id=second.id, instructions="Be kind.")
    assert (third.previous_response_id, third.output_text) == (second.id, TEXT)
    assert said(provider.calls[-1]) == [
        *(("system", "Be kind."), ("user", "Is it hot?"), ("assistant", None)),
        *(("tool", "31 C"), ("assistant", TEXT), ("user", "Thanks")),
    ]


async def test_ours_can_be_retrieved_listed_counted_referred_to_and_deleted(serve, provider, store):
    proxy = await serve(**store)
    responses = proxy.openai.responses
    first = await responses.create(model="mock/m", input="one " * 400)
    second = await responses.create(model="mock/m", input="two", previous_response_id=first.id)
    assert await responses.retrieve(second.id) == second
    items = [item async for item in responses.input_items.list(second.id, limit=2)]
    assert [item.content[0].text[:3] for item in items] == ["two", "Hel", "one"]
    assert (await responses.input_tokens.count(input="x", previous_response_id=second.id)).input_tokens > 400

    references = [{"type": "item_reference", "id": items[0].id}, {"id": second.output[0].id}]
    await responses.create(model="mock/m", input=[*references, {"role": "user", "content": "three"}])
    assert said(provider.calls[-1]) == [("user", "two"), ("assistant", TEXT), ("user", "three")]

    await responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        await responses.retrieve(first.id)
    broken = await respond(proxy, "more", second.id)
    assert broken.json["error"]["code"] == "previous_response_not_found" and len(provider.calls) == 3


async def test_a_response_is_its_clients_alone_and_store_false_keeps_nothing(serve, provider, store):
    proxy = await serve(**store, ROTATOR_CLIENTS=CLIENTS)
    made = (await respond(proxy, "mine", key="ann")).json
    unkept = (await respond(proxy, "mine", key="ann", store=False)).json
    assert (made["store"], unkept["store"]) == (True, False)
    for key, response in ("bob", made), ("ann", unkept):
        assert (await respond(proxy, "hi", response["id"], key)).status == 400
        assert (await respond(proxy, [{"id": response["output"][0]["id"]}], key=key)).status == 400
        for method, path in ("GET", ""), ("GET", "/input_items"), ("DELETE", ""):
            assert (await proxy.request(method, f"/v1/responses/{response['id']}{path}", key=key)).status == 404
    assert (await respond(proxy, "hi", made["id"], "ann")).status == 200 and len(provider.calls) == 3


async def test_a_relayed_response_of_a_provider_that_stores_none_gets_our_ids(serve, provider):
    proxy = await serve("", OPENROUTER_API_BASE=provider.url, OPENROUTER_API_KEY="k")
    first = events_of((await respond(proxy, "one", model="openrouter/m", stream=True)).text)[-1]["response"]
    given = response_events(provider.calls[0])[-1]["response"]
    await respond(proxy, "two", first["id"], model="openrouter/m")
    question, reasoning, answer, _ = (sent := provider.calls[-1].body)["input"]
    assert (question["content"], reasoning, answer["content"]) == (
        "one",
        given["output"][0],
        given["output"][1]["content"],
    )
    assert "_rotator" not in json.dumps(sent) and "previous_response_id" not in sent


@pytest.mark.parametrize("given_id", [LONG_ID, "resp_1"])
async def test_a_conversation_outlives_a_failover_from_a_provider_that_stores_it(serve, provider, given_id):
    async def answer(call):
        return await reply(response_events(call)[-1]["response"] | {"id": given_id})(call)

    provider.script["o"] = answer
    providers = {"OPENAI_API_KEY": "o", "ANTHROPIC_API_KEY": "c"}
    providers |= dict.fromkeys(("OPENAI_API_BASE", "ANTHROPIC_API_BASE"), provider.url)
    proxy = await serve("", **providers, ROTATOR_ALIASES='{"both": ["openai/m", "anthropic/m"]}')
    first = (await respond(proxy, "one", model="both")).json
    assert (first["id"] == given_id) == (given_id == LONG_ID)  # a short one would be no secret
    provider.script["o"] = error(429, "You exceeded your current quota", code="insufficient_quota")
    second = (await respond(proxy, "two", first["id"], model="both")).json
    await respond(proxy, "three", second["id"], model="both")
    assert [turn["content"][0]["text"] for turn in provider.calls[-1].body["messages"]] == [
        "one",
        TEXT,
        "two",
        TEXT,
        "three",
    ]


async def test_a_providers_own_responses_are_reached_with_the_key_that_made_them(serve, provider):
    queued = {"id": LONG_ID, "object": "response", "status": "queued", "background": True, "output": []}
    keys = {"OPENAI_API_BASE": provider.url, "OPENAI_API_KEYS": "a,b,c", "ROTATOR_CLIENTS": CLIENTS}
    proxy = await serve("", **keys)
    proxy.key = "ann"
    responses = proxy.openai.responses
    await responses.create(model="openai/m", input="another")
    provider.script["*"] = reply(queued | {"data": [], "has_more": False, "input_tokens": 77})
    assert (await responses.create(model="openai/m", input="hi", background=True)).id == LONG_ID
    assert (await proxy.get(f"/v1/responses/{LONG_ID}", key="bob")).status == 404

    await responses.retrieve(LONG_ID, include=["reasoning.encrypted_content"])
    await responses.cancel(LONG_ID)
    await responses.input_items.list(LONG_ID, limit=5)
    assert (await responses.input_tokens.count(model="openai/m", previous_response_id=LONG_ID)).input_tokens == 77
    await responses.compact(model="openai/m", previous_response_id=LONG_ID)
    provider.script["*"] = [stream(*response_events(provider.calls[0])), reply({"deleted": True})]
    followed = [event.type async for event in await responses.retrieve(LONG_ID, stream=True, starting_after=2)]
    await responses.delete(LONG_ID)
    assert followed[-1] == "response.completed" and set(provider.keys()[1:]) == {"b"}
    assert [
        f"{call.request.method} {call.request.path_qs.removeprefix('/v1/responses')}" for call in provider.calls[2:]
    ] == [
        f"GET /{LONG_ID}?include%5B%5D=reasoning.encrypted_content",
        *(f"POST /{LONG_ID}/cancel", f"GET /{LONG_ID}/input_items?limit=5", "POST /input_tokens", "POST /compact"),
        *(f"GET /{LONG_ID}?starting_after=2&stream=true", f"DELETE /{LONG_ID}"),
    ]


async def test_an_id_cannot_lead_to_another_path_and_compacting_needs_a_provider_that_can(serve, provider):
    proxy = await serve(OPENAI_API_BASE=provider.url, OPENAI_API_KEY="k")
    for tail in ("..%2Ffiles", "x%3Fy", "x/../../files", "x/other", ""):
        assert (await proxy.get(f"/v1/responses/{tail}")).status in (404, 405)
    refused = await proxy.post("/v1/responses/compact", {"model": "mock/m", "input": "hi"})
    assert refused.status == 404 and "compacts" in refused.text and provider.calls == []


async def test_a_chain_takes_space_in_proportion_to_its_length_and_lasts_30_days(serve, provider, tmp_path):
    proxy, previous, sizes = await serve(ROTATOR_STATE_DIR=tmp_path), None, []
    for number in range(1, 101):
        previous = (await respond(proxy, f"turn {number}", previous)).json["id"]
        if number % 50 == 0:
            with sqlite3.connect(tmp_path / "responses.db") as file:
                sizes.append(file.execute("SELECT sum(length(content)) FROM contents").fetchone()[0])
            file.close()
            proxy.skip(29 * 86400)
    assert sizes[1] < 2.5 * sizes[0] and len(said(provider.calls[-1])) == 199
    proxy.skip(2 * 86400)
    assert (await respond(proxy, "late", previous)).status == 400


async def test_a_client_that_fills_the_store_loses_only_its_own(serve, store):
    proxy = await serve(**store, ROTATOR_CLIENTS=CLIENTS, ROTATOR_RESPONSES_MB=0.02)
    anns, *bobs = [(await respond(proxy, "hi", key=key)).json["id"] for key in ["ann", *["bob"] * 40]]
    kept = [
        (await proxy.get(f"/v1/responses/{name}", key=key)).status
        for key, name in [("ann", anns), ("bob", bobs[0]), ("bob", bobs[-1])]
    ]
    assert kept == [200, 404, 200]


async def test_with_the_store_down_an_answer_still_comes_and_says_that_it_is_not_stored(serve, redis):
    proxy = await serve(REDIS_URL=redis.url)
    first = (await respond(proxy, "one")).json
    redis.stop()
    assert (await respond(proxy, "two")).json["store"] is False
    assert (await respond(proxy, "two", first["id"])).json["error"]["code"] == "store_unavailable"


async def test_no_prompt_answer_or_id_is_in_the_state_folder_redis_or_the_log(spawn, provider, store, tmp_path):
    prompt, answer = "the heron's secret question", "an unguessable reply"
    provider.script["*"] = reply(completion({"content": answer}))
    proxy = await spawn(**store, ROTATOR_REPLY_CACHE=60, ROTATOR_LOG_FORMAT="json")
    first = (await respond(proxy, prompt)).json
    await respond(proxy, [{"id": first["output"][0]["id"]}, {"role": "user", "content": prompt}], first["id"])
    await proxy.get(f"/v1/responses/{first['id']}"), await proxy.get(f"/v1/responses/{first['id']}/nothing")
    await until(lambda: proxy.command.output.count('"request_id"') + proxy.command.output.count('"id"') >= 4)
    proxy.command.process.terminate()
    await proxy.command.wait()
    kept = [proxy.command.output.encode(), *(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())]
    if url := store.get("REDIS_URL"):
        with redis_library.from_url(url) as client:
            client.config_set("rdbcompression", "no")
            kept += [name + client.dump(name) for name in client.scan_iter()]
    everything = b"".join(kept)
    assert b"responses:v1:text" in everything or b"CREATE TABLE contents" in everything
    assert not any(secret.encode() in everything for secret in (prompt, answer, first["id"][-32:]))
