"""The official SDK, given only a base URL, through a pool with bad keys in it."""

import json
from collections import Counter

import openai
import pytest

from tests.harness import HI, TEXT
from tests.provider import REVOKED, error, limited, reply, vector


async def text_of(stream):
    return "".join([choice.delta.content or "" async for chunk in stream for choice in chunk.choices])


async def test_a_bad_key_wastes_one_call_for_each_model(spawn, provider):
    provider.script = {"slow": limited(60), "gone": REVOKED}
    sdk = (await spawn("gone slow works")).openai
    for turn in range(4):
        assert (await sdk.chat.completions.create(model="mock/m", messages=HI)).choices[0].message.content == TEXT
        assert await text_of(await sdk.chat.completions.create(model="mock/m", messages=HI, stream=True)) == TEXT
        answer = await sdk.embeddings.create(model="mock/e", input=f"text {turn}")
        assert answer.data[0].embedding == vector(f"text {turn}").tolist()
    calls = Counter((call.key, call.body["model"]) for call in provider.calls)
    assert calls == {("gone", "m"): 1, ("slow", "m"): 1, ("slow", "e"): 1, ("works", "m"): 8, ("works", "e"): 4}


async def test_the_same_holds_through_litellm(spawn, provider):
    provider.script = {
        "slow": reply(
            {"type": "error", "error": {"type": "rate_limit_error", "message": "."}}, 429, {"retry-after": "60"}
        ),
        "gone": reply(
            {"type": "error", "error": {"type": "authentication_error", "message": "invalid x-api-key"}}, 401
        ),
    }
    sdk = (await spawn("", ANTHROPIC_API_BASE=provider.root, ANTHROPIC_API_KEYS="gone,slow,works")).openai
    for _ in range(3):
        assert await text_of(await sdk.chat.completions.create(model="anthropic/m", messages=HI, stream=True)) == TEXT
        answer = await sdk.chat.completions.create(model="anthropic/m", messages=HI)
        assert (answer.choices[0].message.content, answer.usage.total_tokens) == (TEXT, 10)
    assert Counter(provider.keys()) == {"gone": 1, "slow": 1, "works": 6}
    assert {call.path for call in provider.calls} == {"/v1/messages"}


async def test_load_spreads_and_replies_say_who_served(serve, provider):
    proxy = await serve("a b c")
    replies = [await proxy.chat(custom_field=1) for _ in range(9)]
    assert Counter(reply.headers["x-rotator-key"] for reply in replies) == {"mock-a": 3, "mock-b": 3, "mock-c": 3}
    assert {(r.headers["x-rotator-provider"], r.headers["x-rotator-attempts"]) for r in replies} == {("mock", "1")}
    assert len({reply.headers["x-request-id"] for reply in replies}) == 9
    assert provider.calls[0].body == {"model": "m", "messages": HI, "custom_field": 1}


async def test_legacy_completions_stream(serve):
    proxy = await serve()
    chunks = await proxy.openai.completions.create(model="mock/m", prompt="hi", stream=True)
    assert "".join([chunk.choices[0].text async for chunk in chunks]) == TEXT
    assert (await proxy.post("/completions", {"model": "m", "prompt": "hi", "stream": True})).text.endswith(
        "[DONE]\n\n"
    )
    assert (await proxy.openai.completions.create(model="mock/m", prompt="hi")).choices[0].text == TEXT


async def test_an_alias_moves_to_its_next_provider_at_once(serve, provider, new_provider):
    second, provider.script = await new_provider(), {"a": limited(5), "b": REVOKED}
    proxy = await serve(
        OTHER_API_BASE=second.url, ROTATOR_ALIASES=json.dumps({"smart": ["mock/m", "absent/x", "other/n"]})
    )
    answer = await proxy.chat("smart")
    assert (answer.status, answer.headers["x-rotator-provider"], answer.headers["x-rotator-attempts"]) == (
        200,
        "other",
        "3",
    )
    assert second.calls[0].body["model"] == "n"
    assert "authorization" not in second.calls[0].headers


async def test_a_callers_error_is_returned_without_retry(serve, provider):
    provider.script = {"*": error(400, "Too long", code="context_length_exceeded", param="messages")}
    with pytest.raises(openai.BadRequestError) as raised:
        await (await serve()).openai.chat.completions.create(model="mock/m", messages=HI)
    assert (raised.value.code, raised.value.param, raised.value.body["message"]) == (
        "context_length_exceeded",
        "messages",
        "Too long",
    )
    assert len(provider.calls) == 1


async def test_models_are_cached_and_one_failing_provider_does_not_fail_the_list(serve, provider, new_provider):
    broken, bare = await new_provider(), await new_provider()
    broken.script, bare.script = {"*": error(500)}, {"*": reply([{"id": "models/org/only"}, {"id": "m"}])}
    provider.script = {"a": REVOKED}
    proxy = await serve(BROKEN_API_BASE=broken.url, BARE_API_BASE=bare.url, ROTATOR_ALIASES='{"smart": "mock/m"}')
    for _ in range(2):
        names = {model.id async for model in proxy.openai.models.list() if not model.id.startswith("auto")}
        assert names == {
            "smart",
            "mock/m",
            "mock/e",
            "bare/org/only",
            "bare/m",
            "local/Xenova/all-MiniLM-L6-v2",
        }
    assert (provider.keys(), len(bare.calls)) == (["a", "b"], 1)
    assert (await proxy.openai.models.retrieve("bare/org/only")).owned_by == "bare"
    assert (await proxy.get("/v1/models/nothing")).status == 404
    assert "smart" in [model.display_name async for model in proxy.anthropic.models.list()]

    bare.script = {}
    assert (await proxy.chat("org/only")).headers["x-rotator-provider"] == "bare"
    ambiguous, unknown = await proxy.chat("m"), await proxy.chat("groq/llama")
    assert ambiguous.status == 400 and "mock/m" in ambiguous.text and "bare/m" in ambiguous.text
    assert unknown.status == 404 and "GROQ_API_KEY" in unknown.text


async def test_model_lists_follow_the_filters_of_a_moved_over_file(serve, provider):
    provider.script = {"*": reply({"data": [{"id": name} for name in ("x-1", "x-2-preview", "y-preview")]})}
    proxy = await serve(IGNORE_MODELS_MOCK="*-preview", WHITELIST_MODELS_MOCK="y*, z*", MOCK_MODELS='["extra"]')
    names = {model["id"] for model in (await proxy.get("/models")).json["data"] if model["owned_by"] == "mock"}
    assert names == {"mock/x-1", "mock/y-preview", "mock/extra"}


async def test_a_request_that_loops_back_gets_a_clear_error(command, stack):
    from tests.harness import Endpoint, free_port

    port = free_port()
    started = await command(
        "serve", "--port", str(port), OPENAI_API_BASE=f"http://127.0.0.1:{port}/v1", OPENAI_API_KEY="k"
    )
    proxy = Endpoint(await started.root(), None)
    stack.push_async_callback(proxy.aclose)
    for answer in (
        await proxy.chat("gpt-4o"),
        await proxy.embed("x", "openai/e"),
        await proxy.chat("openai/m", stream=True),
    ):
        assert answer.status == 508 and "OPENAI_API_BASE leads back" in answer.text
    assert (await proxy.get("/v1/models")).status == 200
