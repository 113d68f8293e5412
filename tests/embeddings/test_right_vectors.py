"""A vector is of the right model, for the right task, in the right format."""

import asyncio
import base64
import json

import numpy as np
import pytest

from tests.embeddings.checks import numbered, right
from tests.harness import until
from tests.provider import after, error, limited, reply, vector


@pytest.fixture
async def other(new_provider):
    return await new_provider()


@pytest.mark.parametrize(
    "aliases",
    [
        {"x": ["mock/e", "other/e"]},
        {"x*": ["mock/e", "other/e"]},
        {"x": {"mock/e": 1, "other/e": 1000}},
        {"x": ["both"], "both": ["first", "other/e"], "first": ["mock/e"]},
    ],
    ids=["list", "glob", "weights", "nested"],
)
async def test_an_alias_does_not_trust_a_shared_name_and_says_so_once(serve, provider, other, caplog, aliases):
    provider.script = {"*": limited(600)}
    proxy = await serve(OTHER_API_BASE=other.url, ROTATOR_ALIASES=json.dumps(aliases))
    assert [(await proxy.embed("1", "x")).status for _ in range(2)] == [429, 429] and not other.calls
    assert sum("does not use other/e" in message for message in caplog.messages) == 1


async def test_an_alias_falls_back_to_a_target_declared_the_same_model(serve, provider, other):
    provider.script = {"*": limited(600)}
    proxy = await serve(
        OTHER_API_BASE=other.url,
        ROTATOR_ALIASES=json.dumps({"x": ["mock/prod", "other/different", "other/e"]}),
        ROTATOR_SAME_MODEL=json.dumps([["MOCK/prod", "third/e"], ["third/e", "other/e"]]),
    )
    assert right(await proxy.embed("1", "x"), ["1"])
    assert {(call.path, call.body["model"]) for call in other.calls} == {("/v1/embeddings", "e")}


async def test_a_request_that_joins_a_call_in_flight_is_told_who_answered(serve, provider, other):
    provider.script, other.script = {"*": limited(600)}, {"*": after(release := asyncio.Event())}
    same = ["mock/e", "other/e"]
    alias = {"ROTATOR_ALIASES": json.dumps({"x": same}), "ROTATOR_SAME_MODEL": json.dumps([same])}
    proxy = await serve(OTHER_API_BASE=other.url, ROTATOR_CACHE_MB=0, **alias)  # with no disk to wait for
    first = asyncio.create_task(proxy.embed("1", "x"))
    await until(lambda: other.calls)
    asyncio.get_running_loop().call_later(0.2, release.set)
    answers = await proxy.embed("1", "x"), await first
    assert [answer.headers["x-rotator-provider"] for answer in answers] == ["other"] * 2 and len(other.calls) == 1


async def test_a_makers_own_name_needs_no_declaration_and_a_deployments_gets_a_note(serve, provider, other):
    provider.script, name = {"*": limited(600)}, "text-embedding-3-small"
    alias = {"x": [f"openai/{name}", "azure/embed-prod", f"azure/{name}"]}
    proxy = await serve(OPENAI_API_BASE=provider.url, AZURE_API_BASE=other.url, ROTATOR_ALIASES=json.dumps(alias))
    assert right(await proxy.embed("1", "x"), ["1"], model=name)
    [note] = proxy.client.operations.notices
    assert "does not use azure/embed-prod:" in note and "ROTATOR_SAME_MODEL" in note


async def test_an_alias_does_not_become_another_model_when_its_first_has_no_key(serve, provider):
    proxy = await serve(ROTATOR_ALIASES=json.dumps({"x": ["openai/text-embedding-3-small", "mock/e"]}))
    answer = await proxy.embed("1", "x")
    assert (answer.status, provider.calls) == (404, []) and "openai/text-embedding-3-small" in answer.text


async def gemini_route(call):
    if call.path.endswith(":batchEmbedContents"):
        texts = [request["content"]["parts"][0]["text"] for request in call.body["requests"]]
        return await reply({"embeddings": [{"values": vector(text, 4).tolist()} for text in texts]})(call)


async def test_gemini_is_told_the_task_on_its_own_route(serve, provider):
    provider.script = {"*": gemini_route}
    proxy = await serve(GEMINI_API_BASE=f"{provider.root}/v1beta/openai/", GEMINI_API_KEY="g")
    for task in ("query", "passage", "clustering", None):
        assert right(await proxy.embed(["x", "y"], "gemini/e", dimensions=4, input_type=task), ["x", "y"], 4)
    *own, plain = provider.calls
    assert {(call.path, call.headers["x-goog-api-key"]) for call in own} == {
        ("/v1beta/models/e:batchEmbedContents", "g")
    }
    assert [call.body["requests"][1] for call in own] == [
        {"model": "models/e", "content": {"parts": [{"text": "y"}]}, "taskType": task, "outputDimensionality": 4}
        for task in ("RETRIEVAL_QUERY", "RETRIEVAL_DOCUMENT", "CLUSTERING")
    ]
    assert plain.path == "/v1beta/openai/embeddings"


async def test_a_models_name_cannot_choose_geminis_route(serve, provider):
    proxy = await serve(GEMINI_API_BASE=f"{provider.root}/v1beta/openai", GEMINI_API_KEY="g")
    await proxy.embed("x", "gemini/../files?x=", input_type="query")
    assert provider.calls[0].request.raw_path == "/v1beta/models/..%2Ffiles%3Fx%3D:batchEmbedContents"


