"""Gemini's routes, through Google's SDK."""

import asyncio

import pytest
from google.genai import errors

from tests.api.agents import google_sdk
from tests.harness import TEXT, events_of, until
from tests.provider import after, chunk, gemini, limited, reply, stream, vector

ASK = {"contents": [{"role": "user", "parts": [{"text": "hi"}]}]}


@pytest.fixture
async def proxy(serve, provider):
    """`gemini` speaks its own dialect, and `mock` only chat."""
    own = {"GEMINI_API_BASE": f"{provider.root}/v1beta/openai", "GEMINI_API_KEYS": "g,h"}
    return await serve(**own, PROXY_API_KEY="ours", ROTATOR_ALIASES='{"fast": ["mock/m:8b"]}', ROTATOR_KEEPALIVE=0.1)


async def test_the_model_may_be_an_alias_and_usage_is_reported(proxy, provider, stack):
    for model in ("fast", "mock/m:8b"):
        answer = await google_sdk(proxy, stack).models.generate_content(model=model, contents="hi")
        assert (answer.text, answer.usage_metadata.total_token_count) == (TEXT, 10)
    assert [call.body["model"] for call in provider.calls] == ["m:8b"] * 2


async def test_geminis_own_requests_pass_through_and_rotate(proxy, provider):
    provider.script = {"g": limited(60)}
    answer = await proxy.post("/v1beta/models/gemini/a%3Fb:streamGenerateContent?alt=sse", ASK | {"novel": 1})
    assert events_of(answer.text)[0] == gemini({"text": "Hello"})
    call = provider.calls[-1]
    assert str(call.request.rel_url) == "/v1beta/models/a%3Fb:streamGenerateContent?alt=sse"
    assert (call.body, call.headers["x-goog-api-key"]) == (ASK | {"novel": 1}, "h")
    [row] = (await proxy.get("/admin/usage")).json["usage"]
    assert (row["input_tokens"], row["output_tokens"]) == (7, 3)


async def test_a_stream_without_alt_is_one_json_list(proxy, provider):
    provider.script = {"*": after(0.15)}
    answer = await proxy.post("/v1beta/models/fast:streamGenerateContent", ASK)
    assert "".join(piece["candidates"][0]["content"]["parts"][0]["text"] for piece in answer.json) == TEXT


async def test_the_sdk_reads_through_keep_alives_and_raises_on_a_break(proxy, provider, stack):
    provider.script, heard = {"*": after(0.15, stream(chunk("x"), cut=True))}, []
    with pytest.raises(errors.ServerError, match="broke off"):
        async for piece in await google_sdk(proxy, stack).models.generate_content_stream(model="fast", contents="hi"):
            heard.append(piece.text)
    assert heard == ["x"]


async def test_errors_have_googles_shape(proxy, provider, stack):
    provider.script = {"*": limited(600)}
    with pytest.raises(errors.ClientError) as raised:
        await google_sdk(proxy, stack).models.generate_content(model="fast", contents="hi")
    assert raised.value.status == "RESOURCE_EXHAUSTED" and raised.value.details["error"]["details"][1]["retryDelay"]
    for path, body, status in (
        ("fast:generateContent", {}, "INVALID_ARGUMENT"),
        ("no/m:countTokens", ASK, "NOT_FOUND"),
    ):
        assert (await proxy.post(f"/v1beta/models/{path}", body)).json["error"]["status"] == status


async def test_the_key_may_be_in_the_query_and_is_never_logged(spawn, provider):
    proxy = await spawn(PROXY_API_KEY="a-canary-of-ours")
    path = "/v1beta/models/mock/m:generateContent?key="
    assert (await proxy.post(path + proxy.key, ASK, key=None)).status == 200
    assert (await proxy.post(path + "a-canary-that-is-wrong", ASK, key=None)).json["error"][
        "status"
    ] == "UNAUTHENTICATED"
    reader, writer = await asyncio.open_connection(*proxy.root.removeprefix("http://").split(":"))
    writer.write(f"POST {path}{proxy.key} &alt=sse HTTP/1.1\r\n\r\n".encode())  # a URL with a stray space
    assert b" 400 " in await reader.read()
    writer.close()
    shown = [(await proxy.get(page)).text for page in ("/metrics", "/admin/overview")]
    await until(lambda: proxy.command.output.count("generateContent") == 2)
    assert "canary" not in str([shown, proxy.command.output, provider.calls[0].headers, provider.calls[0].request.url])


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_malformed_call_is_retried_and_a_blocked_prompt_is_not(proxy, provider, streamed):
    said = stream if streamed else reply
    blocked = {"promptFeedback": {"blockReason": "OTHER"}}
    provider.script = {"*": [said(gemini(finishReason="MALFORMED_FUNCTION_CALL")), None, said(blocked)]}
    path = "/v1beta/models/gemini/m:" + ("streamGenerateContent?alt=sse" if streamed else "generateContent")
    assert "upstream" in (await proxy.post(path, ASK)).text
    assert "blockReason" in (await proxy.post(path, ASK)).text and len(provider.calls) == 3


async def test_tokens_are_counted_by_gemini_and_estimated_elsewhere(proxy, provider, stack):
    provider.script, models = {"*": reply({"totalTokens": 4242})}, google_sdk(proxy, stack).models
    assert (await models.count_tokens(model="gemini/m", contents="hi")).total_tokens == 4242
    assert 800 <= (await models.count_tokens(model="fast", contents="word " * 800)).total_tokens < 1100
    assert [call.path for call in provider.calls] == ["/v1beta/models/m:countTokens"]


async def test_embeddings_come_from_any_provider(proxy, stack):
    models = google_sdk(proxy, stack).models
    batch = await models.embed_content(model="mock/e", contents=["a", "b"], config={"output_dimensionality": 4})
    assert [item.values for item in batch.embeddings] == [pytest.approx(vector(text, 4)) for text in "ab"]
    one = await proxy.post("/v1beta/models/mock/e:embedContent", {"content": {"parts": [{"text": "a"}]}})
    assert one.json["embedding"]["values"] == pytest.approx(vector("a"))
    refused = await proxy.post("/v1beta/models/mock/e:embedContent", {"content": {"parts": [{"inlineData": {}}]}})
    assert refused.status == 400 and "content.parts[0]" in refused.json["error"]["message"]


async def test_models_are_listed(proxy, stack):
    models = google_sdk(proxy, stack).models
    assert {"models/fast", "models/mock/m"} <= {model.name async for model in await models.list()}
    assert "generateContent" in (await models.get(model="mock/m")).supported_actions


async def test_a_provider_that_speaks_only_gemini_embeds_on_its_own_route(serve, provider):
    provider.script = {"*": reply({"embeddings": [{"values": [0.5, 0.25]}]})}
    answer = await (await serve(MOCK_API_BASE=provider.root, MOCK_WIRE="gemini")).embed("a", dimensions=2)
    assert answer.json["data"][0]["embedding"] == [0.5, 0.25]
    [call] = provider.calls
    assert (call.path, call.body["requests"]) == (
        "/v1beta/models/e:batchEmbedContents",
        [{"model": "models/e", "outputDimensionality": 2, "content": {"parts": [{"text": "a"}]}}],
    )