@pytest.mark.parametrize(("name", "end"), [("gemini", "v1beta/openai"), ("cohere", "compatibility/v1")])
async def test_an_own_route_drops_no_field_that_could_change_a_vector(serve, provider, name, end):
    provider.script = {"*": error(400, "Unknown field")}
    proxy = await serve(**{f"{name.upper()}_API_BASE": f"{provider.root}/{end}", f"{name.upper()}_API_KEY": "k"})
    answer = await proxy.embed("x", f"{name}/e", input_type="query", truncation=False, user="me")
    body = provider.calls[0].body
    fields = body["requests"][0] if name == "gemini" else body
    assert answer.status == 400 and fields["truncation"] is False and "user" not in fields


async def test_cohere_is_told_the_task_on_its_own_route(serve, provider):
    floats = [vector(text, 4).tolist() for text in "xy"]
    answer = {"embeddings": {"float": floats}, "texts": ["x", "y"], "meta": {"billed_units": {"input_tokens": 9}}}
    provider.script = {"a": limited(60), "b": reply(answer)}
    proxy = await serve("", COHERE_API_BASE=f"{provider.root}/compatibility/v1", COHERE_API_KEYS="a,b")
    answer = await proxy.embed(["x", "y"], "cohere/e", dimensions=4, input_type="document")
    assert right(answer, ["x", "y"], 4) and answer.json["usage"]["total_tokens"] == 9
    assert provider.calls[-1].path == "/v2/embed" and provider.calls[-1].body == {
        "model": "e",
        "texts": ["x", "y"],
        "input_type": "search_document",
        "embedding_types": ["float"],
        "output_dimension": 4,
    }


@pytest.mark.parametrize("body", ["[", {}, {"embeddings": [{"values": None}]}, {"embeddings": [{"values": [1]}] * 2}])
async def test_a_damaged_answer_on_an_own_route_reaches_nobody(serve, provider, body):
    provider.script = {"*": reply(body)}
    proxy = await serve(GEMINI_API_BASE=f"{provider.root}/v1beta/openai", GEMINI_API_KEY="g")
    assert (await proxy.embed("x", "gemini/e", input_type="query")).status == 502


async def test_a_task_chooses_the_configured_prompt(serve):
    proxy = await serve(MOCK_PROMPTS=json.dumps({"query": "q: ", "passage": "p: "}))
    assert right(await proxy.embed("x", input_type="search_query"), ["q: x"])
    assert right(await proxy.embed("x", input_type="document"), ["p: x"])
    assert right(await proxy.embed("x", input_type="document", prompt_name="query"), ["q: x"])


async def test_a_fallback_that_cannot_be_told_the_task_is_passed_over(serve, provider, other):
    provider.script, names = {"*": limited(600)}, ["voyage/e", "vllm/e"]
    aliases, same = json.dumps({"x": names}), json.dumps([names])
    proxy = await serve(
        VOYAGE_API_BASE=provider.url, VLLM_API_BASE=other.url, ROTATOR_ALIASES=aliases, ROTATOR_SAME_MODEL=same
    )
    assert (await proxy.embed("1", "x", input_type="query")).status == 429
    assert right(await proxy.embed("1", "x"), ["1"])


async def half_precision(call):
    """Packs float16 when any field says so, as vLLM does for `embed_dtype`."""
    if "float16" in call.body.values() and call.body.get("encoding_format") == "base64":
        packed = [base64.b64encode(vector(text).astype("<f2")).decode() for text in call.inputs]
        return await reply({"data": [{"embedding": text} for text in packed]})(call)


@pytest.mark.parametrize("field", ["embed_dtype", "a_field_that_nobody_foresaw"])
async def test_a_field_that_changes_the_packing_gives_no_wrong_numbers(serve, provider, field):
    provider.script = {"*": half_precision}
    assert right(await (await serve()).embed("x", **{field: "float16"}), ["x"])


async def test_base64_is_packed_as_the_caller_asks_or_refused(serve):
    proxy = await serve()
    answer = await proxy.embed("x", encoding_format="base64", embed_dtype="float16", endianness="big")
    assert base64.b64decode(answer.json["data"][0]["embedding"]) == np.asarray(vector("x"), ">f2").tobytes()
    for field, value in {"embed_dtype": "fp8_e4m3", "output_dtype": "int8", "embedding_types": ["binary"]}.items():
        refused = await proxy.embed("x", encoding_format="base64", **{field: value})
        assert (refused.status, refused.json["error"]["param"]) == (400, field)


@pytest.mark.parametrize("keys", ["a", "a b"])
@pytest.mark.parametrize("said", ["encoding_format must be float", "Nope"])
async def test_a_provider_that_refuses_base64_is_asked_for_floats_from_then_on(serve, provider, keys, said):
    async def floats_only(call):
        return await error(400, said)(call) if "encoding_format" in call.body else None

    provider.script, proxy = {"*": floats_only}, await serve(keys)
    for text in "xyz":
        assert right(await proxy.embed(text, encoding_format="base64"), [text])
    assert len(provider.calls) == 4


async def test_users_share_calls_and_vectors_and_a_call_for_one_names_it(serve, provider):
    client, texts = (await serve()).client, numbered(200)
    answers = await asyncio.gather(*(client.aembedding(model="mock/e", input=text, user=text) for text in texts))
    assert all(right(answer, [text]) for answer, text in zip(answers, texts, strict=True))
    await client.aembedding(model="mock/e", input=[texts[0], "new"], user="someone")
    assert [(len(call.inputs), call.body.get("user")) for call in provider.calls] == [(200, None), (1, "someone")]
